"""Decides from pixels alone which frames are worth a question."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from glisk.media.video import Frame

CELLS = 96  # Along the longer side. Averaging over a cell removes noise and ringing.
LEAST_CELL_PIXELS = 4  # A side.
CHANGED_LEVELS = 24  # Of 255, in any colour. Compression moves a cell by a third of that.
MOST_GAIN = 1.25  # Of the whole picture, as a camera's exposure drifts. More is a change of light.
CUT = 0.5  # A change of this share of the picture does not wait for the scene to rest.
PASSED = 1 / 3  # When a change has shrunk to this share of its peak, something has come and gone.


@dataclass(frozen=True)
class Look:
    """A frame that is compared with others."""

    frame: Frame
    clock: datetime | None = None
    skipped: float = 0  # Seconds just before it that went unseen.

    @property
    def seconds(self) -> float:
        return self.frame.seconds

    @cached_property
    def cells(self) -> NDArray[np.float32]:
        picture = self.frame.picture
        side = max(LEAST_CELL_PIXELS, max(picture.size) // CELLS)
        return np.asarray(picture.reduce(side), np.float32)


def change(before: Look, after: Look) -> float:
    """Returns the share of the picture that differs, from 0 to 1."""
    if before.cells.shape != after.cells.shape:
        return 1
    gain = np.median((after.cells + 1) / (before.cells + 1)).clip(1 / MOST_GAIN, MOST_GAIN)
    expected = np.minimum(before.cells * gain, 255)
    # What was too bright or too dark for the camera does not follow its exposure.
    levels = np.minimum(np.abs(after.cells - expected), np.abs(after.cells - before.cells))
    return float((levels.max(axis=2) > CHANGED_LEVELS).mean())


class Scenes:
    """Compares each look with the last that it chose, so slow change adds up.

    One movement would make many blurred answers. So a change waits up to `settle` seconds for the
    scene to come to rest, and what passes meanwhile is chosen where it showed most.
    """

    def __init__(self, threshold: float, settle: float) -> None:
        self._threshold = threshold
        self._settle = settle
        self._chosen: Look | None = None
        self._calm_seconds = 0.0  # When the scene last looked like the chosen one.
        self._waiting: list[tuple[float, Look]] = []  # The changed looks since, and by how much.

    def see(self, look: Look) -> Iterator[Look]:
        """Yields the looks that are now to be asked about, in order."""
        amount = change(self._chosen, look) if self._chosen else 1
        if self._waiting:
            most, peak = max(self._waiting, key=lambda waiting: waiting[0])
            if amount < PASSED * most or amount >= CUT:
                yield self._choose(peak)
                amount = change(peak, look)
        if self._chosen and amount <= self._threshold:
            self._rest(look)
        elif self._waiting and change(latest := self._waiting[-1][1], look) <= self._threshold:
            yield self._choose(latest)
            self._rest(look)
        elif amount >= CUT or look.seconds - self._calm_seconds >= self._settle:
            yield self._choose(look)
        else:
            self._waiting.append((amount, look))

    def end(self) -> Iterator[Look]:
        """Yields a change that was still waiting when the source ended."""
        if self._waiting:
            yield self._choose(self._waiting[-1][1])

    def _choose(self, look: Look) -> Look:
        self._chosen = look
        self._rest(look)
        return look

    def _rest(self, look: Look) -> None:
        self._calm_seconds = look.seconds
        self._waiting = []


class Window:
    """The recent looks that each differ from the one before."""

    def __init__(self, seconds: float, threshold: float, settle: float) -> None:
        self._seconds = seconds
        self._threshold = threshold
        self._settle = settle  # A look may be chosen this long after it was added.
        self._looks: list[Look] = []

    def add(self, look: Look) -> None:
        if not self._seconds:
            return
        if not self._looks or change(self._looks[-1], look) > self._threshold:
            self._looks.append(look)
        self._looks = self._on_show_from(look.seconds - self._seconds - self._settle)

    def up_to(self, look: Look) -> list[Frame]:
        """Returns what was on show in the seconds before a look, and then its own frame."""
        recent = self._on_show_from(look.seconds - self._seconds)
        return [*(old.frame for old in recent if old.seconds < look.seconds), look.frame]

    def _on_show_from(self, start: float) -> list[Look]:
        begun = sum(look.seconds <= start for look in self._looks)
        return self._looks[max(0, begun - 1) :]
