"""Reads Qwen's and GLM's calls, in which only a function's schema tells a string from a number."""

import re
from typing import Any

from glisk.chat.detokenizer import partial_match_start
from glisk.chat.tools.calls import JSON, JSON_ERRORS, Functions
from glisk.chat.tools.schemas import JSON_TYPES, allowed_types, property_branches

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # As the templates print them.


class XmlCallFormat:
    """A way of writing a call as a name and then elements. `header` and `key` are patterns with one
    group each. `layout` may stand around a value.
    """

    def __init__(self, header: str, key: str, value_end: str, footer: str, layout: str) -> None:
        self._header = re.compile(rf"\s*{header}")
        self._key = re.compile(rf"\s*{key}(?:{layout})?")
        self._value_end = value_end
        self._footer = footer
        self._layout = layout

    def read(
        self, body: str, functions: Functions, *, partly: bool = False
    ) -> dict[str, Any] | None:
        """Returns a call's name and arguments, or None if the body has anything else. One that is
        read `partly` gives the values that are whole, and the beginning of a string.
        """
        header = self._header.match(body)
        if header is None or (partly and header.end() == len(body)):
            return None
        root = functions.get(header[1], {})
        arguments: dict[str, object] = {}
        at = header.end()
        while key := self._key.match(body, at):
            allowed = allowed_types(property_branches(root, key[1]))
            text, ended, _ = body[key.end() :].partition(self._value_end)
            if not ended:
                if partly and allowed == {"string"}:
                    text = text[: partial_match_start(text, self._value_end)]
                    arguments[key[1]] = text.removesuffix(self._layout)
                break
            arguments[key[1]] = _typed(text.removesuffix(self._layout), allowed)
            at = key.end() + len(text) + len(ended)
        is_whole = body[at:].strip() == self._footer
        return {"name": header[1], "arguments": arguments} if is_whole or partly else None


QWEN = XmlCallFormat(
    r"<function=([^>\n]+)>", r"<parameter=([^>\n]+)>", "</parameter>", "</function>", "\n"
)
GLM = XmlCallFormat(
    r"([^\s<]+)", r"<arg_key>([^<\n]+)</arg_key>\s*<arg_value>", "</arg_value>", "", ""
)


def _typed(text: str, allowed: set[str]) -> object:
    """Returns an element's value. The text is read as JSON, unless the schema allows a string and
    would not allow that JSON value.
    """
    try:
        value = JSON.decode(PYTHON_LITERALS.get(text, text))
    except JSON_ERRORS:
        return text
    fits = not isinstance(value, str) and JSON_TYPES[type(value)] & allowed
    return text if "string" in allowed and not fits else value
