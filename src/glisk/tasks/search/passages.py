"""Cuts text into passages that a small embedder can take, and shortens one for showing."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# In UTF-8, whose bytes follow the number of tokens in most scripts. This is about 128 of them.
PASSAGE_BYTES, OVERLAP_BYTES = 560, 140
SNIPPET_CHARACTERS = 200
SNIPPET_LEAD = 40
WORD = re.compile(r"\S{1,40}")  # Scripts without spaces are cut anywhere.


class Passage(NamedTuple):
    offset: int  # In characters.
    text: str


def passages(text: str) -> Iterator[Passage]:
    """Yields runs of whole words. Each begins with the end of the one before."""
    words: deque[tuple[int, int, int]] = deque()  # Where each starts and ends, and its bytes.
    size = 0
    for word in WORD.finditer(text):
        own = len(word[0].encode(errors="replace")) + 1
        if size + own > PASSAGE_BYTES:
            yield _passage(text, words[0][0], words[-1][1])
            while size > OVERLAP_BYTES:
                size -= words.popleft()[2]
        words.append((*word.span(), own))
        size += own
    if words:
        yield _passage(text, words[0][0], words[-1][1])


def _passage(text: str, start: int, stop: int) -> Passage:
    return Passage(start, " ".join(text[start:stop].split()).encode(errors="replace").decode())


def snippet(passage: str, terms: Sequence[str]) -> str:
    """Returns the part of a passage that has most of the terms, the long ones first."""
    lower = passage.lower()
    wanted = {term.lower().strip(".,;:?!\"'") for term in terms}
    found = sorted(lower.find(term) for term in wanted if term and term in lower)
    starts = [0, *(passage.rfind(" ", 0, max(0, at - SNIPPET_LEAD)) + 1 for at in found)]

    def worth(start: int) -> int:
        shown = lower[start : start + SNIPPET_CHARACTERS]
        return sum(len(term) for term in wanted if term in shown)

    start = max(starts, key=worth)
    stop = start + SNIPPET_CHARACTERS
    return "…" * bool(start) + passage[start:stop] + "…" * (stop < len(passage))
