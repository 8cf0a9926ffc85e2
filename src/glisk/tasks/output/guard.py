"""Keeps a command from replacing a file that Glisk did not write, or that was changed since."""

import codecs
import contextlib
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import BinaryIO, cast
from urllib.parse import unquote, urlsplit

from glisk.media.formats import format_of
from glisk.tasks.output.files import (
    OutputRefusedError,
    atomic_output,
    is_stream,
    output_lock,
    real_path,
    require_writable,
    write_errors,
)
from glisk.tasks.output.record import OutputRecord, RecordEntry

ADVICE = "choose another name, or replace it with --overwrite"
HEAD_BYTES = 1 << 16


class GuardedOutput:
    """An output file that is replaced only if nothing of the user's is lost, or with `overwrite`.

    A file that is in no record may still be an earlier result. It counts as one if it equals the
    new result, so it is compared with that as it grows. The record is in `record_folder`, or else
    in the file's own.
    """

    def __init__(
        self,
        path: Path,
        overwrite: bool,
        *,
        is_text: bool = True,
        record_folder: Path | None = None,
    ) -> None:
        self.path = path
        self._overwrite = overwrite
        self._is_text = is_text
        self._record = OutputRecord(path, record_folder or real_path(path).parent)
        self.needs_comparing = False  # Set by `check`.
        self._compared_bytes = 0

    def check(self, opening: str = "") -> None:
        """Refuses what can be refused before any work. Every result starts with `opening`."""
        self.needs_comparing = self._require_replaceable(None)
        self.compare(opening.encode())

    def compare(self, content: bytes, offset: int = 0) -> None:
        """Refuses a file in no record that differs from this part of the new result."""
        if not self.needs_comparing:
            return
        with write_errors(self.path), contextlib.suppress(FileNotFoundError):
            with self.path.open("rb") as file:
                is_same = os.pread(file.fileno(), len(content), offset) == content
            if not is_same:
                raise self._foreign()

    def compare_written(self, file: BinaryIO) -> None:
        """Calls `compare` on what was added to the file that `writing` gave."""
        if self.needs_comparing:
            file.seek(self._compared_bytes)
            self.compare(file.read(), self._compared_bytes)
            self._compared_bytes = file.tell()

    @contextlib.contextmanager
    def writing(self, parts: Set[str] | None = frozenset()) -> Iterator[BinaryIO]:
        """Yields a file as `atomic_output` does, within the caller's lock.

        The output is checked again at the end, since it may have been edited meanwhile. `parts`
        is read then too, and recorded. With None, no record is made.
        """
        with atomic_output(self.path) as file:
            yield file
            if is_stream(self.path):
                return
            file.seek(0)
            digest = _sha256(file)
            if self._require_replaceable(digest):
                raise self._foreign()
            if parts is not None:
                self._record.add(RecordEntry(digest, frozenset(parts)))

    def write(self, content: bytes, *, is_recorded: bool = True) -> None:
        """Locks the output and replaces it."""
        with output_lock(self.path), self.writing(frozenset() if is_recorded else None) as file:
            file.write(content)

    def digest(self) -> str | None:
        """Returns the present file's SHA-256, or None if it has nothing to lose."""
        with write_errors(self.path):
            if is_stream(self.path) or not (self.path.is_file() and self.path.stat().st_size):
                return None
            with self.path.open("rb") as file:
                return _sha256(file)

    def entry(self) -> RecordEntry | None:
        """Returns the present file's entry, or if it was changed since, the last one."""
        digest = self.digest()
        entries = self._record.entries()
        own = [entry for entry in entries if entry.sha256 == digest] or entries
        return own[-1] if own else None

    def is_untouched(self) -> bool:
        """Returns whether the file is there as Glisk wrote it."""
        return self.digest() in [entry.sha256 for entry in self._record.entries()]

    def _require_replaceable(self, new_digest: str | None) -> bool:
        """Raises if the file has to stay. Returns whether only its content can tell."""
        require_writable(self.path)
        digest = self.digest()
        written = [entry.sha256 for entry in self._record.entries()]
        if digest in (None, new_digest, *written):
            return False
        if self._is_text:
            require_not_media(self.path)
        if written and not self._overwrite:
            raise OutputRefusedError(f"{self.path} was changed since Glisk wrote it; {ADVICE}")
        return not self._overwrite

    def _foreign(self) -> OutputRefusedError:
        return OutputRefusedError(f"{self.path} exists, and Glisk has no record of it; {ADVICE}")


def _sha256(file: BinaryIO) -> str:
    return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def require_not_media(path: Path) -> None:
    """Refuses to put text over an image, a PDF, a recording or another binary file.

    That is what `--output *.wav` asks for, so --overwrite does not allow it either.
    """
    with write_errors(path):
        if is_stream(path) or not path.is_file():
            return
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    if format_of(head[:1024]) or head.startswith(b"RIFF") or _is_binary(head):
        raise OutputRefusedError(
            f"{path} is a picture, a PDF, a recording or other data, and text never replaces one"
        )


def _is_binary(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return b"\0" in head
    return False


def local_paths(names: Iterable[str]) -> Iterator[Path]:
    """Yields the path that each of a command's files or file: URLs stands for."""
    for name in names:
        is_url = name.lower().startswith("file:")
        yield Path(unquote(urlsplit(name).path) if is_url else name)
