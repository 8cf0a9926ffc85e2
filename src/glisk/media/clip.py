"""A clip is frames with presentation times. This file samples one, whatever it is stored as."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from glisk.errors import LimitError
from glisk.media import image
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits, require_at_most

ANIMATED = {"GIF", "WEBP", "PNG", "AVIF"}


@dataclass(frozen=True)
class Frame:
    seconds: float
    picture: Image.Image


class Deadline:
    """Bounds the time that a clip's decoding takes."""

    def __init__(self, seconds: float, interrupt: Callable[[], None]) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds
        self._interrupt = interrupt

    def check(self) -> None:
        """Raises if time is up, or if the clip is no longer wanted. It is called between frames."""
        self._interrupt()
        if time.monotonic() > self._end:
            raise LimitError(f"decoding the video is over the limit of {self._seconds:g} s")


class Clip(ABC):
    """Holds no pixels. `times` has each frame's start in seconds, rising from 0."""

    times: NDArray[np.float64]
    duration: float

    def __len__(self) -> int:
        return len(self.times)

    def sample(self, indices: Sequence[int]) -> Iterator[Frame]:
        """Returns the frames on show at these rising indices into `len(self)` evenly spaced times.
        At a steady rate index i is frame i, and otherwise time decides.
        """
        if len(indices) >= len(self):
            return self._read(range(len(self)))
        # A quarter of a step absorbs the rounding of timestamps to milliseconds.
        moments = (np.asarray(indices) + 0.25) * (self.duration / len(self))
        return self._read((self.times.searchsorted(moments, "right") - 1).tolist())

    @abstractmethod
    def _read(self, indices: Sequence[int]) -> Iterator[Frame]:
        """Yields one frame for each index, in order. Indices may repeat."""


class Animation(Clip):
    """An animated GIF, WebP, PNG or AVIF, or a still as a clip of one frame."""

    def __init__(
        self, blob: Blob, background: image.Colour, limits: MediaLimits, deadline: Deadline
    ) -> None:
        self._blob = blob
        self._background = background
        self._deadline = deadline
        lengths = []
        with image.opened(blob) as frames, contextlib.suppress(EOFError):
            while True:
                deadline.check()
                require_at_most(frames.width * frames.height, limits.frame_pixels, "pixels a frame")
                frames.load()
                shown = frames.info.get("duration") or 0
                lengths.append(shown / 1000 if shown > 10 else 0.1)  # As browsers do.
                require_at_most(len(lengths), limits.source_frames, "frames")
                frames.seek(len(lengths))
        self.times = np.cumsum([0.0, *lengths[:-1]]).round(6)
        self.duration = round(sum(lengths), 6)

    def _read(self, indices: Sequence[int]) -> Iterator[Frame]:
        with image.opened(self._blob) as frames:
            for index in indices:
                self._deadline.check()
                frames.seek(index)
                shown = image.as_shown(frames, self._background).copy()
                yield Frame(float(self.times[index]), shown)
