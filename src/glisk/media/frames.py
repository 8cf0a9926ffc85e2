"""A clip that is given as pictures, one for each frame."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from glisk.errors import InputError, naming
from glisk.media.appearance import Colour
from glisk.media.blob import Blob
from glisk.media.files import StoredPicture
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.video import Clip, Frame
from glisk.media.workers import clip_allowance
from glisk.utils.interrupts import Interrupt


@dataclass(frozen=True)
class Timing:
    """Where the frames come from in the original, under the names of transformers' metadata."""

    source_fps: float | None = None
    frames_indices: tuple[int, ...] | None = None
    total_num_frames: float | None = None
    duration: float | None = None


class FrameList(Clip):
    """PIL images must be as a viewer shows them. `fps` counts if the timing has none."""

    def __init__(
        self,
        pictures: Sequence[Blob | Image.Image],
        timing: Timing,
        fps: float,
        background: Colour,
        limits: MediaLimits,
        interrupt: Interrupt,
    ) -> None:
        self._background = background
        self._allowance = clip_allowance(limits, interrupt)
        self._last_look = time.monotonic()
        self._max_gap = limits.page_seconds
        self._seconds, self.duration = _times(len(pictures), timing, timing.source_fps or fps)
        self.times = np.array([0, *self._seconds[1:]], np.float64)
        self.peak_bytes = 0
        self._pictures: list[StoredPicture | Image.Image] = []
        for number, given in enumerate(pictures, 1):
            self._check_time()
            with naming(f"frame {number}"):
                self._add(given, limits, interrupt)
        self.size = self._pictures[0].size

    def read(self, indices: Sequence[int]) -> Iterator[Frame]:
        for index in indices:
            self._check_time()
            picture = self._pictures[index]
            if isinstance(picture, StoredPicture):
                with naming(f"frame {index + 1}"):
                    picture = picture.decode(self._background)
            yield Frame(self._seconds[index], picture)

    def _add(self, given: Blob | Image.Image, limits: MediaLimits, interrupt: Interrupt) -> None:
        picture = StoredPicture(given, 0, limits, interrupt) if isinstance(given, Blob) else given
        require_at_most(math.prod(picture.size), limits.frame_pixels, "pixels a frame")
        if isinstance(picture, StoredPicture):
            self.peak_bytes = max(self.peak_bytes, picture.peak_bytes)
        self._pictures.append(picture)

    def _check_time(self) -> None:
        """A frame has a limit of its own, so a longer gap is a pause or a wait for memory."""
        now = time.monotonic()
        self._allowance.spent_seconds += min(now - self._last_look, self._max_gap)
        self._last_look = now
        self._allowance.check(job_memory=0)


def _times(count: int, timing: Timing, fps: float) -> tuple[list[float], float]:
    """Returns each frame's time, and the clip's duration."""
    if timing.frames_indices is None:
        duration = timing.duration or (timing.total_num_frames or count) / fps
        return [number * duration / count for number in range(count)], duration
    if len(timing.frames_indices) != count:
        raise InputError(f"frames_indices has {len(timing.frames_indices)} for {count} frames")
    last = timing.frames_indices[-1]
    duration = max(timing.duration or (timing.total_num_frames or 0) / fps, (last + 1) / fps)
    return [index / fps for index in timing.frames_indices], duration
