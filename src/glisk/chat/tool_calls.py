"""Finds tool calls in an answer as it streams, and constrains the answer where one is demanded."""

import contextlib
import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glisk.api.openai.protocol import ChatBody
from glisk.chat.text import unfinished
from glisk.chat.tools import CLOSE, OPEN
from glisk.config.params import StructuredOutputsParams
from glisk.errors import InputError

FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclass(frozen=True)
class CallPart:
    """More of call number `index`. Its first part has the id and the name."""

    index: int
    arguments: str
    name: str | None = None
    id: str | None = None


class Splitter:
    """Divides an answer into text and calls. As it stands, it finds no calls."""

    def __init__(self) -> None:
        self.calls = 0

    def push(self, text: str, last: bool) -> tuple[str, list[CallPart]]:
        return text, []

    def _begin(self, name: str, arguments: str) -> CallPart:
        self.calls += 1
        return CallPart(self.calls - 1, arguments, name, f"call_{uuid.uuid4().hex[:24]}")

    def _whole(self, call: object) -> CallPart | None:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return None
        arguments = call.get("arguments", {})
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return self._begin(call["name"], text)


class Named(Splitter):
    """The whole answer is one function's arguments."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def push(self, text: str, last: bool) -> tuple[str, list[CallPart]]:
        if not self.calls:
            return "", [self._begin(self._name, text)]
        return "", [CallPart(0, text)] if text else []


class Listed(Splitter):
    """The answer is a JSON array of calls. One that was cut short comes back as text."""

    _held = ""

    def push(self, text: str, last: bool) -> tuple[str, list[CallPart]]:
        self._held += text
        parts: list[CallPart] = []
        while "}" in text and "{" in self._held:
            try:
                call, end = json.JSONDecoder().raw_decode(self._held, self._held.index("{"))
            except (ValueError, RecursionError):
                break
            self._held = self._held[end:]
            parts += filter(None, [self._whole(call)])
        return self._held.lstrip("[], ") if last else "", parts


class Tagged(Splitter):
    """Calls stand between tags, anywhere in the text. What does not parse stays text."""

    def __init__(self, schemas: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        super().__init__()
        self._held, self._schemas = "", schemas or {}

    def _parse(self, inside: str) -> object:
        """JSON, or Qwen3.5's elements, in which only the schema tells a string from a number."""
        if not (call := FUNCTION.fullmatch(inside.strip())):
            return json.loads(inside)
        if PARAMETER.sub("", call[2]).strip():
            raise ValueError("not all of the call is parameters")
        properties, arguments = self._schemas.get(call[1], {}).get("properties"), {}
        for name, text in PARAMETER.findall(call[2]):
            schema = properties.get(name) if isinstance(properties, dict) else None
            arguments[name] = text
            if not isinstance(schema, dict) or schema.get("type") != "string":
                with contextlib.suppress(ValueError):
                    arguments[name] = json.loads({"True": "true", "False": "false"}.get(text, text))
        return {"name": call[1], "arguments": arguments}

    def push(self, text: str, last: bool) -> tuple[str, list[CallPart]]:
        self._held, shown = self._held + text, ""
        parts: list[CallPart] = []
        while (start := self._held.find(OPEN)) >= 0:
            inside, closed, after = self._held[start + len(OPEN) :].partition(CLOSE)
            if not closed and not last:
                break
            try:
                call = self._whole(self._parse(inside))
            except (ValueError, RecursionError):
                call = None
            shown += self._held[:start].rstrip() if call else self._held.removesuffix(after)
            self._held = after
            parts += filter(None, [call])
        # Space is held too: next to a call it is only layout.
        safe = len(self._held[: start if start >= 0 else unfinished(self._held, OPEN)].rstrip())
        if last and (safe or self._held.strip() or not self.calls):
            safe = len(self._held)
        shown, self._held = shown + self._held[:safe], self._held[safe:]
        return shown, parts


class ToolPolicy:
    """What a request's `tools`, `tool_choice` and `parallel_tool_calls` ask for."""

    def __init__(self, body: ChatBody) -> None:
        self._functions = dict(map(_function, body.tools or ()))
        self._choice, self._name = body.tool_choice, None
        self.single = not body.parallel_tool_calls
        if isinstance(self._choice, dict):
            function = self._choice.get("function")
            self._name = str(function.get("name")) if isinstance(function, dict) else ""
            if self._name not in self._functions:
                raise InputError("tool_choice must name a function that is among the tools")
        elif self._choice == "required" and not self._functions:
            raise InputError("tool_choice is required, but there are no tools")

    @property
    def is_free(self) -> bool:
        """Whether the model itself decides to call or not."""
        return self._choice == "auto" and bool(self._functions)

    def constraint(self) -> StructuredOutputsParams | None:
        if self._name is not None:
            return StructuredOutputsParams(json=self._functions[self._name])
        if self._choice != "required":
            return None
        # With an $id, each function's schema resolves its own references.
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$id": f"tool{i}"} | schema},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for i, (name, schema) in enumerate(self._functions.items())
        ]
        most = {"maxItems": 1} if self.single else {}
        return StructuredOutputsParams(
            json={"type": "array", "minItems": 1, "items": {"anyOf": calls}} | most
        )

    def splitter(self) -> Splitter:
        if self._name is not None:
            return Named(self._name)
        if self._choice == "required":
            return Listed()
        return Tagged(self._functions) if self.is_free else Splitter()


def _function(tool: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise InputError('each of tools must be {"type": "function", "function": {...}}')
    name = function.get("name")
    schema = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(name, str) or not name or not isinstance(schema, dict):
        raise InputError("a tool's function needs a name, and its parameters must be a JSON schema")
    return name, {"type": "object"} | schema
