"""Remembers what Glisk wrote in a folder, so that it can tell its own files from the user's.

The record is the hidden file `.glisk-outputs`. Format 1 has a line for each result that was
written: {"version": 1, "name": ..., "sha256": ..., "parts": ...}. `name` is a hash of the path
from that folder, and `sha256` is the content's. `parts` is text with a hash for each input and page
that the result has whole. Lines are only appended, so commands can share a folder with no lock.
"""

import hashlib
import json
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from glisk.tasks.output.files import real_path
from glisk.utils.atomic import PRIVATE

log = logging.getLogger(__name__)

RECORD = ".glisk-outputs"
VERSION = 1


class RecordEntry(NamedTuple):
    sha256: str
    parts: frozenset[str]


def short_hash(text: str, digits: int = 12) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:digits]


class OutputRecord:
    """The entries of one output, in the record of `folder`."""

    def __init__(self, output: Path, folder: Path) -> None:
        self._path = folder / RECORD
        name = short_hash(os.path.relpath(real_path(output), real_path(folder)), 32)
        self._opening = f'{{"version": {VERSION}, "name": "{name}"'

    def entries(self) -> list[RecordEntry]:
        """Returns them oldest first. One that cannot be read is absent, which protects its file."""
        try:
            text = self._path.read_text("ascii", errors="replace")
        except OSError:
            return []
        line = re.escape(self._opening) + r', "sha256": "(\w+)", "parts": "([\w ]*)"}'
        return [
            RecordEntry(digest, frozenset(parts.split()))
            for digest, parts in re.findall(line, text)
        ]

    def add(self, entry: RecordEntry) -> None:
        """Appends an entry. A failure only means that a later run may ask for --overwrite."""
        if entry in self.entries()[-1:]:
            return
        rest = json.dumps({"sha256": entry.sha256, "parts": " ".join(sorted(entry.parts))})
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        try:
            with os.fdopen(os.open(self._path, flags, PRIVATE), "wb", buffering=0) as file:
                file.write(f"{self._opening}, {rest.removeprefix('{')}\n".encode())
        except OSError as error:
            log.warning("Cannot note in %s what was written: %s", self._path, error.strerror)
