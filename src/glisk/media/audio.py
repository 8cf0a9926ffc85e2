"""Audio as models take it: one channel at 16 kHz."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.errors import InputError, LimitError, ResourceError, one_line
from glisk.media.limits import MediaLimits
from glisk.media.times import TimeRange

Samples: TypeAlias = NDArray[np.float32]  # From -1 to 1.

SAMPLE_RATE = 16_000
SAMPLE_BYTES = 4
IN_MEMORY_BYTES = 8 << 20  # Two minutes.
MIN_DAMAGE_SECONDS = 0.2  # Less holds no word.
# Samples are clipped at so many times full scale, or else at so many times the level that all but
# a twentieth of them keep to, since a file of floats may have any scale.
WILD, WILD_BY_LEVEL = 2, 8


class SoundTrack(NamedTuple):
    number: int  # From 1.
    language: str  # As the file names it, if it does.

    def __str__(self) -> str:
        return f"{self.number} ({self.language})" if self.language else str(self.number)


class Audio:
    """Decoded samples, which any thread may read.

    A long recording is kept in a temporary file until it is closed. Whatever is entered into
    `resources` is released with that file. A `TimeRange` among the blocks could not be decoded.
    """

    def __init__(self, blocks: Iterable[Samples | TimeRange], limits: MediaLimits) -> None:
        self.tracks: Sequence[SoundTrack] = ()  # All of its file's. It is the first.
        self._damaged: list[TimeRange] = []
        self._lock = threading.Lock()
        self._length = 0
        with contextlib.ExitStack() as opened:
            self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
            opened.callback(_discard, self._file)
            for block in blocks:
                if isinstance(block, TimeRange):
                    self._damaged.append(block)
                else:
                    self._append(block, limits)
            if not self._length:
                raise InputError("the recording is empty")
            if self._damaged == [TimeRange(0, self.seconds)]:
                raise InputError("the sound is damaged: its samples are not numbers")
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

    @property
    def damaged(self) -> list[TimeRange]:
        """The times, in order, at which enough sound for a word is missing."""
        joined: list[TimeRange] = []
        lost: list[float] = []
        for each in sorted(self._damaged, key=lambda each: each.start):
            if not joined or each.start > joined[-1].end + MIN_DAMAGE_SECONDS:
                joined.append(each)
                lost.append(0)
            joined[-1] = TimeRange(joined[-1].start, max(joined[-1].end, each.end))
            lost[-1] += each.end - each.start
        return [
            each
            for each, seconds in zip(joined, lost, strict=True)
            if seconds >= MIN_DAMAGE_SECONDS
        ]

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
        edges = np.flatnonzero(np.diff(~np.isfinite(block), prepend=False, append=False))
        seconds = (self._length + edges.reshape(-1, 2)) / SAMPLE_RATE
        self._damaged += [TimeRange(*each) for each in seconds.tolist() if each[1] - each[0] > 0.01]
        self._length += len(block)
        require_short_enough(self.seconds, limits)
        try:
            self._file.write(tamed(block).data)
            self._file.flush()
        except OSError as error:
            raise ResourceError(f"cannot keep the decoded sound: {one_line(error)}") from error


def tamed(block: Samples) -> Samples:
    """Clips wild samples as a player does, so that they set no model's scale for their window."""
    if np.abs(block).max(initial=0) <= WILD:
        return block
    finite = np.nan_to_num(block, nan=0, posinf=0, neginf=0)
    limit = max(WILD, WILD_BY_LEVEL * float(np.percentile(np.abs(finite), 95)))
    return finite.clip(-min(limit, 2**31), min(limit, 2**31))


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, closing tries once more to write.
        file.close()


def require_short_enough(seconds: float, limits: MediaLimits) -> None:
    if seconds > limits.sound_seconds:
        limit = f"{limits.sound_seconds:g} s (--media-limits.sound_seconds)"
        raise LimitError(f"the sound is over the limit of {limit}")
