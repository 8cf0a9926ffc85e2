"""A file of weights that stays open, so that neither its name nor the working folder matters."""

import ctypes
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from glisk.errors import ModelError

# Unlike os.pread, a function of a PyDLL keeps the GIL.
_pread = ctypes.PyDLL(None).pread
_pread.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64)
_pread.restype = ctypes.c_ssize_t


class WeightFile:
    """An open file that is read by offset. A mapping would make the whole file resident, and would
    kill the process if the file were cut short.
    """

    def __init__(self, path: Path) -> None:
        """Opens the file, or raises OSError."""
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size
        self.stamp = self._current_stamp()  # It changes with the file's contents.

    def require_unchanged(self) -> None:
        """Raises if the file was written to. Deleting or replacing it leaves the open one whole."""
        if self._current_stamp() != self.stamp:
            raise self._changed()

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        done = 0
        while done < size:
            count = os.preadv(self.descriptor, [data[done:].data], offset + done)
            if count == 0:
                raise self._changed()
            done += count
        return data

    def gather(self, offsets: Iterable[int], size: int) -> bytearray:
        """Joins a few bytes from each offset. This starts every decode step, so it keeps the GIL:
        see `CpuOps.run_replayable`.
        """
        buffer = ctypes.create_string_buffer(size)
        data = bytearray()
        for offset in offsets:
            if _pread(self.descriptor, buffer, size, offset) != size:
                raise self._changed()
            data += buffer
        return data

    def _current_stamp(self) -> str:
        status = os.fstat(self.descriptor)
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} has changed since it was loaded; load the model again")
