"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from glisk.chat.tools.calls import Schema

JSON_OPTIONS: Any = {
    # Free whitespace would let a small model fill its whole budget with it.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # What these two let through is checked once the answer is whole.
    "coerce_one_of": True,
    "lenient": True,
}
ANY_TEXT = "ANY_TEXT"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


class LarkBuilder:
    """Collects a grammar's rules. Its methods return expressions to be used in further rules.
    `special_ids` has the markers that are special tokens.
    """

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._rules: dict[str, str] = {}
        self._names: dict[object, str] = {}

    def text(self, start: str) -> str:
        rules = {"start": start, ANY_TEXT: "/(?s:.*)/"} | self._rules
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def name(self, key: object) -> str:
        """Returns the name of a rule, which may be defined later."""
        return self._names.setdefault(key, f"rule{len(self._names)}")

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def rule(self, body: str) -> str:
        self.define(self.name(body), body)
        return self.name(body)

    def marker(self, text: str) -> str:
        return f"<[{self._special_ids[text]}]>" if text in self._special_ids else literal(text)

    def until(self, marker: str) -> str:
        """Returns an expression for any text up to and including the marker."""
        body = f"{ANY_TEXT} {self.marker(marker)}"
        self.define(self.name(body) + ("" if marker in self._special_ids else "[lazy]"), body)
        return self.name(body)

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps({"x-guidance": JSON_OPTIONS, **schema}))
