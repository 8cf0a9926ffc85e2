"""A store in a folder, which any number of one user's processes may share.

Format 1: an entry is the file `entries/XX/KEY`, with the key in hexadecimal and XX its first two
digits. It holds MAGIC (which ends in the version), the XXH3-128 of the key and the value, and the
value. It is written under another name and then renamed, so no reader sees a part of one, and no
lock is needed. Its time of modification is its time of last use.
"""

import contextlib
import logging
import os
import threading
import time
from pathlib import Path

import xxhash

from glisk.utils.atomic import PARTIAL, write_atomically

log = logging.getLogger(__name__)

MAGIC = b"GLISKCE1"
HEADER_BYTES = len(MAGIC) + 16
# A process counts only its own writes between two scans of the folder. It scans after this share
# of the capacity, so that is how far each writer can take the folder over.
SCAN_SHARE = 0.05
ABANDONED_SECONDS = 600
QUIET_SECONDS = 60


def _header(key: bytes, value: bytes) -> bytes:
    checksum = xxhash.xxh3_128(key)
    checksum.update(value)
    return MAGIC + checksum.digest()


def _make_private(folder: Path) -> None:
    """Makes a folder and its missing parents, for their owner alone."""
    if not folder.parent.exists():
        _make_private(folder.parent)
    folder.mkdir(0o700, exist_ok=True)


class FolderStore:
    """A `TierStore` of files, of which the least recently used go beyond `capacity` bytes."""

    def __init__(self, folder: Path, capacity: int) -> None:
        """Makes the folder, or raises OSError."""
        self._root = folder / "entries"
        self._capacity = capacity
        _make_private(self._root)
        with contextlib.suppress(OSError):  # A copy of the folder may have lost its mode.
            self._root.chmod(0o700)
        self._unscanned = capacity  # So that the first write scans.
        self._lock = threading.Lock()
        self._quiet_until: dict[str, float] = {}

    def _path(self, key: bytes) -> Path:
        return self._root / key[:1].hex() / key.hex()

    def _warn(self, what: str, detail: object) -> None:
        """Logs each kind of trouble at most once in QUIET_SECONDS."""
        if time.monotonic() >= self._quiet_until.get(what, 0):
            self._quiet_until[what] = time.monotonic() + QUIET_SECONDS
            log.warning("The cache in %s %s: %s", self._root.parent, what, detail)

    def get(self, key: bytes) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                owner = os.fstat(file.fileno()).st_uid
                header = file.read(HEADER_BYTES)
                value = file.read()
        except FileNotFoundError:
            if not self._root.exists():
                self._warn("has gone", "it will be made again")
            return None
        except OSError as error:
            self._warn("cannot be read", error)
            return None
        if owner != os.geteuid():
            self._discard(path, "has an entry of another user")
            return None
        if header != _header(key, value):
            self._discard(path, "has a damaged or foreign entry")
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return value

    def _discard(self, path: Path, fault: str) -> None:
        self._warn(fault, path.name)
        with contextlib.suppress(OSError):
            path.unlink()

    def put(self, key: bytes, value: bytes) -> None:
        if len(value) > self._capacity:
            return
        path = self._path(key)
        try:
            _make_private(path.parent)
            write_atomically(path, [_header(key, value), value])
            self._count(HEADER_BYTES + len(value))
        except OSError as error:
            self._warn("cannot be written", error.strerror or error)

    def _count(self, size: int) -> None:
        with self._lock:
            self._unscanned += size
            if self._unscanned >= self._capacity * SCAN_SHARE:
                self._unscanned = 0
                self._evict()

    def _evict(self) -> None:
        """Removes the oldest entries, and what killed writers left. Other processes may too."""
        entries = []
        for path in self._root.glob("[0-9a-f][0-9a-f]/*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix != PARTIAL:
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif status.st_mtime < time.time() - ABANDONED_SECONDS:
                    path.unlink()
        room = self._capacity * (1 - SCAN_SHARE)
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)
