"""Keeps a model's packed weights in a file, so that later starts only have to map it.

Format 1, little-endian: MAGIC (which ends in the version), the XXH3-64 of all that follows it,
the index's length as 8 bytes, the index as JSON, then the arrays. The index holds a `stamp`,
the `name`, which begins with the model's path, and each array's [offset, size].
Offsets count from the first multiple of ALIGNMENT after the index.
"""

import contextlib
import hashlib
import json
import logging
import mmap
import os
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from glisk.backends.ops import Bytes
from glisk.utils.atomic import PARTIAL, write_atomically
from glisk.utils.private_files import user_cache

log = logging.getLogger(__name__)

MAGIC = b"GLISKPK1"
HEADER = struct.Struct("<8sQQ")  # MAGIC, the checksum, and the index's length.
CHECKED_FROM = 16  # The checksum covers the bytes from here on.
ALIGNMENT = 64
MIN_FILE_BYTES = 16 << 20  # Less than this is packed in a few milliseconds.
FOLDER_BYTES = 32 << 30
ABANDONED_SECONDS = 3600


def cache_folder() -> Path | None:
    """Returns GLISK_PACKED_DIR, which if empty means no cache, or else the user's cache folder."""
    if (chosen := os.environ.get("GLISK_PACKED_DIR")) is not None:
        return Path(chosen) if chosen else None
    return user_cache() / "packed"


def packed_from(source: Path) -> list[Path]:
    """Returns the files that were packed from the models in a folder."""
    folder = cache_folder()
    paths = folder.glob("*.packed") if folder else ()
    return [path for path in paths if _name_in(path).startswith(f"{source.resolve()}{os.sep}")]


def _name_in(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError, struct.error), path.open("rb") as file:
        magic, _, length = HEADER.unpack(file.read(HEADER.size))
        if magic == MAGIC and length < path.stat().st_size:
            return str(json.loads(file.read(length)).get("name", ""))
    return ""


class PackedFile:
    """The file of packed weights for `name`. It is used only if it was saved with this `stamp`."""

    def __init__(self, folder: Path, name: str, stamp: str) -> None:
        self.path = folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.packed"
        self._name = name
        self._stamp = stamp
        self._used: dict[str, Bytes] = {}
        self._stored: dict[str, Bytes] = {}
        try:
            self._stored = self._read()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, struct.error) as error:
            log.warning("Packing the weights again: %s is unusable (%s)", self.path, error)

    def get(self, key: str, pack: Callable[[], Bytes]) -> Bytes:
        """Returns the stored array, or else packs it."""
        self._used[key] = self._stored[key] if key in self._stored else pack()
        return self._used[key]

    def save(self) -> None:
        """Writes the file if anything was packed. A failure costs only the next start's time."""
        if self._used.keys() <= self._stored.keys():
            return
        if sum(map(len, self._used.values())) < MIN_FILE_BYTES:
            return
        try:
            self._write()
            self._trim_folder()
        except OSError as error:
            log.warning("Could not keep the packed weights in %s: %s", self.path.parent, error)

    def _read(self) -> dict[str, Bytes]:
        with self.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        advise_huge_pages(mapped)
        magic, checksum, length = HEADER.unpack_from(mapped)
        if magic != MAGIC:
            raise ValueError("another format")
        data = np.frombuffer(mapped, np.uint8)
        if xxhash.xxh3_64_intdigest(data[CHECKED_FROM:].data) != checksum:
            raise ValueError("wrong checksum")
        index = json.loads(mapped[HEADER.size : HEADER.size + length])
        if index["stamp"] != self._stamp:
            return {}
        with contextlib.suppress(OSError):
            os.utime(self.path)
        data = data[aligned(HEADER.size + length) :]
        return {key: data[at : at + size] for key, (at, size) in index["arrays"].items()}

    def _contents(self) -> Iterator[bytes | memoryview]:
        """Yields what the checksum covers."""
        arrays = {}
        offset = 0
        for key, array in self._used.items():
            arrays[key] = (offset, len(array))
            offset += aligned(len(array))
        index = json.dumps({"stamp": self._stamp, "name": self._name, "arrays": arrays}).encode()
        padded = index.ljust(aligned(HEADER.size + len(index)) - HEADER.size)
        yield struct.pack("<Q", len(index)) + padded
        for array in self._used.values():
            yield array.data
            yield bytes(-len(array) % ALIGNMENT)

    def _write(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        checksum = xxhash.xxh3_64()
        for part in self._contents():
            checksum.update(part)
        header = MAGIC + struct.pack("<Q", checksum.intdigest())
        write_atomically(self.path, [header, *self._contents()])

    def _trim_folder(self) -> None:
        """Removes what killed writers left, and the least recently used files past FOLDER_BYTES."""
        for path in self.path.parent.glob(f"*{PARTIAL}"):
            if path.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                path.unlink()
        room = FOLDER_BYTES
        for path in sorted(self.path.parent.glob("*.packed"), key=lambda p: -p.stat().st_mtime):
            room -= path.stat().st_size
            if room < 0 and path != self.path:
                path.unlink()


def advise_huge_pages(memory: mmap.mmap) -> None:
    """Asks for huge pages, or decoding would miss the TLB every 4 KiB."""
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def aligned(size: int) -> int:
    """Rounds up to a multiple of ALIGNMENT."""
    return size + -size % ALIGNMENT
