"""A clip in a file, which a worker first indexes and then decodes."""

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
from glisk.media.video import Clip, Frame
from glisk.utils.workers.pool import Allowance, Workers

# Up to 16 reference frames, and the copies on the way to RGB.
PEAK_BYTES_A_PIXEL = 48


@dataclass(frozen=True)
class ClipIndex(ABC):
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
        """Yields one picture for each index, in order."""


class StoredClip(Clip):
    def __init__(
        self,
        blob: Blob,
        index: ClipIndex,
        background: Colour,
        limits: MediaLimits,
        allowance: Allowance,
        workers: Workers,
    ) -> None:
        self._workers = workers
        self._blob = blob
        self._background = background
        self._limits = limits
        self._allowance = allowance
        self._index = index
        self.times = self._index.times
        self.duration = self._index.duration
        self.size = self._index.size
        self.peak_bytes = PEAK_BYTES_A_PIXEL * math.prod(self.size)
        self._allowance.memory += self.peak_bytes

    def read(self, indices: Sequence[int]) -> Iterator[Frame]:
        arguments = self._blob, indices, self._background, self._limits
        with self._workers.stream(self._allowance, self._index.decode, *arguments) as parts:
            for opening, picture in bands.join(parts):
                yield Frame(opening.seconds, opening.pose.apply(picture))
