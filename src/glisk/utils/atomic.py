"""Writes a file so that no reader sees a part of it."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"  # The suffix of what a killed writer leaves.
PRIVATE = 0o600


@contextlib.contextmanager
def atomic_file(partial: Path, path: Path) -> Iterator[BinaryIO]:
    """Yields a new private file, `partial`, which becomes `path` unless the block raises."""
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, PRIVATE)
    try:
        with os.fdopen(descriptor, "w+b") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Writes a file for Glisk's own use, which only its owner can read."""
    with atomic_file(path.with_name(secrets.token_hex(8) + PARTIAL), path) as file:
        file.writelines(parts)
