"""The grammar of one call in each format, from just after its opening marker to its end."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from glisk.chat.tools.calls import Functions, Schema
from glisk.chat.tools.json_calls import PYTHON_TAG
from glisk.chat.tools.lark import LarkBuilder, either, literal
from glisk.chat.tools.schemas import (
    allowed_types,
    as_list,
    branches,
    listed_values,
    property_branches,
    resolve,
    standalone_property,
)
from glisk.chat.tools.tagged_calls import CLOSE, GEMMA_CLOSE, GEMMA_QUOTE

CallGrammar: TypeAlias = Callable[[LarkBuilder, Functions], str]

NEWLINE = literal("\n")
KEY = "/[A-Za-z0-9_.-]+/"
ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
SCALARS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "boolean": '("true" | "false")',
    "null": '"null"',
}


def _json_call(lark: LarkBuilder, functions: Functions, key: str) -> str:
    def call(name: str) -> str:
        header = f'{{"name": {literal(name)}, "{key}": '
        return f'{literal(header)} {lark.json(functions[name])} "}}"'

    return either(map(call, functions))


def hermes(lark: LarkBuilder, functions: Functions) -> str:
    return f"{NEWLINE}? {_json_call(lark, functions, 'arguments')} {NEWLINE}? {lark.marker(CLOSE)}"


def llama3(lark: LarkBuilder, functions: Functions) -> str:
    return f"{lark.marker(PYTHON_TAG)}? {_json_call(lark, functions, 'parameters')}"


def mistral(lark: LarkBuilder, functions: Functions) -> str:
    call = lark.rule(_json_call(lark, functions, "arguments"))
    header = f"({lark.marker('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)? {lark.marker('[ARGS]')}"
    named = (f"{literal(name)} {header} {lark.json(each)}" for name, each in functions.items())
    return either([f'" "? "[" {call} (", " {call})* "]"', *named])


def qwen(lark: LarkBuilder, functions: Functions) -> str:
    def element(key: str, value: Callable[[str], str]) -> str:
        ended = value("\n</parameter>")
        return f'"<parameter=" {key} ">" {NEWLINE} {ended} {NEWLINE}'

    calls = (
        f"{literal(f'<function={name}>')} {NEWLINE} {_elements(lark, schema, element)}"
        for name, schema in functions.items()
    )
    return f'{NEWLINE}? {either(calls)} "</function>" {NEWLINE}? {lark.marker(CLOSE)}'


def glm(lark: LarkBuilder, functions: Functions) -> str:
    def element(key: str, value: Callable[[str], str]) -> str:
        start, end, middle = map(lark.marker, ("<arg_key>", "</arg_key>", "<arg_value>"))
        return f"{start} {key} {end} {NEWLINE}? {middle} {value('</arg_value>')} {NEWLINE}?"

    calls = (
        f"{literal(name)} {NEWLINE}? {_elements(lark, schema, element)}"
        for name, schema in functions.items()
    )
    return f"{either(calls)} {lark.marker(CLOSE)}"


def _properties(schema: Schema, root: Schema) -> dict[str, bool]:
    """Returns whether each of an object's properties is required."""
    found = branches([schema], root)
    names = [name for each in found for name in each.get("properties") or ()]
    has_options = any("anyOf" in each or "oneOf" in each for each in found)
    demanding = [schema] if has_options else found
    required = {name for each in demanding for name in as_list(each.get("required", []))}
    return {name: name in required for name in names}


def _elements(
    lark: LarkBuilder, root: Schema, element: Callable[[str, Callable[[str], str]], str]
) -> str:
    """Returns the grammar of a call's arguments as XML elements. `element` takes a key, and a
    function that gives its value with the marker that ends it.
    """
    properties = _properties(root, root)
    if not properties and root.get("additionalProperties") is not False:
        return f"({element(KEY, lark.until)})*"
    return " ".join(
        f"({element(literal(key), partial(_text_value, lark, root, key))})"
        + ("" if required else "?")
        for key, required in properties.items()
    )


def _text_value(lark: LarkBuilder, root: Schema, key: str, end: str) -> str:
    """Returns the grammar of one element's value. Strings are bare, and other values are JSON."""
    found = property_branches(root, key)
    leaves = [each for each in found if each.keys() & {"type", "enum", "const"}]
    if leaves and all(map(_choices, leaves)):
        values = [value for each in leaves for value in _choices(each)]
        texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
        return f"{either(map(literal, texts))} {lark.marker(end)}"
    own = root.get("properties", {}).get(key)
    if "string" in (allowed_types(found) or {"string"}) or not isinstance(own, dict):
        return lark.until(end)
    return f"{lark.json(standalone_property(root, key))} {lark.marker(end)}"


def _choices(schema: Schema) -> list[Any]:
    return [None] if schema.get("type") == "null" else listed_values(schema)


def gemma(lark: LarkBuilder, functions: Functions) -> str:
    calls = (
        f"{literal(f'call:{name}')} {GemmaValues(lark, schema).rule(schema)}"
        for name, schema in functions.items()
    )
    return f"{either(calls)} {lark.marker(GEMMA_CLOSE)}"


class GemmaValues:
    """The grammar of values in Gemma's notation, held to their types, choices and keys. Keys are
    sorted, as the template has them.
    """

    anything: Schema = {}  # noqa: RUF012

    def __init__(self, lark: LarkBuilder, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._begun: set[int] = set()

    def rule(self, given: object) -> str:
        schema = given if isinstance(given, dict) else self.anything
        name = self._lark.name(id(schema))
        if id(schema) not in self._begun:
            self._begun.add(id(schema))
            self._lark.define(name, self._value(schema))
        return name

    def _value(self, schema: Schema) -> str:
        if choices := _choices(schema):
            return either(map(self._constant, choices))
        if "properties" in schema:
            return self._object(schema)
        if isinstance(reference := schema.get("$ref"), str):
            return self.rule(resolve(reference, self._root))
        if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return either(map(self.rule, as_list(options)))
        kinds = as_list(schema.get("type") or ALL_TYPES)
        return either(self._of_type(kind, schema) for kind in kinds)

    def _constant(self, value: object) -> str:
        if isinstance(value, dict | list):
            return self.rule(self.anything)
        if not isinstance(value, str):
            return literal(json.dumps(value))
        quote = self._lark.marker(GEMMA_QUOTE)
        return f"{quote} {literal(value)} {quote}"

    def _of_type(self, kind: str, schema: Schema) -> str:
        if kind == "string":
            return f"{self._lark.marker(GEMMA_QUOTE)} {self._lark.until(GEMMA_QUOTE)}"
        if kind == "array":
            item = self.rule(schema.get("items"))
            return f'"[" ({item} ("," {item})*)? "]"'
        return self._object(schema) if kind == "object" else SCALARS[kind]

    def _object(self, schema: Schema) -> str:
        others = schema.get("additionalProperties")
        properties = _properties(schema, self._root)
        if not properties and others is not False:
            pair = f'{KEY} ":" {self.rule(others)}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        first = later = '"}"'  # What follows from a key on, without and with a pair before it.
        for key in sorted(properties, key=str.lower, reverse=True):
            value = self.rule(schema.get("properties", {}).get(key))
            pair = f"{literal(f'{key}:')} {value} {later}"
            is_required = properties[key]
            first = self._lark.rule(pair if is_required else f"{pair} | {first}")
            later = self._lark.rule(f'"," {pair}' if is_required else f'"," {pair} | {later}')
        return f'"{{" {first}'
