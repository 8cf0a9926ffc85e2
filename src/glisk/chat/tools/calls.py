"""A call of a tool, and what the parsers of every format share."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from pydantic_core import from_json

Schema: TypeAlias = Mapping[str, Any]
Functions: TypeAlias = Mapping[str, Schema]  # The parameters of each function that was offered.

ARGUMENT_KEYS = ("arguments", "parameters")  # Models mix the two up.
LABEL_KEYS = {"name", "id", "type"}


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A function call. In a stream, a later one with the same `id` continues the `arguments`."""

    id: str = field(compare=False)
    name: str
    arguments: str  # A JSON object, as text.


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


JSON = json.JSONDecoder(parse_constant=_refuse_constant)
JSON_ERRORS = (ValueError, RecursionError)


def parse_partial_json(text: str) -> object:
    """Returns as much of a JSON value as the text has, or None."""
    try:
        return from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
    except (ValueError, TypeError):
        return None


class ToolParser:
    """Divides one answer into text and calls, as it streams. This base finds no calls.

    In every format, what is not a whole call of an offered function stays text.
    """

    control_tokens: tuple[str, ...] = ()  # Special tokens that it has to see, though users do not.
    opening = ""  # What every call begins with, if anything.

    def __init__(self, functions: Functions) -> None:
        self.functions = functions

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        """Takes more of the answer. Returns the text and the calls that are now certain."""
        return text, []

    def unfinished_call(self) -> object:
        """Returns what has been written of the next call, in the form that `as_call` reads."""
        return None

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def as_call(self, value: object) -> ToolCall | None:
        """Reads an object with a name and arguments. Returns None if it is no valid call."""
        if not isinstance(value, dict):
            return None
        name = value.get("name")
        keys = value.keys() - LABEL_KEYS
        if not isinstance(name, str) or name not in self.functions:
            return None
        arguments: object = next((value[key] for key in ARGUMENT_KEYS if value.get(key)), {})
        if not arguments and keys - set(ARGUMENT_KEYS):  # Its arguments are somewhere else.
            return None
        try:
            if isinstance(arguments, str):
                arguments = JSON.decode(arguments)
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except JSON_ERRORS:
            return None
        return ToolCall(self.new_id(), name, text) if isinstance(arguments, dict) else None
