"""Parses untrusted JSON, within bounds on the memory that it takes."""

import codecs
import contextlib
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

from pydantic_core import from_json

from glisk.errors import InputError, LimitError

JsonText: TypeAlias = str | bytes | bytearray

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
VALUE_BYTES = 100  # The maximum that one takes once it is parsed, apart from its characters.
CHUNK_SIZE = 1 << 20


def count_values(text: JsonText, few: int = 0) -> int:
    """Returns about how many values there are, without making them. A count of up to `few` may be
    too high, which saves time.
    """
    rough = sum(text.count(m) if isinstance(text, str) else text.count(ord(m)) for m in ",[{")
    if rough <= few:
        return rough
    count = 0
    in_string = False
    escape = ""
    for part in _parts(text):
        plain = (escape + part).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if plain.endswith("\\") else ""
        runs = plain.split('"')
        structure = "".join(runs[in_string::2])
        count += sum(map(structure.count, ",[{"))
        in_string ^= len(runs) % 2 == 0
    return count


def _parts(text: JsonText) -> Iterable[str]:
    starts = range(0, len(text), CHUNK_SIZE)
    if isinstance(text, str):
        return (text[at : at + CHUNK_SIZE] for at in starts)
    parts = (bytes(text[at : at + CHUNK_SIZE]) for at in starts)
    return codecs.iterdecode(parts, json.detect_encoding(text), "replace")


def parse(text: JsonText, name: str, max_values: int = MAX_VALUES) -> Any:
    """Parses JSON, or raises an `InputError` that calls the text `name`."""
    if (count := count_values(text, max_values)) > max_values:
        raise LimitError(f"{count:,} JSON values in {name} are over the limit of {max_values:,}")
    # This parser makes no copy of the text, which after one emoji takes four bytes a character.
    with contextlib.suppress(ValueError, TypeError):
        return from_json(text)
    try:
        return json.loads(text)  # It also takes a byte order mark, and half of a surrogate pair.
    except RecursionError:
        raise LimitError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error
