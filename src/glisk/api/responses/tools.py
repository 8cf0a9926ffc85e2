"""Shows a model the tools of the Responses API as plain functions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from glisk.api import translation
from glisk.chat.tools.calls import JSON, JSON_ERRORS
from glisk.utils.types import Json

# A custom tool takes free text, which a model that calls functions gives as this one argument.
TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ClientTool(NamedTuple):
    definition: Json
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return function_name(self.definition["name"], self.namespace)

    @property
    def is_custom(self) -> bool:
        return bool(self.definition["type"] == "custom")

    def as_function(self) -> Json:
        tool = self.definition
        about = tool.get("description")
        if self.is_custom and (grammar := (tool.get("format") or {}).get("definition")):
            about = f"{about or ''}\nThe input must follow this grammar:\n{grammar}".lstrip()
        parameters = TEXT_INPUT if self.is_custom else tool.get("parameters")
        return translation.function_tool(self.function_name, about, parameters, tool.get("strict"))


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def client_tools(tools: Sequence[Json], namespace: str | None = None) -> Iterator[ClientTool]:
    """Yields the tools that the client runs, from within their namespaces too."""
    for tool in tools:
        if tool["type"] == "namespace" and namespace is None:
            yield from client_tools(tool["tools"], tool["name"])
        elif tool["type"] in ("function", "custom"):
            yield ClientTool(tool, namespace)
        else:
            translation.leave_out(tool)


def text_input(arguments: str) -> str:
    """Returns a custom tool's input, from the arguments of a call of its function."""
    try:
        return str(JSON.decode(arguments)["input"])
    except (*JSON_ERRORS, KeyError, TypeError):
        return arguments
