"""What each row was made from, so that a resumed batch can tell which rows are out of date.

The record is a hidden file beside the table, .NAME.glisk-rows. Its first line is {"version": 1},
and each other line is a `RowOrigin` as a JSON array, which is added before its row is written.
Without the file, every row stays as it is.
"""

import contextlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from glisk.errors import InputError
from glisk.media.blob import Blob
from glisk.tasks.output.files import hidden_beside
from glisk.tasks.output.job_record import ADVICE
from glisk.utils.atomic import write_atomically

VERSION = 1
SUFFIX = ".glisk-rows"


class FileVersion:
    """A file's stamp and hash as they are now. The hash is taken on demand, after the stamp."""

    def __init__(self, blob: Blob | None) -> None:
        self._blob = blob
        self.stamp: str | None = None  # Whatever changes the content changes this too.
        if blob and blob.is_on_disk:
            with contextlib.suppress(InputError), blob.open() as file:
                status = os.fstat(file.fileno())
                parts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                self.stamp = " ".join(map(str, parts))

    @cached_property
    def digest(self) -> str | None:
        """The content's SHA-256, or None for a link or a file that cannot be read."""
        with contextlib.suppress(InputError):
            return self._blob.digest.hex() if self._blob and self.stamp else None
        return None


class RowOrigin(NamedTuple):
    key: str  # A digest of the row's labels.
    row: str  # A digest of the row as it was written, which any edit changes.
    stamp: str | None
    content: str | None
    is_retried: bool  # It is an error that was not the file's fault.


class Provenance:
    """The record of each row's origin, which is looked up by the row's digest or its key's."""

    def __init__(self, table: Path) -> None:
        self._path = hidden_beside(table, SUFFIX)
        self._table = table
        self.by_row: dict[str, RowOrigin] = {}  # Has only rows that are as Glisk wrote them.
        self.by_key: dict[str, RowOrigin] = {}  # The latest row that was written with these labels.

    def load(self) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for line in file:
                try:
                    entry = json.loads(line)
                    origin = RowOrigin(*entry) if isinstance(entry, list) else None
                except (ValueError, TypeError):  # A line that was cut off.
                    continue
                if origin:
                    self.by_row[origin.row] = origin
                    self.by_key[origin.key] = origin
                elif entry != {"version": VERSION}:
                    raise InputError(f"{self._table} was begun by a newer Glisk; {ADVICE}")

    def start_again(self) -> None:
        write_atomically(self._path, [json.dumps({"version": VERSION}).encode()])

    def add(self, origin: RowOrigin) -> None:
        if not self._path.exists():
            self.start_again()
        with self._path.open("a") as file:
            file.write("\n" + json.dumps(origin))  # So a line that was cut off harms no other.

    def has_changed(self, origin: RowOrigin, file: FileVersion) -> bool:
        """Returns whether the file now has other content. One that is gone has not."""
        return file.stamp != origin.stamp and file.digest not in (None, origin.content)

    def restamp(self, origin: RowOrigin, file: FileVersion) -> None:
        """Notes that a file was only touched or copied, which spares hashing it next time."""
        if file.stamp != origin.stamp and file.digest == origin.content is not None:
            self.by_row[origin.row] = origin._replace(stamp=file.stamp)
            self.add(self.by_row[origin.row])
