"""Finds the layer's lines in the text that rules or a model made of the page.

That text tells each line's passage and its place in the reading order. Its own words are then
dropped, but for LaTeX that agrees with the layer, and glyphs that the layer cannot name.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from glisk.media.boxes import Box
from glisk.media.layer import UNKNOWN, Line, Span, Style, Word, text_of
from glisk.tasks.documents.blocks import Block, Cell, Kind, Passage
from glisk.tasks.documents.layer import latex
from glisk.tasks.documents.layer.lines import is_beneath, is_beside

LONG_LINE = 12  # In characters. A shorter one could be part of anything, so it is sought last.
MIN_SIMILARITY = 72  # Of 100.
TAKEN = "\0"
EVERYWHERE = Box(-np.inf, -np.inf, np.inf, np.inf)
PLAIN_PUNCTUATION = str.maketrans("‘’“”‐–—−", "''\"\"----", "*`~")  # noqa: RUF001


class Alignment(NamedTuple):
    lines: list[Line]  # All of the layer's, in reading order. One may have been split.
    owners: dict[Line, Passage]  # For those that were found.


class Token(NamedTuple):
    """A word of the reader's."""

    spans: tuple[Span, ...]
    passage: Passage


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(PLAIN_PUNCTUATION) or "*"


def _as_drawn(spans: Sequence[Span]) -> str:
    texts = (latex.as_drawn(text) if Style.LATEX in style else text for text, style, _ in spans)
    return _folded("".join(texts))


def _tokens(passage: Passage) -> Iterator[Token]:
    if isinstance(passage, Block) and passage.kind is Kind.LIST_ITEM:
        yield Token((Span(passage.marker or "•"),), passage)
    spans: list[Span] = []
    for span in [*passage.spans, Span(" ")]:
        for part in [span.text] if Style.LATEX in span.style else re.split(r"(\s+)", span.text):
            if part.strip():
                spans.append(Span(part, span.style & Style.LATEX))
            elif part and spans:
                yield Token(tuple(spans), passage)
                spans = []


class ReadersText:
    """The text of a page's passages. Each part of it is matched with one line at most."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._tokens = [token for passage in passages for token in _tokens(passage)]
        words = [_as_drawn(token.spans) for token in self._tokens]
        self._text = " ".join(words)
        self._starts = [0, *accumulate(len(word) + 1 for word in words)]
        boxes = [token.passage.box or EVERYWHERE for token in self._tokens]
        self._boxes = np.reshape(boxes, (-1, 4)).T

    def token_at(self, position: int) -> Token:
        return self._tokens[bisect_right(self._starts, position, hi=len(self._tokens)) - 1]

    def take(self, line: Line, expected: int) -> tuple[list[int], int] | None:
        """Finds a line, at `expected` if it can. Returns its words' middles and its end."""
        words = [_folded(word.text) for word in line.words]
        sought = " ".join(words)
        for first, last in self._stretches(line, expected):
            if found := self._find(sought.removesuffix("-") or sought, first, last):
                break
        else:
            return None
        start, end = found
        positions = _positions(sought, self._text[start:end])
        self._text = self._text[:start] + TAKEN * (end - start) + self._text[end:]
        ends = accumulate(len(word) + 1 for word in words)
        middles = (stop - 2 - len(word) // 2 for word, stop in zip(words, ends, strict=True))
        return [start + positions[max(0, middle)] for middle in middles], end

    def _stretches(self, line: Line, expected: int) -> Iterator[tuple[int, int]]:
        """Yields the parts of the text in which to look for a line, the likeliest first."""
        x, y = line.box.centre
        slack = line.size / 2
        left, top, right, bottom = self._boxes
        is_near = (
            (left - slack < x) & (x < right + slack) & (top - slack < y) & (y < bottom + slack)
        )
        if (near := np.flatnonzero(is_near)).size:
            first, last = self._starts[near[0]], self._starts[near[-1] + 1]
            if first <= expected < last:
                yield expected, min(last, expected + len(line.text) * 5 // 4 + 4)
            yield first, last
        if len(line.text) >= LONG_LINE:
            yield 0, len(self._text)

    def _find(self, sought: str, first: int, last: int) -> tuple[int, int] | None:
        start = self._text.find(sought, first, last)
        while start >= 0 and len(sought) < LONG_LINE and not self._is_whole(start, len(sought)):
            start = self._text.find(sought, start + 1, last)
        if start >= 0:
            return start, start + len(sought)
        if len(sought) < LONG_LINE:
            return None
        stretch = self._text[first:last].ljust(len(sought), TAKEN)
        match = fuzz.partial_ratio_alignment(sought, stretch, score_cutoff=MIN_SIMILARITY)
        if match is None:
            return None
        return first + match.dest_start, min(first + match.dest_end, len(self._text))

    def _is_whole(self, start: int, length: int) -> bool:
        around = self._text[max(0, start - 1) : start] + self._text[start + length :][:1]
        return not around.strip(f" {TAKEN}")


def _positions(sought: str, found: str) -> list[int]:
    """Returns where each character of one text is in a similar one."""
    positions = []
    for edit in Levenshtein.opcodes(sought, found):
        steps = range(edit.src_end - edit.src_start)
        positions += [min(edit.dest_start + step, len(found) - 1) for step in steps]
    return positions


def align(passages: Sequence[Passage], lines: Sequence[Line]) -> Alignment:
    """Aligns lines that are in the order of their drawing."""
    text = ReadersText(passages)
    parts = {line: [line] for line in lines}
    places: dict[Line, float] = {}
    owners: dict[Line, Passage] = {}
    ends: dict[int, int] = {}  # By the lines' numbers.
    for line in sorted(lines, key=lambda line: len(line.text) < LONG_LINE):
        if taken := text.take(line, ends.get(line.number - 1, -1)):
            positions, ends[line.number] = taken
            parts[line] = []
            for part, owner in _parts(line, [text.token_at(at) for at in positions]):
                places[part] = positions[len(parts[line])]
                owners[part] = owner
                parts[line].append(part)
    drawn = [part for line in lines for part in parts[line]]
    _place_the_rest(drawn, places, owners)
    return Alignment(sorted(drawn, key=places.__getitem__), owners)


def _parts(line: Line, tokens: Sequence[Token]) -> Iterator[tuple[Line, Passage]]:
    """Yields a line with its passage, or its parts if the reader put them in several cells."""
    ((usual, _),) = Counter(token.passage for token in tokens).most_common(1)

    def owner(pair: tuple[Word, Token]) -> Passage:
        passage = pair[1].passage
        return passage if isinstance(passage, Cell) and isinstance(usual, Cell) else usual

    for passage, pairs in groupby(zip(line.words, tokens, strict=True), owner):
        words: list[Word] = []
        for token, same in groupby(pairs, lambda pair: pair[1]):
            words += _better([word for word, _ in same], token)
        yield replace(line, words=tuple(words)), passage


def _better(words: list[Word], token: Token) -> list[Word]:
    """Returns the reader's word in place of the layer's, if it says the same and says it better."""
    drawn = " ".join(word.text for word in words)
    written = text_of(token.spans)
    if any(Style.LATEX in span.style for span in token.spans):
        is_better = latex.agrees(written, drawn) and len(drawn) >= len(_as_drawn(token.spans)) / 3
    else:
        pattern = re.escape(drawn).replace(UNKNOWN, r"\D{1,3}")
        is_better = UNKNOWN in drawn and bool(re.fullmatch(pattern, written))
    if not is_better or "$" in drawn:
        return words
    box = Box.around(word.box for word in words)
    return [Word(token.spans, box, words[0].size, any(word.is_math for word in words))]


def _place_the_rest(
    drawn: Sequence[Line], places: dict[Line, float], owners: dict[Line, Passage]
) -> None:
    """Puts each line that was not found by its neighbour, and in any passage around it."""
    found = list(places)
    following: dict[Line, Line | None] = {}
    after = None
    for line in reversed(drawn):
        following[line] = after
        after = line if line in places else after
    for before, line in zip([None, *drawn], drawn, strict=False):
        if line in places:
            continue
        after = following[line]
        if before and _adjoin(before, line) and not (after and is_beside(line, after)):
            places[line] = places[before]
            if (owner := owners.get(before)) and _belongs(line, before, owner, after, owners):
                owners[line] = owner
        elif after and _adjoin(line, after):
            places[line] = places[after]
            if is_beside(line, after) and isinstance(owners[after], Block):
                owners[line] = owners[after]
        else:
            above = [each for each in found if each.box.top < line.box.bottom]
            nearest = min(above, key=lambda each: _distance(each.box, line.box), default=None)
            same = (each for each in found if nearest and owners[each] is owners[nearest])
            places[line] = max((places[each] + 0.5 for each in same), default=-1)


def _adjoin(before: Line, after: Line) -> bool:
    return before.box.is_level_with(after.box) or is_beneath(before, after, 4)


def _belongs(
    line: Line, before: Line, owner: Passage, after: Line | None, owners: dict[Line, Passage]
) -> bool:
    is_between = bool(after and owners[after] is owner)
    is_inside = bool(owner.box and owner.box.holds(line.box))
    return isinstance(owner, Block) and (is_between or is_inside or is_beside(before, line))


def _distance(box: Box, other: Box) -> float:
    return max(0, -box.shared_width(other)) + max(0, -box.shared_height(other))
