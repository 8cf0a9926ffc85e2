"""Decides the language of each stretch of voice."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from glisk.media.audio import SAMPLE_RATE, Audio, Samples
from glisk.tasks.speech.windows import Stretch

# Gives the probabilities of the likeliest languages, at a glance or else closely. It may give none.
Identify: TypeAlias = Callable[[Samples, bool], dict[str, float]]

ENOUGH_VOICE = 2 * SAMPLE_RATE
LEAST_VOICE = 3 * SAMPLE_RATE // 2  # Less keeps the language, since a guess would often be wrong.
SURE = 0.95  # Enough at a glance.
LIKELY = 0.7  # Enough for a change of language, when it has been heard closely.


class LanguageTracker:
    """Follows one recording, whose language stays until another is evident."""

    def __init__(self, identify: Identify, language: str | None = None) -> None:
        self._identify = identify
        self.language = language

    def hear(self, samples: Samples) -> None:
        """Sets `language` to that of the next speech."""
        if self.language and len(samples) < LEAST_VOICE:
            return
        language, probability = self._best(samples, closely=False)
        if language == self.language or (probability >= SURE and not self.language):
            self.language = language
            return
        language, probability = self._best(samples, closely=True)
        if probability >= LIKELY or not self.language:
            self.language = language

    def label(self, audio: Audio, stretches: Iterable[range]) -> Iterator[Stretch]:
        for group in _groups(stretches):
            self.hear(np.concatenate([audio.read(each.start, each.stop) for each in group]))
            yield from (Stretch(each, self.language) for each in group)

    def _best(self, samples: Samples, closely: bool) -> tuple[str | None, float]:
        odds = self._identify(samples, closely)
        return max(odds.items(), key=lambda pair: pair[1], default=(None, 0))


def _groups(stretches: Iterable[range]) -> Iterator[list[range]]:
    """Joins a short stretch to those that follow, unless the one before it is nearer."""
    group: list[range] = []
    before = -math.inf
    for stretch in stretches:
        if group and stretch.start - group[-1].stop > group[0].start - before:
            yield group
            before, group = group[-1].stop, []
        group.append(stretch)
        if sum(map(len, group)) >= ENOUGH_VOICE:
            yield group
            before, group = group[-1].stop, []
    if group:
        yield group
