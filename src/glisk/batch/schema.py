"""The JSON schema that a batch's answers follow, and the columns that it gives them."""

import json
import logging
import re
from pathlib import Path

from glisk.batch.task import Row
from glisk.errors import InputError, one_line

log = logging.getLogger(__name__)

DATE_PATTERN = re.compile(r"(\\d|\[0-9\])\{[124](,[24])?\}\\?[-/.].*[-/.]")
COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}


def read_schema(name: str) -> Row:
    """Reads a schema. One that simply lists properties is closed to others, unless it says not."""
    try:
        schema = json.loads(Path(name).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the schema {name}: {one_line(error)}") from error
    if not isinstance(schema, dict):
        raise InputError(f"the schema {name} is not a JSON object")
    if _forces_a_date(schema):
        log.warning(
            "%s forces a date format, so dates that are printed in another come out wrong. "
            "Leave the format out, or use --fields NAME:date, which converts them afterwards.",
            name,
        )
    if isinstance(schema.get("properties"), dict) and not schema.keys() & COMBINING_KEYWORDS:
        return {"type": "object", "additionalProperties": False} | schema
    return schema


def _forces_a_date(schema: object) -> bool:
    if isinstance(schema, list):
        return any(map(_forces_a_date, schema))
    if not isinstance(schema, dict):
        return False
    if schema.get("format") in ("date", "date-time"):
        return True
    if isinstance(pattern := schema.get("pattern"), str) and DATE_PATTERN.search(pattern):
        return True
    return any(map(_forces_a_date, schema.values()))


def columns_of(schema: Row | None) -> list[str]:
    """Returns the properties, or none if an answer could have something outside them."""
    if not schema or schema.get("type") != "object":
        return []
    if schema.get("additionalProperties") is not False or "patternProperties" in schema:
        return []
    return list(schema.get("properties", ()))
