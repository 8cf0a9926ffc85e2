"""Reads what a JSON schema allows, through its references and combinations."""

import json
import re
from typing import Any

from glisk.chat.tools.calls import Schema

POINTER_START = re.compile(r'"\$ref": "#(?=[/"])')  # In a schema's JSON text.
JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def property_branches(root: Schema, key: str) -> list[Schema]:
    """Returns the `branches` of one of an object's properties."""
    return branches([_property(branch, key) for branch in branches([root], root)], root)


def _property(schema: Schema, key: str) -> object:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return schema.get("additionalProperties")


def standalone_property(root: Schema, key: str) -> Schema:
    """Returns a property's schema as one of its own, whose references still lead into `root`."""
    schema: Schema = root["properties"][key]
    if '"$ref"' not in json.dumps(schema):
        return schema
    # Pointers are rewritten, because llguidance does not start them from an inner $id.
    moved = json.loads(POINTER_START.sub(r"\g<0>/$defs/root", json.dumps(root)))
    moved.pop("$id", None)
    return {**moved["properties"][key], "$defs": {"root": moved}}


def allowed_types(schemas: list[Schema]) -> set[str]:
    allowed = set()
    for schema in schemas:
        allowed |= {name for name in as_list(schema.get("type", [])) if isinstance(name, str)}
        for value in listed_values(schema):
            allowed |= JSON_TYPES.get(type(value), set())
    return allowed


def listed_values(schema: Schema) -> list[Any]:
    """Returns a schema's `const` or `enum`, as a list that is empty if it has neither."""
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum", []))


def branches(schemas: list[object], root: Schema) -> list[Schema]:
    """Returns these schemas, and all that they refer to or are combined from."""
    found: dict[int, Schema] = {}  # By identity, since references may go in a circle.
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += as_list(schema.get(keyword, []))
        if isinstance(reference := schema.get("$ref"), str):
            pending.append(resolve(reference, root))
    return list(found.values())


def resolve(reference: str, root: Schema) -> object:
    """Returns what a reference names within `root`, or None. Nothing is ever fetched."""
    from referencing import Registry, exceptions, jsonschema

    try:
        resource = jsonschema.DRAFT202012.create_resource(root)
        return Registry().resolver_with_root(resource).lookup(reference).contents
    except (exceptions.Unresolvable, AttributeError, TypeError, ValueError):  # Or it is no schema.
        return None


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
