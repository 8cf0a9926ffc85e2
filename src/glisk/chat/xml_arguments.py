"""Reads Qwen's XML calls, in which only a function's schema tells a string from a number."""

import re
from typing import Any

from glisk.chat.tool_calls import JSON, JSON_ERRORS, Functions, Schema

FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # As the templates print them.
JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def read_function(body: str, functions: Functions) -> dict[str, Any] | None:
    """Returns a call's name and arguments, or None unless it is one function of only parameters."""
    match = FUNCTION.fullmatch(body.strip())
    if not match or PARAMETER.sub("", match[2]).strip():
        return None
    name, parameters = match.groups()
    root = functions.get(name, {})
    arguments = {}
    for key, text in PARAMETER.findall(parameters):
        schemas = [_property(branch, key) for branch in _branches([root], root)]
        arguments[key] = _typed(text, _allowed_types(_branches(schemas, root)))
    return {"name": name, "arguments": arguments}


def _typed(text: str, allowed: set[str]) -> object:
    """Reads the text as JSON, unless a string is allowed and that value would not be."""
    try:
        value = JSON.decode(PYTHON_LITERALS.get(text, text))
    except JSON_ERRORS:
        return text
    fits = not isinstance(value, str) and JSON_TYPES[type(value)] & allowed
    return text if "string" in allowed and not fits else value


def _property(schema: Schema, key: str) -> object:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return schema.get("additionalProperties")


def _allowed_types(schemas: list[Schema]) -> set[str]:
    allowed = set()
    for schema in schemas:
        allowed |= {name for name in _as_list(schema.get("type", [])) if isinstance(name, str)}
        values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))
        for value in values:
            allowed |= JSON_TYPES.get(type(value), set())
    return allowed


def _branches(schemas: list[object], root: Schema) -> list[Schema]:
    """Returns these schemas, and all that they refer to or are combined from."""
    found: dict[int, Schema] = {}  # By identity, since references may go in a circle.
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(schema.get(keyword, []))
        if isinstance(reference := schema.get("$ref"), str):
            pending.append(_resolve(reference, root))
    return list(found.values())


def _resolve(reference: str, root: Schema) -> object:
    """Follows a reference like #/$defs/Address."""
    target: object = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
