"""Lists the files under a folder, as a file manager shows them."""

import os
import re
from collections.abc import Collection, Iterator, Set
from operator import attrgetter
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
    for name, fault in walk_names(str(path), {str(each) for each in skipped}):
        yield FolderEntry(Path(name), fault)


def walk_names(path: str, skipped: Set[str] = frozenset()) -> Iterator[tuple[str, str | None]]:
    """Does what `walk` does on strings, which is ten times as fast."""
    real = os.path.realpath(path)
    if real in skipped:
        return
    if not Path(real).is_dir():
        yield path, None
        return
    try:
        with os.scandir(path) as listing:
            entries = sorted(
                (each for each in listing if not is_hidden(each.name)), key=attrgetter("name")
            )
    except OSError as error:
        yield path, f"cannot read the folder: {error.strerror}"
        return
    skipped = {*skipped, real}  # A link may lead in a circle.
    for entry in entries:
        if not entry.is_file(follow_symlinks=False):
            yield from walk_names(entry.path, skipped)
        elif f"{real}{os.sep}{entry.name}" not in skipped:
            yield entry.path, None


def natural_order(path: Path) -> list[list[str | int]]:
    """Returns a key by which page2 comes before page10."""
    parts = (re.split("([0-9]+)", part.casefold()) for part in path.parts)
    return [[int(run) if index % 2 else run for index, run in enumerate(runs)] for runs in parts]
