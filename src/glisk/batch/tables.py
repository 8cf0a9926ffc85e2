"""The two output formats. Each can read its rows back, and tell where the last whole one ends."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from decimal import ROUND_DOWN, Context, Decimal, DecimalException
from typing import NamedTuple, Protocol, TypeAlias

from glisk.batch import csv_rows
from glisk.batch.csv_rows import Dialect
from glisk.batch.task import LABELS, Row

Key: TypeAlias = tuple[str, ...]

# What a spreadsheet would run, also after leading space and in full-width forms.
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")
SPREADSHEET_DIGITS = Context(prec=15, rounding=ROUND_DOWN)
CUT_SHORT = "the answer was cut short; raise --max-tokens"


class OtherColumnsError(Exception):
    """A file's header lacks some of the table's columns."""


class Stored(NamedTuple):
    """Whole lines of a file. They have no key if they are a header, or blank."""

    key: Key | None
    text: str


class Table(Protocol):
    @property
    def header(self) -> bytes: ...

    @property
    def line_end(self) -> str: ...

    def line(self, row: Row) -> bytes: ...

    def key(self, labels: Row) -> Key:
        """Returns what `read` gives for a row with these labels."""

    def read(self, lines: Iterator[str]) -> Iterator[Stored]:
        """Yields all of a file but a last row that is half written. A damaged row is a ValueError.
        If it has rows, later ones are laid out like them.
        """


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # File names need not be valid Unicode.


class JsonLines:
    header = b""
    line_end = "\n"

    def line(self, row: Row) -> bytes:
        text = json.dumps(row, ensure_ascii=False)
        # Some readers break lines at these too.
        return _utf8(re.sub("[\x85\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", text)) + b"\n"

    def key(self, labels: Row) -> Key:
        return tuple(json.dumps(labels.get(name)) for name in LABELS)

    def read(self, lines: Iterator[str]) -> Iterator[Stored]:
        for line in lines:
            if not line.strip():
                yield Stored(None, line)
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.endswith(("\n", "\r")):
                    raise ValueError("it is not JSON") from error
                return
            if not isinstance(row, dict):
                raise ValueError("it is not an object")
            yield Stored(self.key(row), line)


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
        self._names = [_cell(name) for name in (*labels, *(names or ["answer"]), *notes)]
        self._dialect = Dialect([csv_rows.plain(name) for name in self._names])

    @property
    def header(self) -> bytes:
        return Dialect(self._names).record(self._names).encode()

    @property
    def line_end(self) -> str:
        return self._dialect.line_end

    def line(self, row: Row) -> bytes:
        cells = [row.get(name) for name in self._labels]
        cells += self._by_field(row.get("answer"))
        if self._confidence:
            cells += self._by_field(row.get("confidence"))
        if self._flags:
            cells.append("; ".join(f"{name}: {why}" for name, why in row.get("flags", {}).items()))
        error = row.get("error") or (CUT_SHORT if row.get("truncated") else "")
        cells.append(error["message"] if isinstance(error, dict) else error)
        laid_out = [""] * len(self._dialect.names)
        for column, value in zip(self._columns(self._dialect), cells, strict=True):
            laid_out[column] = _cell(value)
        return self._dialect.record(laid_out).encode()

    def _columns(self, dialect: Dialect) -> list[int]:
        """Returns where each of the table's columns is in a file."""
        unused: list[str | None] = list(dialect.names)
        columns = []
        for name in self._names:
            columns.append(unused.index(csv_rows.plain(name)))
            unused[columns[-1]] = None
        return columns

    def _by_field(self, value: object) -> list[object]:
        if not self._fields:
            return [value]
        return [value.get(name) if isinstance(value, dict) else None for name in self._fields]

    def key(self, labels: Row) -> Key:
        return tuple(_label(_cell(labels.get(name))) for name in self._labels)

    def read(self, lines: Iterator[str]) -> Iterator[Stored]:
        dialect, header = csv_rows.read_header(lines, self._names)
        if dialect is None:
            if self.header.decode().startswith(header):  # It was cut off.
                return
            raise OtherColumnsError
        yield Stored(None, header)
        columns = self._columns(dialect)[: len(self._labels)]
        for cells, text in csv_rows.records(lines, dialect):
            if any(cells):
                self._dialect = dialect
                cells += [""] * (len(dialect.names) - len(cells))
                yield Stored(tuple(_label(cells[column]) for column in columns), text)
            else:
                yield Stored(None, text)


def _label(cell: str) -> str:
    """Returns the same for a label and for what a spreadsheet makes of it, as of 007 or true."""
    text = csv_rows.plain(cell)
    if NUMBER.fullmatch(text):
        with contextlib.suppress(DecimalException):
            return str(Decimal(text.replace(",", ".")).normalize(SPREADSHEET_DIGITS))
    return text.lower() if text.lower() in ("true", "false") else text


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else _utf8(json.dumps(value, ensure_ascii=False)).decode()
    text = _utf8(value.replace("\0", "\ufffd")).decode()
    return f"'{text}" if FORMULA.match(text) else text
