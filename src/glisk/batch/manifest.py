"""Reads CSV and JSONL lists of files as people save them, one row at a time."""

import csv
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from glisk.batch.task import Row
from glisk.errors import InputError
from glisk.media.text import ADVICE, encoding_sample, guess_encoding

# The column names of each field. If a manifest has several of them, the first in this list wins.
NAMES = {
    "file": "file path filepath filename image imagepath imagefile imageurl video url".split(),
    "prompt": ["prompt", "question"],
    "id": ["id"],
}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITERS = ",;\t|"
HEADER_ROWS = 20  # Titles and notes may stand above the header.
PADDING = " \t\r\n\xa0\x1a\ufeff"
NO_FILE_COLUMN = "has no column of files; head one with file, path, image or url"


class ManifestHeader(NamedTuple):
    line_number: int
    delimiter: str
    names: list[str]


def read_manifest(path: Path, encoding: str | None = None) -> Iterator[Row]:
    """Yields rows that have `file` and perhaps `prompt` and `id`, or `custom_id` and `request`."""
    read_rows = _json_rows if path.suffix.lower() in JSON_SUFFIXES else _csv_rows
    try:
        encoding = encoding or guess_encoding(str(path), encoding_sample(path))
        with path.open(encoding=encoding, newline="") as file:
            yield from read_rows(file, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not readable text; {ADVICE}") from error


def _columns(names: list[str]) -> dict[str, int]:
    """Returns the index of each field among these column names or keys."""
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    columns = {}
    for field, known in NAMES.items():
        if present := [name for name in known if name in plain]:
            columns[field] = plain.index(present[0])
    return columns


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip(PADDING) for cell in cells]


def _read_header(file: TextIO, path: Path) -> ManifestHeader:
    """Reads up to the first line that heads a column of files. Only titles may stand above it, or
    else it would be a row of data that happens to have a word like "image".
    """
    above: list[str] = []
    for line in islice(file, HEADER_ROWS):
        splits = {delimiter: _cells(line, delimiter) for delimiter in DELIMITERS}
        for delimiter, names in sorted(splits.items(), key=lambda split: -len(split[1])):
            if "file" not in _columns(names):
                continue
            if not all(_is_title(_cells(title, delimiter), path.parent) for title in above):
                raise InputError(f"{path} {NO_FILE_COLUMN}, with only titles in the rows above")
            return ManifestHeader(len(above) + 1, delimiter, names)
        above.append(line)
    raise InputError(f"{path} {NO_FILE_COLUMN}")


def _is_title(cells: list[str], folder: Path) -> bool:
    filled = [cell for cell in cells if cell]
    names_a_file = any(os.path.isfile(folder / cell) for cell in filled)  # noqa: PTH113  Path raises.
    return len(filled) <= 1 and not names_a_file


def _csv_rows(file: TextIO, path: Path) -> Iterator[Row]:
    header = _read_header(file, path)
    columns = _columns(header.names)
    width = len(header.names)
    reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for raw_cells in reader:
            cells = [cell.strip(PADDING).replace("\r\n", "\n") for cell in raw_cells]
            if any(cells[width:]):
                raise csv.Error(
                    "it has more cells than the header; "
                    "put quotes around the cell with the separator"
                )
            if not any(cells) or cells == header.names:  # Joined files repeat their header.
                continue
            cells += [""] * (width - len(cells))
            if not cells[columns["file"]]:
                raise csv.Error("it names no file")
            yield {field: cells[column] for field, column in columns.items()}
    except csv.Error as error:
        line_number = header.line_number + reader.line_num
        raise InputError(f"{path}, line {line_number}: {error}") from error


def _json_rows(file: TextIO, path: Path) -> Iterator[Row]:
    for number, raw_line in enumerate(file, 1):
        line = raw_line.strip().strip(PADDING)
        if not line:
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: it is not one whole JSON value") from error
        if not isinstance(entry, dict):
            entry = {"file": entry}
        if "body" in entry:  # OpenAI's batch format.
            yield {"custom_id": entry.get("custom_id") or f"line {number}", "request": entry}
            continue
        values = list(entry.values())
        row = {field: values[column] for field, column in _columns(list(entry)).items()}
        if not isinstance(row.get("file"), str) or not isinstance(row.get("prompt") or "", str):
            raise InputError(
                f"{path}, line {number}: it needs a string as its file, and as any prompt"
            )
        yield row
