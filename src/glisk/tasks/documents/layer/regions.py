"""Finds what stands outside a page's running text: its furniture, figures and formulas."""

import re
from collections.abc import Container, Iterator, Sequence
from itertools import groupby, pairwise

from glisk.media.boxes import Box
from glisk.media.layer import Layer, Line, Span, Style, Word
from glisk.tasks.documents.blocks import CAPTION, PAGE_NUMBER, Block, Kind
from glisk.tasks.documents.layer.lines import (
    as_one,
    box_of,
    is_beside,
    is_in_row,
    levels_of,
    pitch,
    rows_of,
    runs,
    spans_of,
)
from glisk.tasks.documents.layer.listings import is_monospaced
from glisk.tasks.documents.layer.pages import BodyText

EQUATION_NUMBER = re.compile(r"\([A-Z]?\d*\.?\d+[a-z]?\)")
RELATION = re.compile(r"[=<>≤≥≈≡∼≠∝→∈⊂∑∫]|\\(?:leq?|geq?|sim|approx|equiv|in|sum|int)\b")  # noqa: RUF001
# Shares of the page's height.
MARGIN, WIDE_MARGIN, NUMBER_MARGIN = 0.075, 0.16, 0.25
MAX_LEVELS = 3  # Of a header or a footer.
MIN_LEVELS = 6  # On a page with fewer, any line may be the first or the last.
MAX_ROW_PITCH = 3.5  # In a table, in units of its type's size.
MAX_LABEL_WORDS = 5
LABEL_DISTANCE = 1.5  # From the drawing, in units of the body's size.


def furniture(
    layer: Layer, lines: Sequence[Line], dropped: Container[Line], body: BodyText
) -> Iterator[Block]:
    """Yields running headers, footers and page numbers. `dropped` are lines that rules left out."""
    width, height = layer.size
    sideways = [line for line in lines if line.is_sideways]
    stamp = [line for line in sideways if _margin(line.box.centre[0], width) < MARGIN]
    if stamp:
        yield _running(Kind.HEADER, stamp, body)
    levels = levels_of(line for line in lines if not line.is_sideways)
    for kind, inwards in ((Kind.HEADER, levels), (Kind.FOOTER, levels[::-1])):
        for depth, (level, inner) in enumerate(pairwise(inwards[: MAX_LEVELS + 1])):
            y = box_of(level).centre[1] / height
            margin = y if kind is Kind.HEADER else 1 - y
            is_dropped = all(line in dropped and not is_monospaced(line) for line in level)
            is_edge = not depth and len(levels) >= MIN_LEVELS
            if _is_table_row(*inwards[depth : depth + 3]) or not (
                (is_dropped and margin < WIDE_MARGIN)
                or (is_edge and _is_running(level, inner, margin, body))
            ):
                break
            yield from (_running(kind, own, body) for own in runs(level, is_beside))


def _is_table_row(level: list[Line], *inner: list[Line]) -> bool:
    """Returns whether lines stand in the columns of the next row, or if only two, of two rows."""
    rows = [level, *inner][: 2 if len(level) > 2 else 3]
    return len(level) > 1 and all(
        len(row) == len(other)
        and abs(pitch(row[0], other[0])) < MAX_ROW_PITCH
        and all(a.box.shared_width(b.box) > 0 for a, b in zip(row, other, strict=True))
        for row, other in pairwise(rows)
    )


def _running(kind: Kind, lines: list[Line], body: BodyText) -> Block:
    return Block(kind, spans=spans_of(lines, body), box=box_of(lines), lines=lines)


def _margin(place: float, length: float) -> float:
    return min(place, length - place) / length


def _is_running(level: list[Line], inner: list[Line], margin: float, body: BodyText) -> bool:
    """Returns whether a page's first or last line stands apart, and is not that of its text."""
    size = max(line.size for line in level)
    gap = -box_of(level).shared_height(box_of(inner))
    is_footnote = Style.SUPERSCRIPT in level[0].words[0].spans[0].style
    if gap < 0.9 * size or is_footnote or len(level) > 4 or CAPTION.match(level[0].text):
        return False
    if len(level) == 1 and PAGE_NUMBER.fullmatch(level[0].text):
        return margin < NUMBER_MARGIN
    is_numbered = any(PAGE_NUMBER.fullmatch(line.text) for line in (level[0], level[-1]))
    is_marked = any(line.share(Style.BOLD | Style.CODE) > 0.5 for line in level if line.text[3:])
    is_slight = size < 1.05 * body.size and not is_marked and not level[-1].text.endswith(":")
    return is_slight and margin < (WIDE_MARGIN if is_numbered else MARGIN)


def figure(box: Box, drawn: Sequence[Line], body: BodyText) -> Block:
    """Returns a figure with its labels: the short lines in small type that are on or by it."""
    phrases = [own for own in runs(drawn, is_beside) if as_one(own).size < 0.95 * body.size]
    small = {as_one(own): own for own in phrases if not CAPTION.match(as_one(own).text)}
    labels: list[Line] = []
    for _ in range(2):  # An axis has its numbers, and beyond those its name.
        reach = box.grown(LABEL_DISTANCE * body.size)
        near = [phrase for phrase in small if reach.holds(phrase.box)]
        labels = [
            line for each in near if box.holds(each.box) or _is_short(each) for line in small[each]
        ]
        box = Box.around([box, *(line.box for line in labels)])
    return Block(Kind.FIGURE, spans=spans_of(labels, body), box=box, lines=labels)


def _is_short(line: Line) -> bool:
    return line.is_sideways or sum(map(_is_prose, line.words)) <= MAX_LABEL_WORDS


def formulas(drawn: Sequence[Line], body: BodyText) -> Iterator[Block]:
    """Yields the formulas that are displayed among lines in the order of their drawing."""
    rows = runs(drawn, is_in_row)
    prose = [as_one(row) for row in rows if _is_words(row)]
    for is_words, run in groupby(rows, _is_words):
        lines = [line for row in run for line in row]
        if not is_words and _is_displayed(lines, prose):
            yield _formula(lines, body)


def _is_prose(word: Word) -> bool:
    is_formula = word.is_math or any(Style.LATEX in span.style for span in word.spans)
    return not is_formula and bool(re.search(r"[^\W\d]{3}", word.text))


def _is_words(row: Sequence[Line]) -> bool:
    """Returns whether a row is text. A formula may have a word or two, such as "for all"."""
    words = as_one(row).words
    count = sum(map(_is_prose, words))
    has_name = any(len(word.text) > 3 and _is_prose(word) for word in words)  # Not only "max".
    return count > 2 or (has_name and not any(word.is_math for word in words))


def _is_displayed(lines: Sequence[Line], prose: Sequence[Line]) -> bool:
    """Returns whether lines state a relation in type for formulas, away from the text's margin."""
    box = box_of(lines)
    is_math = any(word.is_math for line in lines for word in line.words)
    above = [row for row in prose if row.box.top < box.top and row.box.shared_width(box) > 0]
    is_indented = not above or box.left - above[-1].box.left > above[-1].size / 2
    is_numbered = EQUATION_NUMBER.fullmatch(lines[-1].text)
    has_relation = any(RELATION.search(line.text) for line in lines)
    return is_math and has_relation and bool(is_indented or is_numbered)


def _formula(lines: list[Line], body: BodyText) -> Block:
    """Returns a formula. It needs the model, unless rules have made LaTeX of all of it."""
    block = Block(Kind.FORMULA, spans=spans_of(lines, body), box=box_of(lines), lines=lines)
    own = [line for line in lines if not EQUATION_NUMBER.fullmatch(line.text)]
    rest = "".join(span.text for span in spans_of(own, body) if Style.LATEX not in span.style)
    block.needs_model = len(rows_of(own)) > 1 or bool(rest.strip(" .,;"))
    if not block.needs_model:
        block.spans = [Span(block.text, Style.LATEX)]
    return block
