"""Gives headings their levels in the document, by their type and their numbers."""

import re
from typing import NamedTuple

from glisk.media.layer import Style
from glisk.tasks.documents.blocks import SECTION_NUMBER, Block, Kind
from glisk.tasks.documents.page import PageContent

MAX_LEVEL = 5
LARGER = 1.04


class Rank(NamedTuple):
    """What tells how high a heading stands. Without a text layer, its size is 0."""

    size: float
    depth: int  # That of its number, or 0.
    is_bold: bool
    emphasis: int  # Capitals stand above upright letters, and those above italics.
    level: int  # As its reader saw it.

    @staticmethod
    def of(heading: Block) -> "Rank":
        if not heading.lines:
            return Rank(0, _depth(heading.text), False, 0, heading.level)
        line = heading.lines[0]
        emphasis = heading.text.isupper() - (line.share(Style.ITALIC) > 0.5)
        is_bold = line.share(Style.BOLD) > 0.5
        return Rank(
            max(line.size, line.words[0].size),
            _depth(heading.text),
            is_bold,
            emphasis,
            heading.level,
        )

    @property
    def _weight(self) -> tuple[bool, int, int]:
        return self.is_bold, self.emphasis, -self.level

    def is_above(self, other: "Rank") -> bool:
        is_larger = self.size > LARGER * other.size > 0
        is_smaller = other.size > LARGER * self.size > 0
        if self.depth and other.depth and not is_larger:
            return self.depth < other.depth
        if other.depth == 1:  # An author's name is no section that holds the numbered ones.
            return is_larger and self.is_bold
        if is_larger or is_smaller:
            return is_larger
        if self.size and other.size:
            return self._weight > other._weight
        return self.level < other.level


def _depth(text: str) -> int:
    """Returns how deep a heading's number is. A letter is under a Roman numeral."""
    if not (number := SECTION_NUMBER.match(text)):
        return 0
    return len(re.findall(r"\w+", number[0])) + bool(re.fullmatch(r"[A-HJ-U]\.", number[0]))


class Outline:
    """The sections that are open at a place in a document."""

    def __init__(self) -> None:
        self._file: object = None
        self._open: list[tuple[Rank, int]] = []
        self._title_size = 0.0

    def set_levels(self, content: PageContent) -> None:
        headings = [block for block in content.blocks if block.kind is Kind.HEADING]
        if content.page.blob is not self._file:
            self._file = content.page.blob
            self._open = []
            self._title_size = _title_size(headings) if content.page.number == 1 else 0
        for heading in headings:
            rank = Rank.of(heading)
            while self._open and not self._open[-1][0].is_above(rank):
                self._open.pop()
            if rank.depth and rank.size >= self._title_size:  # Then its type marks no title.
                self._title_size = 0
            if rank.size >= self._title_size > 0:
                heading.kind = Kind.TITLE
                continue
            below = self._open[-1][1] + 1 if self._open else 1
            heading.level = min(max(below, rank.depth, rank.level), MAX_LEVEL)
            self._open.append((rank, heading.level))


def _title_size(headings: list[Block]) -> float:
    """Returns the size of a first page's first heading, if that is its title, or else 0."""
    ranks = [Rank.of(heading) for heading in headings]
    if not ranks or ranks[0].depth:
        return 0
    title, *others = ranks
    is_largest = all(title.size > LARGER * each.size or each.depth for each in others)
    return title.size if is_largest else 0
