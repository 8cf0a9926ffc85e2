"""Cuts sound into utterances while it comes in, and holds no more of it than one."""

from typing import NamedTuple

import numpy as np

from glisk.media.audio import SAMPLE_RATE, Samples, tamed
from glisk.tasks.speech.levels import MARGIN
from glisk.tasks.speech.voice.stretches import StretchFinder

END_PAUSE = SAMPLE_RATE // 2
MAX_SAMPLES = 20 * SAMPLE_RATE  # Speech without such a pause is cut at a quiet place.


class Utterance(NamedTuple):
    start: int  # In samples.
    samples: Samples

    @property
    def stop(self) -> int:
        return self.start + len(self.samples)


class UtteranceCutter:
    """An utterance ends at a pause of `end_pause` samples."""

    def __init__(self, end_pause: int = END_PAUSE, start: int = 0) -> None:
        self._finder = StretchFinder(MAX_SAMPLES, end_pause)
        self._origin = start
        self._held = Utterance(0, np.zeros(0, np.float32))

    @property
    def onset(self) -> int | None:
        """The start of the voice that is being heard, if there is one."""
        return None if self._finder.onset is None else self._origin + self._finder.onset

    def push(self, samples: Samples) -> list[Utterance]:
        """Takes the next samples, and returns the utterances that have now ended."""
        samples = tamed(samples)
        self._held = self._held._replace(samples=np.concatenate([self._held.samples, samples]))
        ended = self._cut(self._finder.push(samples))
        onset = self._finder.position if self._finder.onset is None else self._finder.onset
        self._take_until(onset - MARGIN)
        return ended

    def close(self) -> list[Utterance]:
        """Ends any utterance here, and returns it."""
        return self._cut(self._finder.close())

    def _cut(self, stretches: list[range]) -> list[Utterance]:
        onsets = [*(each.start for each in stretches[1:]), self._finder.onset or self._held.stop]
        utterances = []
        for stretch, following in zip(stretches, onsets, strict=False):
            self._take_until(stretch.start - MARGIN)
            utterances.append(self._take_until(min(stretch.stop + MARGIN, following)))
        return utterances

    def _take_until(self, stop: int) -> Utterance:
        start, samples = self._held
        taken, rest = np.split(samples, [max(0, stop - start)])
        self._held = Utterance(start + len(taken), rest)
        return Utterance(self._origin + start, taken)
