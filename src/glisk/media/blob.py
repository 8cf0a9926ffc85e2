"""A file's content, in memory or on disk."""

import contextlib
import functools
import hashlib
import io
import stat
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from glisk.errors import TransientError


class Blob:
    """A file's content. One on disk stays there, since a video may be larger than memory."""

    def __init__(self, content: bytes | Path, password: str | None = None) -> None:
        # It may be read again later, from another working folder.
        self._content = content.absolute() if isinstance(content, Path) else content
        self.password = password  # Of a PDF.

    @property
    def path(self) -> Path | None:
        """Where it is on disk, if it is."""
        return self._content if isinstance(self._content, Path) else None

    @property
    def is_on_disk(self) -> bool:
        return self.path is not None

    def open(self) -> BinaryIO:
        if isinstance(self._content, bytes):
            return io.BytesIO(self._content)
        with _reading():
            if not stat.S_ISREG(self._content.stat().st_mode):
                raise ValueError("it is not a regular file")
            return self._content.open("rb")

    def read(self) -> bytes:
        with self.open() as file, _reading():
            return file.read()

    def read_part(self, offset: int, length: int) -> bytes:
        with self.open() as file, _reading():
            file.seek(offset)
            return file.read(length)

    @functools.cached_property
    def head(self) -> bytes:
        """The first bytes, which are enough to tell an image's format."""
        return self.read_part(0, 1024)

    @property
    def version(self) -> Hashable:
        """A key of a file on disk that changes with its content, and needs no pass over it."""
        assert isinstance(self._content, Path)
        with _reading():
            now = self._content.stat()
        return now.st_dev, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns, self.head

    @functools.cached_property
    def digest(self) -> bytes:
        if isinstance(self._content, bytes):
            return hashlib.sha256(self._content).digest()
        with self.open() as file, _reading():
            return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").digest()


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TransientError(f"cannot read the file: {reason}") from error
