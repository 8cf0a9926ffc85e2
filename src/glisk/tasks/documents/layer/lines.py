"""How a layer's lines stand to each other, and the text that they make."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from glisk.media.boxes import Box
from glisk.media.layer import UNSPACED, Line, Span, Style, Word, merged, text_of
from glisk.tasks.documents.blocks import CAPTION
from glisk.tasks.documents.layer.pages import BodyText

Item = TypeVar("Item")

EMPHASIS = Style.BOLD | Style.ITALIC
BROKEN_WORD = re.compile(r"(\S*?)(\w+)([-\u2013])")
BROKEN_ADDRESS = re.compile(r"(?:://|^www\.)\S*[-/_=?&]$|https?:$")
UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")


def box_of(lines: Iterable[Line]) -> Box:
    return Box.around(line.box for line in lines)


def word_count(text: str) -> int:
    """Returns how many words a text has, at two letters to a word where there are no spaces."""
    return len(text.split()) + len(UNSPACED_LETTER.findall(text)) // 2


def runs(items: Iterable[Item], goes_on: Callable[[Item, Item], object]) -> list[list[Item]]:
    """Groups each item with the one before it, if it goes on from that."""
    groups: list[list[Item]] = []
    for item in items:
        if groups and goes_on(groups[-1][-1], item):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def as_one(lines: Sequence[Line]) -> Line:
    if len(lines) == 1:
        return lines[0]
    return replace(lines[0], words=tuple(word for line in lines for word in line.words))


def is_in_row(before: Line, line: Line) -> bool:
    return before.box.is_level_with(line.box) and not CAPTION.match(line.text)


def is_beside(before: Line, line: Line, most: float = 2) -> bool:
    """Returns whether two lines are level, and at most so many times their size apart."""
    is_near = before.box.shared_width(line.box) > -most * line.size
    return is_near and before.box.is_level_with(line.box)


def rows_of(lines: Iterable[Line]) -> list[Line]:
    """Joins each line to the one before it, if they are level."""
    return list(map(as_one, runs(lines, is_in_row)))


def levels_of(lines: Iterable[Line]) -> list[list[Line]]:
    """Returns the lines at each height, from the top and from the left."""
    levels: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.box.centre[1]):
        if levels and levels[-1][0].box.is_level_with(line.box):
            levels[-1].append(line)
        else:
            levels.append([line])
    return [sorted(level, key=lambda line: line.box.left) for level in levels]


def pitch(upper: Line, lower: Line) -> float:
    """Returns the step from one line down to another, in units of their type's size."""
    return (lower.box.bottom - upper.box.bottom) / max(upper.size, lower.size, 1)


def is_beneath(upper: Line, lower: Line, most: float = 2.5) -> bool:
    return 0.5 < pitch(upper, lower) < most and upper.box.shared_width(lower.box) > -3 * upper.size


def joined(before: Sequence[Span], after: Sequence[Span], compounds: Container[str]) -> list[Span]:
    """Joins two texts that the end of a line or of a page has parted."""
    if not (before and after):
        return [*before, *after]
    last = text_of(before[-3:]).rpartition(" ")[2]
    first = text_of(after[:3]).partition(" ")[0]
    if BROKEN_ADDRESS.search(last) or UNSPACED_LETTER.search(last[-1:] + first[:1]):
        return merged([*before, *after])
    if (broken := BROKEN_WORD.fullmatch(last)) and (rest := re.match(r"\w+", first)):
        is_compound = f"{broken[2]}-{rest[0]}".lower() in compounds or "-" in broken[1] + first
        is_hyphenated = broken[3] == "-" and broken[2][-1].isalpha() and first[0].islower()
        if is_hyphenated and not is_compound:
            before = [*before[:-1], before[-1]._replace(text=before[-1].text[:-1])]
        return merged([*before, *after])
    return merged([*before, _space(before[-1], after[0]), *after])


def _space(before: Span, after: Span) -> Span:
    style = before.style & after.style & (EMPHASIS | Style.CODE)
    return Span(" ", style, before.link if before.link == after.link else "")


def spans_of(lines: Iterable[Line], body: BodyText) -> list[Span]:
    """Returns the running text of lines that are in reading order."""
    text: list[Span] = []
    for row in rows_of(lines):
        spans: list[Span] = []
        for word in row.words:
            own = _evenly_emphasised(word, body)
            spans += [_space(spans[-1], own[0]), *own] if spans else own
        text = joined(text, merged(spans), body.compounds)
    return text


def _evenly_emphasised(word: Word, body: BodyText) -> list[Span]:
    """Returns a word's spans, all with the emphasis of the longest, as Markdown needs."""
    emphasis = max(word.spans, key=lambda span: len(span.text)).style & EMPHASIS
    styles = (span.style & ~EMPHASIS | emphasis for span in word.spans)
    return [
        span._replace(style=(Style.CODE if Style.CODE in style else style) & ~body.style)
        for span, style in zip(word.spans, styles, strict=True)
    ]
