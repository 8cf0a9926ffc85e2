"""Reads CSV and JSONL lists of files as people save them, one row at a time."""

import codecs
import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from glisk.batch.task import Row
from glisk.errors import InputError

# The first of a field's names that a manifest has is the one that counts.
NAMES = {
    "file": "file path filepath filename image imagepath imagefile imageurl video url".split(),
    "prompt": ["prompt", "question"],
    "id": ["id"],
}
HEADER_ROWS = 20  # Titles and notes may stand above the header.
NO_FILE_COLUMN = "has no column of files; head one with file, path, image or url"


def _open(path: Path) -> TextIO:
    """Spreadsheets write UTF-8, UTF-16 with a mark, or on Windows the local code page."""
    with path.open("rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return path.open(encoding="utf-16", newline="")
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(1 << 16), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return path.open(encoding="cp1252", newline="")
    return path.open(encoding="utf-8-sig", newline="")


def _fields(names: list[str]) -> dict[str, int]:
    """Which of these column names or keys is each field."""
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    found = {field: [plain.index(n) for n in known if n in plain] for field, known in NAMES.items()}
    return {field: places[0] for field, places in found.items() if places}


def _header(file: TextIO, path: Path) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter, and the names."""
    for number, line in enumerate(islice(file, HEADER_ROWS), 1):
        splits = [
            (next(csv.reader([line], delimiter=d, skipinitialspace=True), []), d) for d in ",;\t|"
        ]
        for names, delimiter in sorted(splits, key=lambda split: -len(split[0])):
            if "file" in _fields(names):
                return number, delimiter, names
    raise InputError(f"{path} {NO_FILE_COLUMN}")


def _csv_rows(file: TextIO, path: Path) -> Iterator[Row]:
    skipped, delimiter, names = _header(file, path)
    columns = _fields(names)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            cells = [cell.strip(" \t\r\n\xa0\x1a\ufeff") for cell in cells]
            if any(cells[len(names) :]):
                raise csv.Error(
                    "it has more cells than the header; "
                    "put quotes around the cell with the separator"
                )
            if any(cells) and cells != [name.strip() for name in names]:
                cells += [""] * len(names)
                if not cells[columns["file"]]:
                    raise csv.Error("it names no file")
                yield {
                    field: cells[column].replace("\r\n", "\n") for field, column in columns.items()
                }
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}") from error


def _json_rows(file: TextIO, path: Path) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if not (line := line.strip().strip("\x1a\ufeff")):
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: it is not one whole JSON value") from error
        entry = entry if isinstance(entry, dict) else {"file": entry}
        if "body" in entry:  # OpenAI's batch format.
            yield {"custom_id": entry.get("custom_id") or f"line {number}", "request": entry}
            continue
        values = list(entry.values())
        row = {field: values[place] for field, place in _fields(list(entry)).items()}
        if not isinstance(row.get("file"), str) or not isinstance(row.get("prompt") or "", str):
            raise InputError(
                f"{path}, line {number}: it needs a string as its file, and as any prompt"
            )
        yield row


def read_manifest(path: Path) -> Iterator[Row]:
    """Each row has `file` and perhaps `prompt` and `id`, or else `custom_id` and `request`."""
    try:
        with _open(path) as file:
            rows = (
                _json_rows if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _csv_rows
            )
            yield from rows(file, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not readable text; save it as UTF-8") from error
