"""Sees to it that every stretch of voice gets text, or is reported.

Models skip whole sentences, most often where the voice, the level or the language changes. They
seldom skip one that they hear by itself.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

from glisk.media.audio import SAMPLE_RATE
from glisk.tasks.speech.levels import MARGIN
from glisk.tasks.speech.segments import Gap, Segment, Word, samples_of
from glisk.tasks.speech.windows import AudioWindow, overlap

Timed = TypeVar("Timed", Word, Segment)

NO_TEXT = "a voice, but no words could be made out"
MAX_ROUNDS = 2
# Lengths of voice without a word.
MIN_MISSED_STRETCH = SAMPLE_RATE // 4
MIN_MISSED_PART = 6 * SAMPLE_RATE // 5  # Of a stretch that has words.
MIN_REPORTED = SAMPLE_RATE // 2  # Less is as likely a cough or an "um".
SNAP = SAMPLE_RATE  # A cut moves so far to be in a pause.
SLACK = SAMPLE_RATE // 10  # The detector is a little late, and words' times are not exact.
# At most, a word takes so many seconds, and more for each letter, ideograph and digit.
WORD_SECONDS, LETTER_SECONDS, SYMBOL_SECONDS = 0.3, 0.08, 0.4
MIN_LETTERS_A_SECOND = 6  # Slow speech has ten.


class Heard(NamedTuple):
    segments: list[Segment]
    gaps: list[Gap]

    @property
    def letters(self) -> int:
        return sum(len(segment.text.encode()) for segment in self.segments)


def hear(
    window: AudioWindow, recognise: Callable[[AudioWindow], list[Segment]], rounds: int = MAX_ROUNDS
) -> Heard:
    """Transcribes a window. If some of its voice gets no words, it tries the window in parts."""
    whole = Heard([_held_to_voice(each, window.voice) for each in recognise(window)], [])
    if not (missed := list(_missed(window, whole))):
        return whole
    parts = _parts(window, missed)
    if not rounds or [len(part.samples) for part in parts] == [len(window.samples)]:
        return whole._replace(
            gaps=_gaps([each for each in missed if _is_certain(each, window, whole)])
        )
    heard = [hear(part, recognise, rounds - 1) for part in parts]
    gaps = [gap for each in heard for gap in each.gaps]
    in_parts = Heard([segment for each in heard for segment in each.segments], gaps)
    if in_parts.letters > whole.letters:
        return in_parts
    return whole._replace(gaps=_gaps([each for each in missed if _is_among(each, gaps)]))


def _held_to_voice(segment: Segment, voice: Sequence[range]) -> Segment:
    """Takes pauses out of the times. A model's alignment gives them to the words on each side."""
    words = [
        _within(word, [max(voice, key=lambda each: len(overlap(each, samples_of(word))))])
        for word in (segment.words if voice else ())
    ]
    return replace(_within(segment, voice), words=words or segment.words)


def _within(timed: Timed, voice: Sequence[range]) -> Timed:
    shared = [each for each in voice if len(overlap(each, samples_of(timed))) > SLACK]
    if not shared:
        return timed
    start = max(timed.start, round((shared[0].start - SLACK) / SAMPLE_RATE, 3))
    return replace(timed, start=start, end=min(timed.end, shared[-1].stop / SAMPLE_RATE))


def _spoken(word: Word) -> range:
    """Returns the time that a word can account for."""
    symbols = sum(each.isdigit() or each >= "\u2e80" for each in word.word)
    seconds = WORD_SECONDS + LETTER_SECONDS * len(word.word) + SYMBOL_SECONDS * symbols
    own = samples_of(word)
    return range(own.start - SLACK, min(own.stop, own.start + round(seconds * SAMPLE_RATE)) + SLACK)


def _missed(window: AudioWindow, heard: Heard) -> Iterator[range]:
    """Yields the voice that has no words. Without their times, it can only judge their number."""
    spoken = [_spoken(word) for segment in heard.segments for word in segment.words]
    if not spoken and heard.letters * SAMPLE_RATE >= MIN_LETTERS_A_SECOND * sum(
        map(len, window.voice)
    ):
        return
    for stretch in window.voice:
        own = [each for each in spoken if overlap(each, stretch)]
        edges = [range(0, stretch.start), *own, range(stretch.stop, 0)]
        holes = (range(before.stop, after.start) for before, after in pairwise(edges))
        least = MIN_MISSED_PART if own else MIN_MISSED_STRETCH
        yield from (hole for hole in holes if len(hole) >= least)


def _parts(window: AudioWindow, missed: Sequence[range]) -> list[AudioWindow]:
    """Cuts a window on both sides of what was missed, and trims each part to its voice."""
    cuts = {_cut_near(edge, window) for each in missed for edge in (each.start, each.stop)}
    parts = (window.part(*edges) for edges in pairwise(sorted({window.start, *cuts, window.stop})))
    return [
        part.part(part.voice[0].start - MARGIN, part.voice[-1].stop + MARGIN)
        for part in parts
        if part.voice
    ]


def _cut_near(place: int, window: AudioWindow) -> int:
    """Returns the middle of the nearest pause, or the place itself if none is near."""
    voice = window.voice
    cuts = {voice[0].start: window.start, voice[-1].stop: window.stop}
    for before, after in pairwise(voice):
        cuts |= dict.fromkeys((before.stop, after.start), (before.stop + after.start) // 2)
    nearest = min(cuts, key=lambda edge: abs(edge - place))
    return cuts[nearest] if abs(nearest - place) <= SNAP else place


def _is_certain(missed: range, window: AudioWindow, heard: Heard) -> bool:
    """Returns whether it is certain that this has no text, and not just that words are slow."""
    has_times = not heard.segments or any(segment.words for segment in heard.segments)
    return has_times and (missed in window.voice or len(missed) > 2 * MIN_MISSED_PART)


def _is_among(missed: range, gaps: Sequence[Gap]) -> bool:
    return any(len(overlap(missed, samples_of(gap))) >= MIN_REPORTED for gap in gaps)


def _gaps(missed: Sequence[range]) -> list[Gap]:
    return [
        Gap(round(each.start / SAMPLE_RATE, 3), round(each.stop / SAMPLE_RATE, 3), NO_TEXT)
        for each in missed
        if len(each) >= MIN_REPORTED
    ]
