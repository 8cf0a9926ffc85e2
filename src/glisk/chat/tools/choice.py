"""Whether, and which, tools an answer may call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from glisk.chat.formats import ChatFormat
from glisk.chat.tools.calls import Functions, Schema, ToolParser
from glisk.chat.tools.json_calls import ListParser, NamedParser


@dataclass(frozen=True)
class ToolChoice:
    """A request's tools and its `tool_choice`."""

    functions: Functions = field(default_factory=dict)
    # In "auto" the model decides, "required" demands calls, and "named" demands exactly one.
    mode: Literal["auto", "required", "named"] = "auto"
    parallel: bool = True  # If not, the answer ends with its first call.
    strict: bool = False  # Even in "auto", calls are held to their schemas.
    streams: bool = False  # A call is passed on in parts, before it is known to be whole.

    def schema(self) -> Schema | None:
        """Returns the JSON schema that holds an answer to the calls that are demanded, if any."""
        if self.mode == "auto":
            return None
        if self.mode == "named":
            return next(iter(self.functions.values()))
        calls = [
            {
                "type": "object",
                "properties": {
                    "name": {"const": name},
                    # With an $id, each function's schema resolves its own references.
                    "arguments": {"$id": f"tool{number}", **parameters},
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for number, (name, parameters) in enumerate(self.functions.items())
        ]
        array = {"type": "array", "minItems": 1, "items": {"anyOf": calls}}
        return array if self.parallel else array | {"maxItems": 1}

    @property
    def is_open(self) -> bool:
        """Whether the model decides between text and calls."""
        return self.mode == "auto" and bool(self.functions)

    @property
    def stops_at_first_call(self) -> bool:
        """Whether the parser ends the answer at a call. In the other modes the schema does."""
        return self.mode == "auto" and not self.parallel

    def parser(self, chat_format: ChatFormat) -> ToolParser:
        if not self.functions:
            return ToolParser({})
        if self.mode == "named":
            return NamedParser(self.functions)
        if self.mode == "required":
            return ListParser(self.functions)
        return chat_format.tool_parser(self.functions)


def free_choice(tools: Sequence[Mapping[str, Any]] | None) -> ToolChoice:
    """Lets the model call any of these tools, which are in OpenAI's form or are bare functions.
    If one is `strict`, all are.
    """
    functions = {}
    strict = False
    for tool in tools or ():
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            continue
        strict |= function.get("strict") is True
        parameters = function.get("parameters")
        if not isinstance(parameters, Mapping):
            parameters = {}
        if not parameters or parameters.get("properties") == {}:
            parameters = {"additionalProperties": False, **parameters}
        functions[function["name"]] = {"type": "object", **parameters}
    return ToolChoice(functions, strict=strict)
