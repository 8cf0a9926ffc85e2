"""The JSON schema that a batch's answers follow, and the columns that it gives them."""

import json
from pathlib import Path

from glisk.batch.task import Row
from glisk.errors import InputError, one_line

COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}


def read_schema(name: str) -> Row:
    """Reads a schema. One that simply lists properties is closed to others, unless it says not."""
    try:
        schema = json.loads(Path(name).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the schema {name}: {one_line(error)}") from error
    if not isinstance(schema, dict):
        raise InputError(f"the schema {name} is not a JSON object")
    if isinstance(schema.get("properties"), dict) and not schema.keys() & COMBINING_KEYWORDS:
        return {"type": "object", "additionalProperties": False} | schema
    return schema


def columns_of(schema: Row | None) -> list[str]:
    """Returns the properties, or none if an answer could have something outside them."""
    if not schema or schema.get("type") != "object":
        return []
    if schema.get("additionalProperties") is not False or "patternProperties" in schema:
        return []
    return list(schema.get("properties", ()))
