"""Keeps the model's answers for finished pages, so that a conversion resumes.

It is an SQLite file whose `user_version` is 2, with the table transcripts(key, text, confidence,
problem). A key is the SHA-256 of the settings that decide an answer, the file's content, the page,
and the name of the question, which is empty for the whole page as it stands. So a changed file or
model is read again, and another output format is not. The row of the name `QUESTIONS` lists a
page's other names, as JSON. Version 1 lacks those rows, and the last two columns.

Earlier releases made keys of `EARLIER_SETTINGS` as they were typed. Such a row gets its new key
when it is first used. It has only a chat template's path, so the table earlier(written_ns) tells
when those rows were last written, and they are passed over if the template has changed since.
"""

import contextlib
import hashlib
import json
import logging
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.tasks.documents.model.answers import Answer
from glisk.tasks.documents.page import Page
from glisk.tasks.output.files import write_errors
from glisk.utils.private_files import make_private

log = logging.getLogger(__name__)

VERSION = 2
QUESTIONS = "#questions"
SCHEMA = """
    CREATE TABLE IF NOT EXISTS transcripts (key BLOB PRIMARY KEY, text TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS earlier (written_ns INTEGER NOT NULL);
"""
FROM_VERSION_1 = f"""
    BEGIN IMMEDIATE;
    {SCHEMA}
    ALTER TABLE transcripts ADD COLUMN confidence REAL NOT NULL DEFAULT 1;
    ALTER TABLE transcripts ADD COLUMN problem TEXT;
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
EARLIER_SETTINGS = (
    "model revision mmproj dtype chat_template max_image_tokens mm_processor_kwargs media_io_kwargs"
).split()


class PageStore:
    """Gets and puts answers, from any thread. With `reread` it finds none, so all are kept anew."""

    def __init__(
        self,
        database: sqlite3.Connection,
        job: Mapping[str, object],
        earlier_job: Mapping[str, object] | None,
        reread: bool,
    ) -> None:
        self._database = database
        self._job = job
        self._earlier_job = earlier_job
        self._reread = reread
        self._lock = threading.Lock()

    def answers(self, page: Page) -> dict[str, Answer]:
        """Returns those that were kept. Raises InputError if the file cannot be read."""
        listed = self._get(page, QUESTIONS)
        names = {"", *(json.loads(listed.text) if listed else ())}
        return {name: answer for name in names if (answer := self._get(page, name))}

    def put(self, page: Page, answers: Mapping[str, Answer]) -> None:
        """Keeps all the answers that a page was read from."""
        named = dict(answers)
        if others := list(filter(None, answers)):
            named[QUESTIONS] = Answer(json.dumps(others))
        rows = [(_key(self._job, page, question), *answer) for question, answer in named.items()]
        with self._lock, self._database:
            self._database.executemany("REPLACE INTO transcripts VALUES (?, ?, ?, ?)", rows)

    def _get(self, page: Page, question: str) -> Answer | None:
        key = _key(self._job, page, question)
        if self._reread:
            return None
        with self._lock, self._database:
            if self._earlier_job and not question:
                update = "UPDATE OR IGNORE transcripts SET key = ? WHERE key = ?"
                self._database.execute(update, [key, _key(self._earlier_job, page, question)])
            select = "SELECT text, confidence, problem FROM transcripts WHERE key = ?"
            row = self._database.execute(select, [key]).fetchone()
        return Answer(*row) if row else None


def _key(job: Mapping[str, object], page: Page, question: str) -> bytes:
    settings = json.dumps(job, sort_keys=True, default=str).encode()
    named = b"%b %b %d%b" % (settings, page.blob.digest, page.frame, question.encode())
    return hashlib.sha256(named).digest()


@contextlib.contextmanager
def open_store(path: Path | None, settings: Settings, reread: bool = False) -> Iterator[PageStore]:
    """Opens the store at a path, or without one a private temporary file that SQLite deletes."""
    with write_errors(path or Path()):
        is_usable = not path or make_private(path)
    if not is_usable:
        log.warning("%s is another user's, so the pages that are read now will not be kept.", path)
        path = None
    job = settings.result_key() if path else {}
    written_ns = path.stat().st_mtime_ns if path else 0
    try:
        with contextlib.closing(sqlite3.connect(path or "", check_same_thread=False)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise InputError(f"cannot use {path}: a newer Glisk wrote it; move it or delete it")
            if version < VERSION:
                database.executescript(FROM_VERSION_1)
            earlier_job = _earlier_job(database, settings, written_ns) if path else None
            yield PageStore(database, job, earlier_job, reread)
    except sqlite3.OperationalError as error:  # A full disk, for one. The pages are still there.
        raise InputError(f"cannot write {path or 'a temporary file'}: {error}") from error
    except sqlite3.Error as error:
        raise InputError(
            f"cannot use {path}: {error}; delete it to read its pages again"
        ) from error


def _earlier_job(
    database: sqlite3.Connection, settings: Settings, written_ns: int
) -> dict[str, object] | None:
    """Returns the settings as an earlier release's keys have them, if its rows still hold."""
    with database:
        first = "INSERT INTO earlier SELECT ? WHERE NOT EXISTS (SELECT * FROM earlier)"
        database.execute(first, [written_ns])
    (written_ns,) = database.execute("SELECT written_ns FROM earlier").fetchone()
    template = settings.chat_template
    is_file = template != settings.chat_template_text()
    if template and is_file and Path(template).stat().st_mtime_ns > written_ns:
        return None
    return {name: getattr(settings, name) for name in EARLIER_SETTINGS}
