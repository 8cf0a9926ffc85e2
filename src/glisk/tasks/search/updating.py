"""Brings an index up to date with its folder."""

import logging
import os
import time
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from glisk.media import folders
from glisk.media.blob import Blob
from glisk.media.text import has_text_suffix
from glisk.tasks.replicas import Replicas
from glisk.tasks.search.entries import Extra, FileContent
from glisk.tasks.search.index import FileRecord, SearchIndex
from glisk.tasks.search.reader import FILES_AT_ONCE, FileReader, IndexWorker
from glisk.utils.in_order import results_in_order
from glisk.utils.interrupts import interrupt_scope
from glisk.utils.progress import progress
from glisk.utils.terminal import without_controls

log = logging.getLogger(__name__)

COMMIT_SECONDS = 1
MAX_REPORTED = 50  # Files with problems, in one run. The others are counted.


class Changes(NamedTuple):
    """Names are paths within the folder. That of a lone file is empty."""

    stamps: dict[str, str]  # Of the files that are to be read.
    gone: list[str]
    known: Mapping[str, FileRecord]


def path_in(root: str, name: str) -> str:
    return os.path.join(root, name) if name else root  # noqa: PTH118


def find_changes(index: SearchIndex, root: str, extras: Extra) -> Changes:
    known = index.files()
    prefix = len(path_in(root, "x")) - 1
    wanted = int(extras)
    stamps = {}
    present = set()
    for path, fault in folders.walk_names(root):
        name = path[prefix:]
        if fault:  # Its files are not gone, though they cannot be seen now.
            log.warning("%s: %s", path, fault)
            present |= {each for each in known if each.startswith(path_in(name, "x")[:-1])}
            continue
        present.add(name)
        stamp = _stamp(path)
        record = known.get(name)
        if not record or record.stamp != stamp or record.unread & wanted or record.is_retried:
            stamps[name] = stamp
    return Changes(stamps, list(known.keys() - present), known)


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116  A Path would take longer than the call.
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def reading_order(names: Iterable[str]) -> list[str]:
    """Puts texts first. They are quick, and then the two models seldom contend for the cores."""
    return sorted(
        names, key=lambda name: not (has_text_suffix(name) or name.lower().endswith(".pdf"))
    )


def read_files(reader: FileReader, paths: Iterable[str]) -> Generator[FileContent, None, None]:
    with ThreadPoolExecutor(FILES_AT_ONCE, "glisk-index") as pool, interrupt_scope() as interrupt:
        started = (pool.submit(reader.read, path, Blob(Path(path)), interrupt) for path in paths)
        yield from results_in_order(started, 2 * FILES_AT_ONCE)


def read_on_replicas(
    replicas: Replicas[IndexWorker], paths: Iterable[str]
) -> Generator[FileContent, None, None]:
    started = (replicas.submit(IndexWorker.read, (path, Blob(Path(path)))) for path in paths)
    yield from results_in_order(started, replicas.capacity)


def store(
    index: SearchIndex,
    root: str,
    changes: Changes,
    contents: Iterable[tuple[str, FileContent]],
    shows_progress: bool,
) -> None:
    """Puts files into the index as they come, and reports each problem that is new."""
    pending: dict[str, tuple[str, FileContent]] = {}
    committed = time.monotonic()
    troubled = 0
    is_new = not all(
        name in changes.known and changes.known[name].is_retried for name in changes.stamps
    )
    with progress("Indexing", len(changes.stamps), shows_progress and is_new, logs=True) as advance:
        try:
            for name, content in contents:
                earlier = changes.known[name].problems.split("\n") if name in changes.known else []
                problems = [each for each in content.problems if each not in earlier]
                troubled += bool(problems)
                for problem in problems if troubled <= MAX_REPORTED else ():
                    log.warning("%s: %s", without_controls(path_in(root, name)), problem)
                pending[name] = changes.stamps[name], content
                if time.monotonic() - committed > COMMIT_SECONDS:
                    index.put(pending)
                    pending = {}
                    committed = time.monotonic()
                advance()
        finally:
            index.put(pending)
    if troubled > MAX_REPORTED:
        log.warning("%d more files could not be read.", troubled - MAX_REPORTED)
