"""Decides from pixels alone which frames are worth a question."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from glisk.media.video import Frame

CELLS = 96  # Along the longer side. Averaging over a cell removes noise and ringing.
MIN_CELL_PIXELS = 4  # A side.
CHANGED_LEVELS = 24  # Of 255, in any colour. Compression moves a cell by a third of that.
MAX_GAIN = 1.25  # Of the whole image, as a camera's exposure drifts. More is a change of light.
CUT_THRESHOLD = 0.5  # A change of this share of the image does not wait for the scene to rest.
# When a change has shrunk to this share of its peak, something has come and gone.
PASSED_THRESHOLD = 1 / 3


@dataclass(frozen=True)
class SampledFrame:
    """A frame that is compared with others."""

    frame: Frame
    clock: datetime | None = None
    skipped: float = 0  # Seconds just before it that went unseen.

    @property
    def seconds(self) -> float:
        return self.frame.seconds

    @cached_property
    def cells(self) -> NDArray[np.float32]:
        picture = self.frame.image
        side = max(MIN_CELL_PIXELS, max(picture.size) // CELLS)
        return np.asarray(picture.reduce(side), np.float32)


def change(before: SampledFrame, after: SampledFrame) -> float:
    """Returns the share of the image that differs, from 0 to 1."""
    if before.cells.shape != after.cells.shape:
        return 1
    gain = np.median((after.cells + 1) / (before.cells + 1)).clip(1 / MAX_GAIN, MAX_GAIN)
    expected = np.minimum(before.cells * gain, 255)
    # What was too bright or too dark for the camera does not follow its exposure.
    levels = np.minimum(np.abs(after.cells - expected), np.abs(after.cells - before.cells))
    return float((levels.max(axis=2) > CHANGED_LEVELS).mean())


class SceneDetector:
    """Compares each frame with the last that it chose, so slow change adds up.

    One movement would make many blurred answers. So a change waits up to `settle` seconds for the
    scene to come to rest, and what passes meanwhile is chosen where it showed most.
    """

    def __init__(self, threshold: float, settle: float) -> None:
        self._threshold = threshold
        self._settle = settle
        self._chosen: SampledFrame | None = None
        self._calm_seconds = 0.0  # When the scene last looked like the chosen one.
        self._waiting: list[
            tuple[float, SampledFrame]
        ] = []  # The changed frames since, and by how much.

    def see(self, sample: SampledFrame) -> Iterator[SampledFrame]:
        """Yields the frames that are now to be asked about, in order."""
        amount = change(self._chosen, sample) if self._chosen else 1
        if self._waiting:
            largest, peak = max(self._waiting, key=lambda waiting: waiting[0])
            if amount < PASSED_THRESHOLD * largest or amount >= CUT_THRESHOLD:
                yield self._choose(peak)
                amount = change(peak, sample)
        if self._chosen and amount <= self._threshold:
            self._rest(sample)
        elif self._waiting and change(latest := self._waiting[-1][1], sample) <= self._threshold:
            yield self._choose(latest)
            self._rest(sample)
        elif amount >= CUT_THRESHOLD or sample.seconds - self._calm_seconds >= self._settle:
            yield self._choose(sample)
        else:
            self._waiting.append((amount, sample))

    def end(self) -> Iterator[SampledFrame]:
        """Yields a change that was still waiting when the source ended."""
        if self._waiting:
            yield self._choose(self._waiting[-1][1])

    def _choose(self, sample: SampledFrame) -> SampledFrame:
        self._chosen = sample
        self._rest(sample)
        return sample

    def _rest(self, sample: SampledFrame) -> None:
        self._calm_seconds = sample.seconds
        self._waiting = []


class FrameWindow:
    """The recent frames that each differ from the one before."""

    def __init__(self, seconds: float, threshold: float, settle: float) -> None:
        self._seconds = seconds
        self._threshold = threshold
        self._settle = settle  # A frame may be chosen this long after it was added.
        self._samples: list[SampledFrame] = []

    def add(self, sample: SampledFrame) -> None:
        if not self._seconds:
            return
        if not self._samples or change(self._samples[-1], sample) > self._threshold:
            self._samples.append(sample)
        self._samples = self._on_show_from(sample.seconds - self._seconds - self._settle)

    def up_to(self, sample: SampledFrame) -> list[Frame]:
        """Returns what was on show in the seconds before a sample, and then its own frame."""
        recent = self._on_show_from(sample.seconds - self._seconds)
        return [*(old.frame for old in recent if old.seconds < sample.seconds), sample.frame]

    def _on_show_from(self, start: float) -> list[SampledFrame]:
        begun = sum(sample.seconds <= start for sample in self._samples)
        return self._samples[max(0, begun - 1) :]
