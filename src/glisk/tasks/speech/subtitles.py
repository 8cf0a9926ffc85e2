"""Cuts segments into the cues and lines that a player shows."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

from glisk.config.checks import require_int
from glisk.config.defaults import MAX_LINE_COUNT, MAX_LINE_WIDTH
from glisk.media.layer import UNSPACED
from glisk.tasks.speech.segments import Segment

MAX_SECONDS = 7
MIN_SECONDS = 1  # A cue stays so long, and LINGER after its last word, if the next leaves time.
LINGER = 0.3
MAX_PAUSE = 1.0  # Within a cue.
BREATH = 0.25  # A pause of so many seconds is as good a place for a break as a comma.
SENTENCE_END = re.compile(r"[.?!…。？！][\"'’”»)」]*$")  # noqa: RUF001
CLAUSE_END = re.compile(r"[,;:—、，；：]$")  # noqa: RUF001
UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")


@dataclass(frozen=True)
class CueLimits:
    width: int = MAX_LINE_WIDTH  # A Chinese or Japanese character counts as two.
    lines: int = MAX_LINE_COUNT

    def __post_init__(self) -> None:
        require_int("max_line_width", self.width, 2, 10**6)
        require_int("max_line_count", self.lines, 1, 10**6)


class Cue(NamedTuple):
    start: float
    end: float
    text: str


class Unit(NamedTuple):
    """Text that is not broken, with any space before it."""

    text: str
    start: float
    end: float


def cues_of(segments: Sequence[Segment], limits: CueLimits) -> list[Cue]:
    """Returns cues that never overlap. Each is within one segment."""
    cues = [cue for segment in segments for cue in _cues(segment, limits)]
    starts = list(accumulate((cue.start for cue in cues), lambda a, b: max(a + 0.001, b)))
    return [
        Cue(start, min(max(cue.end, start + 0.001), following), cue.text)
        for cue, (start, following) in zip(cues, pairwise([*starts, math.inf]), strict=True)
    ]


def _cues(segment: Segment, limits: CueLimits) -> Iterator[Cue]:
    units = list(_units(segment, limits.width))

    def cost(part: Sequence[Unit]) -> float | None:
        is_long = part[-1].end - part[0].start > MAX_SECONDS
        has_pause = len(part) > 1 and part[-1].start - part[-2].end > MAX_PAUSE
        if len(part) > 1 and (
            is_long or has_pause or _line_count(part, limits.width) > limits.lines
        ):
            return None
        return 1 + (1 - _width(part) / (limits.width * limits.lines)) ** 2

    for part in _best_parts(units, cost):
        start, end = part[0].start, part[-1].end
        if segment.words:
            end = max(end + LINGER, start + MIN_SECONDS)
        yield Cue(start, min(end, start + MAX_SECONDS), "\n".join(_lines(part, limits.width)))


def _lines(units: Sequence[Unit], width: int) -> list[str]:
    """Returns as few lines as will do, of about one length."""

    def cost(part: Sequence[Unit]) -> float | None:
        return None if _width(part) > width else 100 + 4 * (1 - _width(part) / width) ** 2

    return [_text(part) for part in _best_parts(units, cost)]


def _text(units: Sequence[Unit]) -> str:
    return "".join(unit.text for unit in units).strip()


def _width(units: Sequence[Unit]) -> int:
    return cell_len(_text(units))


def _line_count(units: Sequence[Unit], width: int) -> int:
    count = 1
    room = width + units[0].text.startswith(" ")
    for unit in units:
        room -= cell_len(unit.text)
        if room < 0:
            count += 1
            room = width - cell_len(unit.text.lstrip())
    return count


def _best_parts(
    units: Sequence[Unit], cost: Callable[[Sequence[Unit]], float | None]
) -> list[Sequence[Unit]]:
    """Splits units at the least cost. That is None for a part that is too long."""
    totals = [0.0] + [math.inf] * len(units)
    starts = [0] * len(totals)
    for start in range(len(units)):
        for stop in range(start + 1, len(totals)):
            if (own := cost(units[start:stop])) is None:
                break
            total = totals[start] + own + _break_cost(*units[stop - 1 : stop + 1])
            if total < totals[stop]:
                totals[stop], starts[stop] = total, start
    edges = [len(units)]
    while edges[0]:
        edges.insert(0, starts[edges[0]])
    return [units[start:stop] for start, stop in pairwise(edges)]


def _break_cost(before: Unit, after: Unit | None = None) -> float:
    if after is None or SENTENCE_END.search(before.text):
        return 0
    if CLAUSE_END.search(before.text) or after.start - before.end >= BREATH:
        return 0.2
    return 1.6 if len(before.text) <= 4 else 1.4  # A short word most often belongs to the next.


def _units(segment: Segment, width: int) -> Iterator[Unit]:
    """Yields a segment's words, or parts of those that are too wide or have no spaces between."""
    for text, start, end in _words(segment):
        parts = [part for piece in _pieces(text) for part in _chopped(piece, width)]
        step = (end - start) / len(text)
        edges = accumulate((step * len(part) for part in parts), initial=start)
        yield from (Unit(part, *times) for part, times in zip(parts, pairwise(edges), strict=True))


def _words(segment: Segment) -> list[Unit]:
    """Returns the timed words as they stand in the text, or else the whole text as one."""
    line = segment.line
    words = []
    done = 0
    for word in segment.words:
        if not word.word or (at := line.find(word.word, done)) < 0:
            continue
        words.append(Unit(line[done : at + len(word.word)], word.start, word.end))
        done = at + len(word.word)
    if words:
        return [*words[:-1], words[-1]._replace(text=words[-1].text + line[done:])]
    return [Unit(line, segment.start, segment.end)] if line else []


def _pieces(text: str) -> list[str]:
    """Splits text where a line may end: at spaces, and before a letter of an unspaced script."""
    pieces = [text[0]]
    for before, character in pairwise(text):
        is_letter = UNSPACED_LETTER.match(character) and unicodedata.category(character) == "Lo"
        if character == " " or (is_letter and before != " "):
            pieces.append("")
        pieces[-1] += character
    return pieces


def _chopped(piece: str, width: int) -> list[str]:
    word = piece.lstrip()
    first, *rest = chop_cells(word, width) if cell_len(word) > width else [word]
    return [piece.removesuffix(word) + first, *rest]
