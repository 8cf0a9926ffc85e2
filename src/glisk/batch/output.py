"""The output file, which is its own record of what is done.

Beside it, OUTPUT.job.json holds {"version": 1, "job": {...}}: all that decides the answers. It is
written before the first row, and a run that would give other answers is refused. A job file from an
earlier release lacks some of today's entries, and is judged by those that it has.
"""

import codecs
import contextlib
import csv
import fcntl
import hashlib
import json
import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from glisk.atomic import write_atomically
from glisk.batch.encodings import detect_encoding
from glisk.batch.tables import Key, OtherColumnsError, Table
from glisk.batch.task import Row
from glisk.errors import InputError

log = logging.getLogger(__name__)

VERSION = 1
# A job file that lacks one of these was made before that flag existed, and so without it.
LATER_FLAGS = """
    fields date_order decimal_mark confidence pages transcribe transcribe_model language
    embed truncate every start end
""".split()
BYTE_ORDER_MARK = "\ufeff"
ADVICE = "choose another --output, or start again with --overwrite"


def job_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.job.json")


def _digest(key: Key) -> bytes:
    return hashlib.blake2b(json.dumps(key).encode(), digest_size=12).digest()


class Done:
    """The rows that an earlier run wrote. A manifest may list one file twice, so they count."""

    def __init__(self, table: Table, keys: Counter[bytes]) -> None:
        self._table = table
        self._keys = keys.copy()

    def __len__(self) -> int:
        return self._keys.total()

    def claim(self, labels: Row) -> bool:
        """Returns whether this task's row exists. Each row answers for one task."""
        digest = _digest(self._table.key(labels))
        if self._keys[digest] == 0:
            return False
        self._keys[digest] -= 1
        return True


class Output:
    """Nothing on disk changes before the first `write`, when it is certain that the job can run."""

    def __init__(self, file: BinaryIO, path: Path, table: Table, job: Row, overwrite: bool) -> None:
        self._file = file
        self._path = path
        self._table = table
        self._job = job
        self._begun = False
        self._keys: Counter[bytes] = Counter()
        self._encoding = "utf-8"
        self._end = 0  # Of the last whole row, in bytes of UTF-8.
        self._missing_end = ""  # What that row lacks of its line's end.
        if not overwrite and path.stat().st_size:
            self._check_job()
            self._read_rows()

    def done(self) -> Done:
        return Done(self._table, self._keys)

    def write(self, row: Row) -> None:
        if not self._begun:
            self._begin()
        self._append(self._table.line(row))

    def close(self) -> None:
        self._file.close()

    def _begin(self) -> None:
        """Drops a row that was cut off, or starts the file and the record of its job."""
        self._begun = True
        if self._keys:
            if self._encoding != "utf-8":
                self._convert_to_utf8()
            self._file.truncate(self._end)
            self._append(self._missing_end.encode())
            return
        self._file.truncate(0)
        record = json.dumps({"version": VERSION, "job": self._job}, indent=1)
        job_path(self._path).write_text(record)
        self._append(self._table.header)

    def _convert_to_utf8(self) -> None:
        """A spreadsheet's code page could not hold every answer. Which one it is can only be
        guessed, so the original is kept.
        """
        path = self._path.resolve()
        original = shutil.copy(path, f"{self._path}.bak")
        message = "%s is read as %s and becomes UTF-8; the original is kept as %s"
        log.warning(message, self._path, self._encoding, original)
        text = path.read_bytes().decode(self._encoding).removeprefix(BYTE_ORDER_MARK)
        mode = path.stat().st_mode
        write_atomically(path, [codecs.BOM_UTF8, text.encode()])
        path.chmod(mode)
        replaced = self._file
        self._file = _open_locked(path)
        replaced.close()

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()

    def _check_job(self) -> None:
        try:
            saved = json.loads(job_path(self._path).read_bytes())
            version = saved["version"]
            job = dict.fromkeys(LATER_FLAGS) | dict(saved["job"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self._path} exists, and has no record of its job; {ADVICE}"
            ) from error
        if version != VERSION:
            raise InputError(f"{self._path} was begun by a newer Glisk; {ADVICE}")
        ours = json.loads(json.dumps(self._job))
        if changed := [name for name in job if ours.get(name) != job[name]]:
            raise InputError(
                f"{self._path} was made with another {' and '.join(changed)}; {ADVICE}"
            )

    def _read_rows(self) -> None:
        if not _is_utf8(self._path):
            self._encoding = detect_encoding(self._path.read_bytes())
        # A last row may be cut off within a character.
        with self._path.open(encoding=self._encoding, errors="replace", newline="") as file:
            has_mark = file.read(1) == BYTE_ORDER_MARK
            if not has_mark:
                file.seek(0)
            if has_mark or self._encoding != "utf-8":
                self._end = len(codecs.BOM_UTF8)
            try:
                self._count_rows(file)
            except OtherColumnsError as error:
                raise InputError(f"{self._path} lacks some of its columns; {ADVICE}") from error
            except (ValueError, csv.Error) as error:
                row = f"row {self._keys.total() + 1} is damaged ({error})"
                raise InputError(f"{self._path}: {row}; mend or remove it, or {ADVICE}") from error

    def _count_rows(self, lines: Iterator[str]) -> None:
        text = ""
        for key, text in self._table.read(lines):
            self._end += len(text.encode())
            if key is not None:
                self._keys[_digest(key)] += 1
        if not text.endswith("\n"):
            self._missing_end = self._table.line_end.removeprefix(text[-1:])


def _is_utf8(path: Path) -> bool:
    """Returns whether it is, as far as its last whole character."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        with path.open("rb") as file:
            for line in file:
                decoder.decode(line)
    except UnicodeDecodeError:
        return False
    return True


def _open_locked(path: Path) -> BinaryIO:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("a+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.pop_all()
    return file


@contextlib.contextmanager
def open_output(path: Path, table: Table, job: Row, overwrite: bool) -> Iterator[Output]:
    try:
        with (
            _open_locked(path) as file,
            contextlib.closing(Output(file, path, table, job, overwrite)) as output,
        ):
            yield output
    except BlockingIOError as error:
        raise InputError(f"another batch is writing {path}") from error
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
