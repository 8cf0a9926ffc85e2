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
POSSIBLE = 0.25  # At a glance, for another language to be looked into.
LIKELY = 0.7  # Enough for a change of language, when it has been heard closely.


class LanguageTracker:
    """Follows one recording, whose language stays until another is evident."""

    def __init__(self, identify: Identify, language: str | None = None) -> None:
        self._identify = identify
        self.language = language

    def label(self, audio: Audio, stretches: Iterable[range]) -> Iterator[Stretch]:
        """Yields each stretch with its language. The first ones wait until that is known."""
        waiting: list[range] = []
        for group in _groups(stretches):
            waiting += group
            samples = _joined(audio, waiting)
            if self.language:
                self._follow(samples)
            elif not self._begin(samples, is_last_chance=len(samples) >= MOST_VOICE):
                continue
            yield from (Stretch(each, self.language) for each in waiting)
            waiting = []
        if waiting:
            self.language, _ = self._best(_joined(audio, waiting), closely=True)
            yield from (Stretch(each, self.language) for each in waiting)

    def _begin(self, samples: Samples, is_last_chance: bool) -> bool:
        """Takes the first language, unless it is worth waiting for more speech."""
        language, probability = self._best(samples, closely=is_last_chance)
        is_decided = is_last_chance or probability >= SURE or not language
        if is_decided:
            self.language = language
        return is_decided

    def _follow(self, samples: Samples) -> None:
        if len(samples) < LEAST_VOICE:
            return
        language, probability = self._best(samples, closely=False)
        if language != self.language and probability >= POSSIBLE:
            language, probability = self._best(samples, closely=True)
            self.language = language if probability >= LIKELY else self.language

    def _best(self, samples: Samples, closely: bool) -> tuple[str | None, float]:
        odds = self._identify(samples, closely)
        return max(odds.items(), key=lambda pair: pair[1], default=(None, 0))


def _joined(audio: Audio, stretches: Iterable[range]) -> Samples:
    return np.concatenate([audio.read(each.start, each.stop) for each in stretches])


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
