"""Reads OpenAI-style messages into text and references to media. Nothing is decoded yet."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.inputs.parts import PartParser
from glisk.utils import json_text

ROLES = {"system", "developer", "user", "assistant", "tool"}
ARGUMENT_VALUES = 100_000


@dataclass
class Turn:
    """One message of a conversation."""

    role: str
    content: str | list[str | Media]
    extras: dict[str, Any] = field(default_factory=dict)  # name, tool_calls and their like


class MessageParser(PartParser):
    def turns(self, messages: object) -> list[Turn]:
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("messages must be a list of one or more messages")
        return [self._turn(message, f"messages[{i}]") for i, message in enumerate(messages)]

    def _turn(self, message: object, where: str) -> Turn:
        if not isinstance(message, Mapping):
            raise InputError(f"{where} must be an object with a role and content")
        role = message.get("role")
        if not isinstance(role, str) or role not in ROLES:
            raise InputError(f"{where}.role must be system, developer, user, assistant or tool")
        extras = _extras(message, where)
        content = message.get("content")
        if content is None and role == "assistant":
            content = message.get("refusal") or ""
        if isinstance(content, list | tuple):
            content = [self.part(part, f"{where}.content[{i}]") for i, part in enumerate(content)]
        elif not isinstance(content, str):
            raise InputError(f"{where}.content must be a string or a list of parts")
        return Turn("system" if role == "developer" else role, content, extras)


def _extras(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Returns a message's fields for the template, apart from its role and content."""
    for name in ("audio", "function_call"):
        if message.get(name):
            raise InputError(f"{where}.{name} is not supported")
    extras: dict[str, Any] = {
        key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)
    }
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if isinstance(reasoning, str):
        extras["reasoning_content"] = reasoning  # The template decides whether to show it again.
    if message.get("tool_calls"):
        if message["role"] != "assistant":
            raise InputError(f"{where}: only the assistant makes tool_calls")
        extras["tool_calls"] = _tool_calls(message["tool_calls"], f"{where}.tool_calls")
    return extras


def _tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    """Reads calls for a template, which expects arguments as an object and not as JSON text."""
    complaint = f"{where} must be a list of calls, each with a function that has a name"
    if not isinstance(calls, Sequence):
        raise InputError(complaint)
    read = []
    for call in calls:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InputError(complaint)
        arguments: Any = function.get("arguments") or {}
        if isinstance(arguments, str):
            with contextlib.suppress(InputError):
                arguments = json_text.parse(arguments, "arguments", ARGUMENT_VALUES)
        if not isinstance(arguments, Mapping):  # As in a call that was cut off.
            arguments = {"unparsed": function["arguments"]}
        function = {"name": function["name"], "arguments": arguments}
        read.append({"id": str(call.get("id", "")), "type": "function", "function": function})
    return read
