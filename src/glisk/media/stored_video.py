"""A video in a file, which a worker first indexes and then decodes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from glisk.media import bands
from glisk.media.appearance import Colour, Size
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.media.video import Frame, Video
from glisk.utils.workers.pool import JobLimits, WorkerPool

# Up to 16 reference frames, and the copies on the way to RGB.
PEAK_BYTES_PER_PIXEL = 48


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


class StoredVideo(Video):
    def __init__(
        self,
        blob: Blob,
        index: FrameIndex,
        background: Colour,
        limits: MediaLimits,
        job_limits: JobLimits,
        workers: WorkerPool,
    ) -> None:
        self._workers = workers
        self._blob = blob
        self._background = background
        self._limits = limits
        self._job_limits = job_limits
        self._index = index
        self.times = index.times
        self.duration = index.duration
        self.size = index.size
        self.peak_bytes = PEAK_BYTES_PER_PIXEL * math.prod(self.size)
        self._job_limits.memory += self.peak_bytes

    def read(self, indices: Sequence[int]) -> Iterator[Frame]:
        arguments = self._blob, indices, self._background, self._limits
        with self._workers.stream(self._job_limits, self._index.decode, *arguments) as parts:
            for header, image in bands.join(parts):
                yield Frame(header.seconds, header.pose.apply(image))
