"""The two output formats. Each can tell where its last whole row ends."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO, Protocol

from glisk.batch.task import LABELS, Row

# What a spreadsheet would run, also after leading space and in full-width forms.
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
CUT_SHORT = "the answer was cut short; raise --max-tokens"


class Table(Protocol):
    @property
    def header(self) -> bytes: ...

    def line(self, row: Row) -> bytes: ...

    def key(self, labels: Row) -> tuple[str, ...]:
        """Returns what `stored` gives for a row with these labels."""

    def stored(self, file: BinaryIO) -> Iterator[tuple[tuple[str, ...], int]]:
        """Yields the key and size of each whole row from here on. A damaged one is a ValueError."""


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # File names need not be valid Unicode.


class JsonLines:
    header = b""

    def line(self, row: Row) -> bytes:
        text = json.dumps(row, ensure_ascii=False)
        # Some readers break lines at these too.
        return _utf8(re.sub("[\x85\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", text)) + b"\n"

    def key(self, labels: Row) -> tuple[str, ...]:
        return tuple(json.dumps(labels.get(name)) for name in LABELS)

    def stored(self, file: BinaryIO) -> Iterator[tuple[tuple[str, ...], int]]:
        for line in file:
            if line.endswith(b"\n"):
                if not isinstance(row := json.loads(line), dict):
                    raise ValueError("it is not an object")
                yield self.key(row), len(line)


class Csv:
    """`fields` are the schema's properties, if the answer is an object."""

    def __init__(
        self,
        labels: Sequence[str],
        fields: Sequence[str],
        *,
        confidence: bool = False,
        flags: bool = False,
    ) -> None:
        self._labels = labels
        self._fields = fields
        self._confidence = confidence
        self._flags = flags
        notes = [f"{name}_confidence" for name in fields or ["answer"]] if confidence else []
        notes += ["flags", "error"] if flags else ["error"]
        names = [f"answer.{name}" if name in (*labels, *notes) else name for name in fields]
        self._names = [*labels, *(names or ["answer"]), *notes]

    @property
    def header(self) -> bytes:
        return _record(self._names)

    def line(self, row: Row) -> bytes:
        cells = [row.get(name) for name in self._labels]
        cells += self._by_field(row.get("answer"))
        if self._confidence:
            cells += self._by_field(row.get("confidence"))
        if self._flags:
            cells.append("; ".join(f"{name}: {why}" for name, why in row.get("flags", {}).items()))
        error = row.get("error") or (CUT_SHORT if row.get("truncated") else "")
        cells.append(error["message"] if isinstance(error, dict) else error)
        return _record(cells)

    def _by_field(self, value: object) -> list[object]:
        if not self._fields:
            return [value]
        return [value.get(name) if isinstance(value, dict) else None for name in self._fields]

    def key(self, labels: Row) -> tuple[str, ...]:
        return tuple(_cell(labels.get(name)) for name in self._labels)

    def stored(self, file: BinaryIO) -> Iterator[tuple[tuple[str, ...], int]]:
        record = b""
        for line in file:
            record += line
            if record.endswith(b"\n") and record.count(b'"') % 2 == 0:  # Not inside a quoted cell.
                csv.field_size_limit(max(csv.field_size_limit(), len(record)))
                cells = next(csv.reader([record.decode()]))
                if len(cells) != len(self._names):
                    raise ValueError(f"it has {len(cells)} cells")
                yield tuple(cells[: len(self._labels)]), len(record)
                record = b""


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else _utf8(json.dumps(value, ensure_ascii=False)).decode()
    text = _utf8(value.replace("\0", "\ufffd")).decode()
    return f"'{text}" if FORMULA.match(text) else text


def _record(values: Sequence[object]) -> bytes:
    """Quotes every cell, or a spreadsheet that splits at semicolons could find a formula in one."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return text.getvalue().encode()
