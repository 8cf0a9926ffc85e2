"""The index of one folder: an SQLite file whose `user_version` is 1.

`files` has each file's path within the folder, and its size and time when it was read. `entries`
has what can be found in them, with vectors in little-endian float16, and `words` is the full-text
index of their texts. `probes` has each model's vectors of `embedders.PROBES`.
"""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glisk.errors import InputError
from glisk.tasks.output.files import write_errors
from glisk.tasks.search.entries import VECTOR_TYPE, Extra, FileContent, Place, Space
from glisk.utils.private_files import make_private, user_cache
from glisk.utils.types import Floats

VERSION = 1
SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS files (
        name BLOB PRIMARY KEY, stamp TEXT, unread INTEGER, problems TEXT, is_retried INTEGER
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS entries (
        id INTEGER PRIMARY KEY, file BLOB, space INTEGER, vector BLOB,
        page INTEGER, start REAL, end REAL, line INTEGER, text TEXT
    );
    CREATE INDEX IF NOT EXISTS entries_by_file ON entries (file);
    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (text, content = '');
    CREATE TABLE IF NOT EXISTS probes (space INTEGER PRIMARY KEY, vectors BLOB);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
PAGE_BYTES = 1 << 14  # The default would leave a quarter empty around two vectors.
ROWS_AT_ONCE = 2048
BUSY_SECONDS = 60
# Kana, ideographs, Thai and their like have no spaces, so each letter is indexed as a word.
UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")

Ids = NDArray[np.int64]


class FileRecord(NamedTuple):
    stamp: str
    unread: int  # An `Extra`.
    problems: str  # One on each line.
    is_retried: bool


class Located(NamedTuple):
    file: str
    place: Place
    text: str | None


class SearchIndex:
    """Other commands may use the same file meanwhile. Each change is one transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.create_function("spaced", 1, _spaced, deterministic=True)

    def files(self) -> dict[str, FileRecord]:
        rows = self._database.execute("SELECT * FROM files")
        return {os.fsdecode(row[0]): FileRecord._make(row[1:]) for row in rows}

    def forget(self, names: Iterable[str]) -> None:
        with self._database:
            for name in names:
                self._delete(os.fsencode(name))

    def put(self, contents: Mapping[str, tuple[str, FileContent]]) -> None:
        """Replaces what is known of these files, each of which is given with its stamp."""
        with self._database:
            for name, (stamp, content) in contents.items():
                self._delete(os.fsencode(name))
                self._insert(os.fsencode(name), stamp, content)

    def _delete(self, file: bytes) -> None:
        for statement in (
            "INSERT INTO words (words, rowid, text) SELECT 'delete', id, spaced(text) "
            "FROM entries WHERE file = ? AND text NOT NULL",
            "DELETE FROM entries WHERE file = ?",
            "DELETE FROM files WHERE name = ?",
        ):
            self._database.execute(statement, [file])

    def _insert(self, file: bytes, stamp: str, content: FileContent) -> None:
        problems = "\n".join(content.problems).encode(errors="replace").decode()
        record = FileRecord(stamp, int(content.unread), problems, content.is_retried)
        self._database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", [file, *record])
        rows = (
            (file, Space.TEXTS if text else Space.PICTURES, vector.tobytes(), *place, text)
            for place, vector, text in content.entries
        )
        self._database.executemany(
            "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", rows
        )
        self._database.execute(
            "INSERT INTO words (rowid, text) "
            "SELECT id, spaced(text) FROM entries WHERE file = ? AND text NOT NULL",
            [file],
        )

    def probes(self, space: Space) -> bytes | None:
        select = "SELECT vectors FROM probes WHERE space = ?"
        return next((row[0] for row in self._database.execute(select, [space])), None)

    def put_probes(self, space: Space, vectors: bytes) -> None:
        with self._database:
            self._database.execute("REPLACE INTO probes VALUES (?, ?)", [space, vectors])

    def has(self, space: Space) -> bool:
        select = "SELECT 1 FROM entries WHERE space = ? LIMIT 1"
        return self._database.execute(select, [space]).fetchone() is not None

    def count_unread(self, extra: Extra) -> int:
        select = "SELECT count(*) FROM files WHERE unread & ?"
        return int(self._database.execute(select, [extra]).fetchone()[0])

    def vectors(self, space: Space) -> Iterator[tuple[Ids, Floats]]:
        """Yields a space's entries in the order of their ids, some thousands at a time."""
        select = "SELECT id, vector FROM entries WHERE space = ? ORDER BY id"
        cursor = self._database.execute(select, [space])
        while rows := cursor.fetchmany(ROWS_AT_ONCE):
            ids, vectors = zip(*rows, strict=True)
            values = np.frombuffer(b"".join(vectors), VECTOR_TYPE).reshape(len(ids), -1)
            yield np.array(ids), values.astype(np.float32)

    def having(self, phrase: str) -> Ids:
        """Returns the entries whose text has these words in a row, whatever their case."""
        quoted = _spaced(phrase).replace('"', " ").replace("\0", " ")
        cursor = self._database.execute("SELECT rowid FROM words(?)", [f'"{quoted}"'])
        return np.fromiter(chain.from_iterable(cursor), np.int64)

    def locate(self, entry: int) -> Located | None:
        select = "SELECT file, text, page, start, end, line FROM entries WHERE id = ?"
        rows = self._database.execute(select, [entry])
        return next(
            (Located(os.fsdecode(file), Place(*at), text) for file, text, *at in rows), None
        )


def _spaced(text: str) -> str:
    return UNSPACED.sub(r" \1 ", text)


def index_path(folder: Path, models: Collection[object]) -> Path:
    """Returns where the index of a folder is kept. Other models have another."""
    key = json.dumps([os.path.realpath(folder), *models], sort_keys=True)
    return user_cache() / "search" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.sqlite"


@contextlib.contextmanager
def open_index(path: Path | None, rebuild: bool = False) -> Iterator[SearchIndex]:
    """Opens the index at a path, or without one a private temporary file that SQLite deletes."""
    if path:
        with write_errors(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if rebuild:
                path.unlink(missing_ok=True)
            make_private(path)
    try:
        with contextlib.closing(sqlite3.connect(path or "", BUSY_SECONDS)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise InputError(f"a newer Glisk wrote the index {path}; --rebuild replaces it")
            if version < VERSION:
                database.executescript(f"PRAGMA page_size = {PAGE_BYTES}; {SCHEMA}")
            database.execute("PRAGMA secure_delete = ON")
            yield SearchIndex(database)
    except sqlite3.OperationalError as error:  # A full disk, for one.
        raise InputError(f"cannot write {path or 'a temporary file'}: {error}") from error
    except sqlite3.Error as error:
        raise InputError(f"cannot use the index {path}: {error}; --rebuild replaces it") from error
