"""Lists the files under a folder, as a file manager shows them."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

SYSTEM_NAMES = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "desktop.ini",
    "ehthumbs.db",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}


class FolderEntry(NamedTuple):
    path: Path
    fault: str | None = None  # Why it cannot be read, if it is such a folder.


def is_hidden(name: str) -> bool:
    if name in (".", ".."):
        return False
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_NAMES


def walk(path: Path, skipped: Collection[Path] = ()) -> Iterator[FolderEntry]:
    """Yields a file, or all under a folder in order of name. `skipped` are resolved paths."""
    real = Path(os.path.realpath(path))
    if real in skipped:
        return
    if not real.is_dir():
        yield FolderEntry(path)
        return
    try:
        names = sorted(entry.name for entry in path.iterdir() if not is_hidden(entry.name))
    except OSError as error:
        yield FolderEntry(path, f"cannot read the folder: {error.strerror}")
        return
    skipped = {*skipped, real}  # A link may lead in a circle.
    for name in names:
        yield from walk(path / name, skipped)


def natural_order(path: Path) -> list[list[str | int]]:
    """Returns a key by which page2 comes before page10."""
    parts = (re.split("([0-9]+)", part.casefold()) for part in path.parts)
    return [[int(run) if index % 2 else run for index, run in enumerate(runs)] for runs in parts]
