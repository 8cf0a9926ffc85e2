"""Keeps finished pages' transcripts, so that a conversion resumes.

It is an SQLite file whose `user_version` is 1, with one table: transcripts(key, text). A key is the
SHA-256 of the settings that decide an answer, the file's content, and the page. So a changed file
or model is read again, and another output format is not.
"""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from glisk.documents.page import Page
from glisk.errors import InputError

VERSION = 1
SCHEMA = "CREATE TABLE IF NOT EXISTS transcripts (key BLOB PRIMARY KEY, text TEXT NOT NULL)"


class TranscriptStore:
    def __init__(self, database: sqlite3.Connection, job: Mapping[str, object]) -> None:
        self._database = database
        self._job = json.dumps(job, sort_keys=True, default=str).encode()

    def get(self, page: Page) -> str | None:
        query = "SELECT text FROM transcripts WHERE key = ?"
        row = self._database.execute(query, [self._key(page)]).fetchone()
        return row[0] if row else None

    def put(self, page: Page, text: str) -> None:
        with self._database:
            self._database.execute(
                "REPLACE INTO transcripts VALUES (?, ?)", [self._key(page), text]
            )

    def _key(self, page: Page) -> bytes:
        return hashlib.sha256(b"%b %b %d" % (self._job, page.blob.digest, page.frame)).digest()


@contextlib.contextmanager
def open_store(
    path: Path | None, job: Mapping[str, object], overwrite: bool
) -> Iterator[TranscriptStore]:
    """Without a path the store is a temporary file, which SQLite deletes."""
    if path and overwrite:
        path.unlink(missing_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path or "")) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise sqlite3.DatabaseError("a newer Glisk wrote it")
            database.execute(f"PRAGMA user_version = {VERSION}")
            database.execute(SCHEMA)
            yield TranscriptStore(database, job)
    except sqlite3.Error as error:
        raise InputError(f"cannot use {path}: {error}; --overwrite starts again") from error
