"""A batch's table on disk: reading its rows back, adding rows, and replacing some."""

import contextlib
import csv
import itertools
import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from glisk.batch.provenance import Provenance
from glisk.batch.tables import OtherColumnsError, StoredLines, StoredRow, TableFormat
from glisk.batch.task import Row
from glisk.errors import InputError
from glisk.media.text import detect_encoding, encoding_sample
from glisk.tasks.output.files import atomic_output, output_lock, require_writable, write_errors
from glisk.tasks.output.guard import require_not_media
from glisk.tasks.output.job_record import ADVICE, job_path, read_job, require_same_job, write_job

log = logging.getLogger(__name__)

BYTE_ORDER_MARK = "\ufeff"
KEEP_BYTES = "surrogateescape"  # Bytes that are no character are written back as they were.
LAST_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z")  # In UTF-8. It may be cut off.


def has_content(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_size > 0  # noqa: PTH113  Path's may raise.


class BatchOutput:
    """A table on disk, with the `rows` that it had when it was opened.

    Nothing in it changes before the first new row, when it is certain that the job can run.
    """

    def __init__(self, path: Path, table: TableFormat, job: Row, overwrite: bool) -> None:
        self.path = path
        self.table = table
        self.rows: list[StoredRow] = []
        self.provenance = Provenance(path)
        self.is_overwriting = overwrite and has_content(path)  # Until the first new row.
        self._job = job
        self._begun = False
        self._encoding = "utf-8"
        self._end = 0  # Of the last whole row, in bytes of UTF-8.
        self._missing_end = ""  # What that row lacks of its line's end.
        self._replacements: dict[str, list[list[Row]]] = defaultdict(list)  # By a row's digest.
        require_writable(path)
        if overwrite:
            if not job_path(path).exists():
                require_not_media(path)
            return
        if has_content(path):
            require_same_job(path, job)
            self._read_rows()
            self.provenance.load()
        elif has_content(job_path(path)) and read_job(path) is None:
            raise InputError(f"{job_path(path)} exists, and is not Glisk's; {ADVICE}")

    def begin(self) -> None:
        """Drops a row that was cut off, or starts the table and the records beside it."""
        if self._begun:
            return
        self._begun = True
        self.is_overwriting = False
        if self.rows:
            if self._encoding != "utf-8":
                self._convert_to_utf8()
            self._drop_half_written_row()
            self._append(self._missing_end.encode())
            write_job(self.path, self._job)
            return
        with atomic_output(self.path):  # Emptied first, so that no old row lies under the new job.
            pass
        self.provenance.start_again()
        write_job(self.path, self._job)
        self._append(self.table.header)

    def append(self, row: Row) -> None:
        self.begin()
        self._append(self.table.line(row))

    def replace_row(self, old: StoredRow) -> list[Row]:
        """Marks a row for replacement at the next `flush`. Returns the list for its new rows."""
        self.begin()
        self._replacements[old.digest].append([])
        return self._replacements[old.digest][-1]

    def flush(self) -> None:
        """Rewrites the table, if rows are to be replaced. One that was edited meanwhile stays."""
        if not self._replacements:
            return
        with atomic_output(self.path) as file:
            for row, text in self._stored():
                if row and (places := self._replacements.get(row.digest)):
                    file.writelines(map(self.table.line, places.pop(0)))
                else:
                    file.write(text.encode(errors=KEEP_BYTES))
        self._replacements.clear()

    def _drop_half_written_row(self) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._end)
            if rest := file.read().decode(errors="replace"):
                log.warning("%s ends in a half-written row, which is dropped: %r", self.path, rest)
            file.truncate(self._end)

    def _convert_to_utf8(self) -> None:
        """Saves the table as UTF-8, since a spreadsheet's code page could not hold every answer.
        Which code page it had can only be guessed, so the original is kept.
        """
        unused = next(itertools.filterfalse(os.path.lexists, _backups(self.path)))
        original = shutil.copy(self.path, unused)
        message = "%s is read as %s and becomes UTF-8; the original is kept as %s"
        log.warning(message, self.path, self._encoding, original)
        text = self.path.read_bytes().decode(self._encoding).removeprefix(BYTE_ORDER_MARK)
        with atomic_output(self.path) as file:
            file.write(text.encode("utf-8-sig"))
        self._encoding = "utf-8"

    def _append(self, data: bytes) -> None:
        with self.path.open("ab") as file:  # By name, since an editor may have replaced it.
            file.write(data)

    def _read_rows(self) -> None:
        detected = detect_encoding(LAST_CHARACTER.sub(b"", encoding_sample(self.path)))
        if detected and not detected.lower().startswith(("ascii", "utf-8")):
            self._encoding = detected
        text = ""
        for row, text in self._stored():
            self._end += len(text.encode(errors=KEEP_BYTES))
            if row:
                self.rows.append(row)
        if not text.endswith("\n"):
            self._missing_end = self.table.line_end.removeprefix(text[-1:])

    def _stored(self) -> Iterator[StoredLines]:
        """Yields the table's whole lines, as they are or will be in UTF-8."""
        count = 0
        with self.path.open(encoding=self._encoding, errors=KEEP_BYTES, newline="") as file:
            has_mark = file.read(1) == BYTE_ORDER_MARK
            if not has_mark:
                file.seek(0)
            if has_mark or self._encoding != "utf-8":
                yield StoredLines(None, BYTE_ORDER_MARK)
            try:
                for stored in self.table.read(file):
                    count += stored.row is not None
                    yield stored
            except OtherColumnsError as error:
                raise InputError(f"{self.path} lacks some of its columns; {ADVICE}") from error
            except (ValueError, csv.Error) as error:
                row = f"row {count + 1} is damaged ({error})"
                raise InputError(f"{self.path}: {row}; mend or remove it, or {ADVICE}") from error


def _backups(path: Path) -> Iterator[Path]:
    yield path.with_name(f"{path.name}.bak")
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}.{number}.bak")


def own_files(path: Path) -> list[Path]:
    """Returns a table and the visible files that a batch keeps beside it."""
    return [path, job_path(path), *itertools.takewhile(os.path.lexists, _backups(path))]


@contextlib.contextmanager
def open_output(path: Path, table: TableFormat, job: Row, overwrite: bool) -> Iterator[BatchOutput]:
    """Yields the table, locked. Rows that were replaced are saved however the block ends."""
    with output_lock(path), write_errors(path):
        output = BatchOutput(path, table, job, overwrite)
        try:
            yield output
        finally:
            output.flush()
