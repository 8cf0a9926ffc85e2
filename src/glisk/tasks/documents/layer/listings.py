"""Finds code by its monospaced type, and restores its indentation."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from glisk.media.layer import Line, Style, Word
from glisk.tasks.documents.blocks import Block, Kind, plain
from glisk.tasks.documents.layer.lines import box_of, is_beneath, pitch, word_count
from glisk.tasks.documents.layer.pages import BodyText

MAX_BLANK_LINES = 2
LEAST_SPACE = 0.7  # In columns. TeX's listings leave smaller gaps between any two tokens.
SPACED_BREAK = re.compile(r"\w\w|[,:;=].|.[={]")  # Where a wrapped line probably had a space.


def is_monospaced(line: Line) -> bool:
    """Returns whether a line is so, after any number in its margin."""
    words = line.words[1:] if line.words[0].text.isdecimal() and line.words[1:] else line.words
    return Line(words, line.number).share(Style.CODE) > 0.9


def split(
    rows: Sequence[Line], body: BodyText, closest: float
) -> Iterator[tuple[bool, list[Line]]]:
    """Yields the stretches of rows, each after whether it is a listing.

    A lone row that is within the pitch `closest` of a paragraph belongs to that.
    """
    is_code = [is_monospaced(row) and Style.CODE not in body.style for row in rows]
    for index, (upper, row) in enumerate(pairwise(rows), 1):
        is_alone = sum(is_code[index - 1 : index + 2]) == 1 and not _has_number(row)
        if is_alone and word_count(upper.text) > 4 and is_beneath(upper, row, closest):
            is_code[index] = False
    for order in (range(len(rows)), range(len(rows))[::-1]):
        for known, index in pairwise(order):  # A blank line may have its number.
            if is_code[known] and rows[index].text.isdecimal():
                is_code[index] |= abs(pitch(rows[known], rows[index])) < 2
    for kind, pairs in groupby(zip(is_code, rows, strict=True), lambda pair: pair[0]):
        yield kind, [row for _, row in pairs]


def code_of(rows: Sequence[Line]) -> Block:
    """Returns a listing without the numbers in its margin. These show which lines were wrapped."""
    is_numbered = _is_numbered(rows)
    starts = [not is_numbered or _has_number(row) for row in rows]
    texts = [row.words[is_numbered and _has_number(row) :] for row in rows]
    words = [word for text in texts for word in text]
    left = min((word.box.left for word in words), default=0)
    column = sum(word.box.width for word in words) / max(1, sum(len(word.text) for word in words))
    steps = [pitch(upper, lower) for upper, lower in pairwise(rows)]
    leading = max(1, min(steps, default=1))
    code = ""
    for text, is_start, step in zip(texts, starts, [0, *steps], strict=True):
        line = _laid_out(text, left, max(column, 1))
        if is_start or not code:
            code += "\n" * min(max(1, round(step / leading)), MAX_BLANK_LINES + 1) + line
        else:
            code += " " * bool(SPACED_BREAK.search(code[-1] + line.lstrip()[:1])) + line.lstrip()
    block = plain(Kind.CODE, code.strip("\n"), box_of(rows))
    block.lines = list(rows)
    return block


def _has_number(row: Line) -> bool:
    number, *rest = row.words
    is_apart = not rest or rest[0].box.left - number.box.right > 0.8 * number.size
    return number.text.isdecimal() and (is_apart or Style.CODE not in number.spans[0].style)


def _is_numbered(rows: Sequence[Line]) -> bool:
    """Returns whether rows count up in their margin, in another type than the code's."""
    numbers = [row.words[0] for row in rows if _has_number(row)]
    size = max(word.size for row in rows for word in row.words)
    return (
        bool(numbers)
        and all(int(a.text) + 1 == int(b.text) or b.text == "1" for a, b in pairwise(numbers))
        and all(Style.CODE not in each.spans[0].style or each.size < 0.9 * size for each in numbers)
    )


def _laid_out(words: Sequence[Word], left: float, column: float) -> str:
    line = ""
    for word in words:
        gap = (word.box.left - left) / column
        line += " " * (round(gap) if gap > LEAST_SPACE or not line else 0) + word.text
        left = word.box.right
    return line
