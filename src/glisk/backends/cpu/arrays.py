"""The memory of the CPU back end's tensors and caches."""

import mmap
import sys
from typing import NamedTuple

import numpy as np

from glisk.backends.cpu.packed import ALIGNMENT
from glisk.backends.ops import Bytes
from glisk.utils.types import Floats

MAP_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
# MAP_NORESERVE, which Python has only from 3.13 on. Without it Linux counts unused caches as
# memory, and refuses to fork a process with large ones.
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
MIN_ALIGNED_ROWS = 32  # With fewer, aligning an output costs more than its split cache lines.


class CpuRotation(NamedTuple):
    table: Floats  # [tokens, cosines then sines]
    adjacent: bool
    before_norm: bool


def lazy_zeros(size: int) -> Bytes:
    """Returns zeros that cost memory only as they are used. np.zeros would ask for huge pages."""
    return np.frombuffer(mmap.mmap(-1, size, MAP_FLAGS | NO_RESERVE), np.uint8)


def aligned_empty(size: int) -> Bytes:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def empty_matrix(rows: int, columns: int) -> Floats:
    if rows < MIN_ALIGNED_ROWS:
        return np.empty((rows, columns), np.float32)
    return aligned_empty(4 * rows * columns).view(np.float32).reshape(rows, columns)
