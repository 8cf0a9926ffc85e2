"""A video as frames with presentation times, and how to sample it, however it is stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from glisk.media import bands
from glisk.media.appearance import Colour, Size
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.media.times import TimeRange
from glisk.utils.workers.pool import JobLimits, WorkerPool

# Up to 16 reference frames, and the copies on the way to RGB.
PEAK_BYTES_PER_PIXEL = 48


@dataclass(frozen=True)
class Frame:
    seconds: float
    image: Image.Image


class Video(ABC):
    """A video whose frames are decoded on demand. `times` has their starts, in seconds from 0."""

    times: NDArray[np.float64]
    duration: float
    size: Size  # Of a frame, perhaps before it is turned upright.
    peak_bytes: int  # The most memory that decoding a frame takes.

    def __len__(self) -> int:
        return len(self.times)

    def sample(self, indices: Sequence[int]) -> Iterator[Frame]:
        """Returns the frames shown at these rising indices into `len(self)` evenly spaced times.
        At a steady rate index i is frame i, and otherwise time decides.
        """
        if len(indices) >= len(self):
            return self.read(range(len(self)))
        # A quarter of a step absorbs the rounding of timestamps to milliseconds.
        moments = (np.asarray(indices) + 0.25) * (self.duration / len(self))
        return self.read((self.times.searchsorted(moments, "right") - 1).tolist())

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Iterator[Frame]:
        """Yields one frame for each index, in order. Indices may repeat."""


class VideoExcerpt(Video):
    """The frames that are shown during a range of time. They keep their times in the whole,
    which may lack frames outside that range.
    """

    def __init__(self, whole: Video, during: TimeRange) -> None:
        during = during.clipped(whole.duration)
        self._whole = whole
        self._first = int(whole.times.searchsorted(during.start, "right")) - 1
        stop = whole.times.searchsorted(during.end)
        self.times = (whole.times[self._first : stop] - during.start).clip(0)
        self.duration = max(1e-6, round(during.end - during.start, 6))
        self.size = whole.size
        self.peak_bytes = whole.peak_bytes

    def read(self, indices: Sequence[int]) -> Iterator[Frame]:
        return self._whole.read([self._first + index for index in indices])


@dataclass(frozen=True)
class FrameIndex(ABC):
    """What a pass over a file has found, and all that is needed to decode any of its frames."""

    times: NDArray[np.float64]
    duration: float
    size: Size
    # If the pass began at the start and could skip nothing: until when it has every frame.
    complete_until: float = field(default=0, kw_only=True)

    @abstractmethod
    def decode(
        self, blob: Blob, indices: Sequence[int], background: Colour, limits: MediaLimits
    ) -> bands.Parts:
        """Yields one image for each index, in order."""


@dataclass(eq=False)
class StoredVideo(Video):
    """A video in a file, which a worker has indexed, and decodes on demand."""

    blob: Blob
    index: FrameIndex
    background: Colour
    limits: MediaLimits
    job_limits: JobLimits
    workers: WorkerPool

    def __post_init__(self) -> None:
        self.times = self.index.times
        self.duration = self.index.duration
        self.size = self.index.size
        self.peak_bytes = PEAK_BYTES_PER_PIXEL * math.prod(self.size)
        self.job_limits.memory += self.peak_bytes

    def read(self, indices: Sequence[int]) -> Iterator[Frame]:
        arguments = self.blob, indices, self.background, self.limits
        with self.workers.stream(self.job_limits, self.index.decode, *arguments) as parts:
            for header, image in bands.join(parts):
                yield Frame(header.seconds, header.transform.apply(image))
