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
MOST_VOICE = 10 * SAMPLE_RATE  # After so much, the first language is the best guess.
SURE = 0.95  # Enough at a glance.
LIKELY = 0.7  # Enough for a change of language, when it has been heard closely.


class LanguageTracker:
    """Follows one recording, whose language stays until another is evident."""

    def __init__(self, identify: Identify, language: str | None = None) -> None:
        self._identify = identify
        self.language = language

    def label(self, audio: Audio, stretches: Iterable[range]) -> Iterator[Stretch]:
        """Yields each stretch with its language. The first ones wait until that is likely."""
        waiting: list[range] = []
        guess = None
        for group in _groups(stretches):
            waiting += group
            samples = np.concatenate([audio.read(each.start, each.stop) for each in waiting])
            guess, is_likely = self._guess(samples)
            if is_likely or (not self.language and len(samples) >= MOST_VOICE):
                self.language = guess
            if self.language or not guess:
                yield from (Stretch(each, self.language) for each in waiting)
                waiting = []
        yield from (Stretch(each, guess) for each in waiting)

    def _guess(self, samples: Samples) -> tuple[str | None, bool]:
        """Returns the language of the next speech, and whether it is likely enough to be taken."""
        if self.language and len(samples) < LEAST_VOICE:
            return self.language, True
        language, probability = self._best(samples, closely=False)
        if language == self.language or (probability >= SURE and not self.language):
            return language, True
        language, probability = self._best(samples, closely=True)
        return language, probability >= LIKELY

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
