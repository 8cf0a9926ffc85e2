"""A video that is given as a list of images."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from glisk.errors import InputError, error_context
from glisk.media.appearance import Colour
from glisk.media.blob import Blob
from glisk.media.files import StoredImage
from glisk.media.limits import MediaLimits
from glisk.media.video import Frame, Video
from glisk.media.workers import video_job_limits
from glisk.utils.interrupts import Interrupt


@dataclass(frozen=True)
class VideoMetadata:
    """Where the frames come from in the original, under the names of transformers' metadata."""

    source_fps: float | None = None
    frames_indices: tuple[int, ...] | None = None
    total_num_frames: float | None = None
    duration: float | None = None


class FrameList(Video):
    """A video whose frames are image files, or PIL images that are already upright RGB.

    `fps` applies if `timing` has no rate.
    """

    def __init__(
        self,
        images: Sequence[Blob | Image.Image],
        timing: VideoMetadata,
        fps: float,
        background: Colour,
        limits: MediaLimits,
        interrupt: Interrupt,
    ) -> None:
        self._background = background
        self._job_limits = video_job_limits(limits, interrupt)
        self._last_check = time.monotonic()
        self._max_gap = limits.page_seconds
        self._seconds, self.duration = _times(len(images), timing, timing.source_fps or fps)
        self.times = np.array([0, *self._seconds[1:]], np.float64)
        self.peak_bytes = 0
        self._images: list[StoredImage | Image.Image] = []
        for number, given in enumerate(images, 1):
            self._check_time()
            with error_context(f"frame {number}"):
                self._add(given, limits, interrupt)
        self.size = self._images[0].size

    def read(self, indices: Sequence[int]) -> Iterator[Frame]:
        for index in indices:
            self._check_time()
            image = self._images[index]
            if isinstance(image, StoredImage):
                with error_context(f"frame {index + 1}"):
                    image = image.decode(self._background)
            yield Frame(self._seconds[index], image)

    def _add(self, given: Blob | Image.Image, limits: MediaLimits, interrupt: Interrupt) -> None:
        image = StoredImage(given, 0, limits, interrupt) if isinstance(given, Blob) else given
        limits.check_frame(image.size)
        if isinstance(image, StoredImage):
            self.peak_bytes = max(self.peak_bytes, image.peak_bytes)
        self._images.append(image)

    def _check_time(self) -> None:
        """Adds up the time spent. A gap beyond a frame's own limit was a pause, or a wait."""
        now = time.monotonic()
        self._job_limits.spent_seconds += min(now - self._last_check, self._max_gap)
        self._last_check = now
        self._job_limits.check(job_memory=0)


def _times(count: int, timing: VideoMetadata, fps: float) -> tuple[list[float], float]:
    """Returns each frame's time, and the video's duration."""
    if timing.frames_indices is None:
        duration = timing.duration or (timing.total_num_frames or count) / fps
        return [number * duration / count for number in range(count)], duration
    if len(timing.frames_indices) != count:
        raise InputError(f"frames_indices has {len(timing.frames_indices)} for {count} frames")
    last = timing.frames_indices[-1]
    duration = max(timing.duration or (timing.total_num_frames or 0) / fps, (last + 1) / fps)
    return [index / fps for index in timing.frames_indices], duration
