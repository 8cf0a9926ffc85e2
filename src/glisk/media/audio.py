"""Audio as models take it: one channel at 16 kHz."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import IO, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.errors import InputError, LimitError, ResourceError, one_line
from glisk.media.limits import MediaLimits
from glisk.media.times import TimeRange

Samples: TypeAlias = NDArray[np.float32]  # From -1 to 1.

SAMPLE_RATE = 16_000
SAMPLE_BYTES = 4
IN_MEMORY_BYTES = 8 << 20  # Two minutes.


class Audio:
    """Decoded samples, which any thread may read.

    A long recording is kept in a temporary file until it is closed. Whatever is entered into
    `resources` is released with that file.
    """

    def __init__(self, blocks: Iterable[Samples], limits: MediaLimits) -> None:
        self._lock = threading.Lock()
        self._length = 0
        with contextlib.ExitStack() as opened:
            self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
            opened.callback(_discard, self._file)
            for block in blocks:
                self._append(block, limits)
            if not self._length:
                raise InputError("the recording is empty")
            self.resources = opened.pop_all()
        self._release = weakref.finalize(self, self.resources.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._release()

    def __len__(self) -> int:
        return self._length

    @property
    def seconds(self) -> float:
        return self._length / SAMPLE_RATE

    def read(self, start: int = 0, stop: int | None = None) -> Samples:
        """Returns as many of the samples [start, stop) as there are."""
        count = max(0, (self._length if stop is None else stop) - start)
        with self._lock:
            self._file.seek(start * SAMPLE_BYTES)
            return np.frombuffer(self._file.read(count * SAMPLE_BYTES), np.float32)

    def read_during(self, during: TimeRange) -> Samples:
        """Returns as much of the range as there is."""
        end = min(during.end, self.seconds)
        return self.read(round(during.start * SAMPLE_RATE), round(end * SAMPLE_RATE))

    def _append(self, block: Samples, limits: MediaLimits) -> None:
        self._length += len(block)
        require_short_enough(self.seconds, limits)
        if not np.isfinite(block).all():
            raise InputError("the sound is damaged: some samples are not numbers")
        try:
            self._file.write(block.data)
            self._file.flush()
        except OSError as error:
            raise ResourceError(f"cannot keep the decoded sound: {one_line(error)}") from error


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, closing tries once more to write.
        file.close()


def require_short_enough(seconds: float, limits: MediaLimits) -> None:
    if seconds > limits.sound_seconds:
        limit = f"{limits.sound_seconds:g} s (--media-limits.sound_seconds)"
        raise LimitError(f"the sound is over the limit of {limit}")
