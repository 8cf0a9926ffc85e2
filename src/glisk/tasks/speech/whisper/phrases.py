"""Splits a window's tokens at their timestamps."""

from collections.abc import Sequence
from typing import NamedTuple

from glisk.tasks.speech.whisper.tokens import WhisperTokens


class Phrase(NamedTuple):
    """Its times are within the window, and are also its first and last token if it has them."""

    start: float
    end: float
    tokens: list[int]


class Phrases(NamedTuple):
    finished: list[Phrase]
    resume_at: float | None  # If the model stopped before the window's end.


def split(
    tokens: Sequence[int], vocabulary: WhisperTokens, seconds: float, is_whole: bool
) -> Phrases:
    """A segment that was opened and not closed is left for another window, which begins where the
    last one was closed. If none was, the segment is taken to fill this window of `seconds`.
    """
    finished = []
    current: list[int] = []
    start = 0.0
    for token in tokens:
        current.append(token)
        if vocabulary.is_time(token) and len(current) == 1:
            start = vocabulary.seconds(token)
        elif vocabulary.is_time(token):
            finished.append(Phrase(start, vocabulary.seconds(token), current))
            current = []
    if not finished:
        return Phrases([Phrase(start, seconds, current)], None)
    return Phrases(finished, None if is_whole and not current else finished[-1].end)
