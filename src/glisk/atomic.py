"""Writes a file so that no reader sees a part of it."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

PARTIAL = ".partial"  # The suffix of what a killed writer leaves.


def write_atomically(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Only its owner can read the file."""
    descriptor, name = tempfile.mkstemp(PARTIAL, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(parts)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
