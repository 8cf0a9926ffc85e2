"""The two output formats. Each can read its rows back, and tell where the last whole one ends."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_DOWN, Context, Decimal, DecimalException
from typing import NamedTuple, Protocol

from pydantic_core import from_json

from glisk.batch import csv_rows
from glisk.batch.csv_rows import CsvLayout
from glisk.batch.task import LABELS, Row
from glisk.tasks.extraction.printed import Amount

# What a spreadsheet would run, also after leading space and in full-width forms.
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")
SPREADSHEET_DIGITS = Context(prec=15, rounding=ROUND_DOWN)
CUT_SHORT = "the answer was cut short; raise --max-tokens"


class OtherColumnsError(Exception):
    """A file's header lacks some of the table's columns."""


class RowKey(NamedTuple):
    """What tells a row from the others. Each part is empty if the row has no such label."""

    entry: str  # A digest of the labels that all of a file's rows share.
    page: str
    start: str
    end: str

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> "RowKey":
        parts = {name: labels.get(name, "") for name in cls._fields[1:]}
        return cls(_digest([labels.get(name, "") for name in LABELS if name not in parts]), **parts)

    @property
    def digest(self) -> str:
        return _digest(self)

    @property
    def seconds(self) -> tuple[float, float] | None:
        """The start and the end of the row's interval, if it has one."""
        with contextlib.suppress(ValueError):
            return float(self.start), float(self.end)
        return None


class StoredRow(NamedTuple):
    key: RowKey
    digest: str  # Of its values. An edit changes it, and a spreadsheet's way of saving does not.
    is_error: bool


class StoredLines(NamedTuple):
    """Whole lines of a file. They have no row if they are a header, or blank."""

    row: StoredRow | None
    text: str


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()


def error_message(row: Row) -> str:
    """Returns a row's error, or an empty text."""
    error = row.get("error") or ""
    return str(error.get("message") if isinstance(error, dict) else error)


class TableFormat(Protocol):
    """How rows are written and read back: as JSON lines or as CSV."""

    @property
    def header(self) -> bytes: ...

    @property
    def line_end(self) -> str: ...

    def line(self, row: Row) -> bytes: ...

    def key(self, labels: Row) -> RowKey:
        """Returns the key that `read` gives for a row with these labels."""

    def stored(self, row: Row) -> StoredRow:
        """Returns what `read` gives for this row's line."""

    def read(self, lines: Iterator[str]) -> Iterator[StoredLines]:
        """Yields all of a file but a last row that is half written. A damaged row is a ValueError.
        If it has rows, later ones are laid out like them.
        """


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # File names need not be valid Unicode.


def _is_json_prefix(text: str) -> bool:
    """Returns whether the text is valid JSON as far as it goes, as a half-written row is."""
    try:  # This parser refuses the lone surrogates that a file's name may have.
        from_json(text.replace("\\ud", "\\u0").encode(errors="replace"))
    except ValueError as error:
        return str(error).startswith("EOF while parsing")
    return True


class JsonlFormat:
    header = b""
    line_end = "\n"

    def line(self, row: Row) -> bytes:
        text = json.dumps(row, ensure_ascii=False)
        # Some readers break lines at these too.
        return _utf8(re.sub("[\x85\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", text)) + b"\n"

    def key(self, labels: Row) -> RowKey:
        given = (name for name in LABELS if labels.get(name) is not None)
        return RowKey.of({name: json.dumps(labels[name]) for name in given})

    def stored(self, row: Row) -> StoredRow:
        return StoredRow(self.key(row), _digest(row), bool(row.get("error")))

    def read(self, lines: Iterator[str]) -> Iterator[StoredLines]:
        for line in lines:
            if not line.strip():
                yield StoredLines(None, line)
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.endswith(("\n", "\r")) or not _is_json_prefix(line):
                    raise ValueError("it is not JSON") from error
                return
            if not isinstance(row, dict):
                raise ValueError("it is not an object")
            yield StoredLines(self.stored(row), line)


class CsvFormat:
    """A table as CSV. `fields` are the schema's properties, if the answer is an object."""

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
        self._names = [_cell(name) for name in (*labels, *(names or ["answer"]), *notes)]
        self._layout = CsvLayout([csv_rows.plain(name) for name in self._names])

    @property
    def header(self) -> bytes:
        return CsvLayout(self._names).record(self._names).encode()

    @property
    def line_end(self) -> str:
        return self._layout.line_end

    def line(self, row: Row) -> bytes:
        return self._layout.record(self._cells(row)).encode()

    def _cells(self, row: Row) -> list[str]:
        """Returns a row's cells, laid out as the file's are."""
        cells = [row.get(name) for name in self._labels]
        cells += self._by_field(row.get("answer"))
        if self._confidence:
            cells += self._by_field(row.get("confidence"))
        flags = "; ".join(f"{name}: {why}" for name, why in row.get("flags", {}).items())
        error = error_message(row) or (CUT_SHORT if row.get("truncated") else "")
        cells += [flags, error] if self._flags else [error or flags]
        laid_out = [""] * len(self._layout.names)
        for column, value in zip(self._columns(self._layout), cells, strict=True):
            laid_out[column] = _cell(value)
        return laid_out

    def _columns(self, layout: CsvLayout) -> list[int]:
        """Returns where each of the table's columns is in a file."""
        unused: list[str | None] = list(layout.names)
        columns = []
        for name in self._names:
            columns.append(unused.index(csv_rows.plain(name)))
            unused[columns[-1]] = None
        return columns

    def _by_field(self, value: object) -> list[object]:
        if not self._fields:
            return [value]
        return [value.get(name) if isinstance(value, dict) else None for name in self._fields]

    def key(self, labels: Row) -> RowKey:
        return RowKey.of({name: _label(_cell(labels.get(name))) for name in self._labels})

    def stored(self, row: Row) -> StoredRow:
        return self._stored(self._cells(row))

    def _stored(self, cells: Sequence[str]) -> StoredRow:
        """Reads a row's cells. One that the user has filled in a column of their own is an edit."""
        values = [_label(cell) for cell in cells]
        own = [values[column] for column in self._columns(self._layout)]
        filled = sorted(pair for pair in zip(self._layout.names, values, strict=True) if pair[1])
        is_error = own[-1] not in ("", CUT_SHORT) and not any(own[len(self._labels) : -1])
        return StoredRow(
            RowKey.of(dict(zip(self._labels, own, strict=False))), _digest(filled), is_error
        )

    def read(self, lines: Iterator[str]) -> Iterator[StoredLines]:
        required = [name for name in self._names if not (self._flags and name == "flags")]
        layout, header = csv_rows.read_header(lines, required)
        if layout is None:
            if self.header.decode().startswith(header):  # It was cut off.
                return
            raise OtherColumnsError
        yield StoredLines(None, header)
        for cells, text in csv_rows.records(lines, layout):
            if not any(cells):
                yield StoredLines(None, text)
                continue
            self._layout = layout
            if "flags" not in layout.names:  # Flags then go with the errors.
                self._names = required
                self._flags = False
            width = len(layout.names)
            yield StoredLines(self._stored([*cells, *[""] * width][:width]), text)


def _label(cell: str) -> str:
    """Normalises a cell, so that it equals what a spreadsheet makes of it, as of 007 or true."""
    text = csv_rows.plain(cell)
    if NUMBER.fullmatch(text):
        with contextlib.suppress(DecimalException):
            return str(Decimal(text.replace(",", ".")).normalize(SPREADSHEET_DIGITS))
    return text.lower() if text.lower() in ("true", "false") else text


def _cell(value: object) -> str:
    if isinstance(value, Amount):
        return str(value)
    if not isinstance(value, str):
        return "" if value is None else _utf8(json.dumps(value, ensure_ascii=False)).decode()
    text = _utf8(value.replace("\0", "\ufffd")).decode()
    return f"'{text}" if FORMULA.match(text) else text
