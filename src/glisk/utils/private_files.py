"""Where Glisk keeps what it derives from a user's files, and who may read it."""

import contextlib
import os
from pathlib import Path

from glisk.utils.atomic import PRIVATE


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "glisk"


def make_private(database: Path) -> bool:
    """Creates an SQLite file, or takes others' rights to it away. Returns whether it can be used.

    SQLite gives a new journal the file's mode.
    """
    if not database.exists():
        database.touch(PRIVATE)
    for file in (database, database.with_name(f"{database.name}-journal")):
        with contextlib.suppress(OSError):  # It is absent, another user's, or on FAT.
            file.chmod(PRIVATE)
    return os.access(database, os.R_OK | os.W_OK)
