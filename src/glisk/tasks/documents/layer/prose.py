"""Makes blocks of a page's running text.

The reader's own blocks decide where the type leaves it open. They are overruled where it is
evident, because liteparse leaves a heading in its paragraph, cuts one in mid-sentence, and takes
code for a table.
"""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from glisk.media.layer import Line, Style
from glisk.tasks.documents.blocks import (
    BULLET,
    CAPTION,
    ENUMERATOR,
    SECTION_NUMBER,
    SENTENCE_END,
    Block,
    Kind,
    take_marker,
)
from glisk.tasks.documents.layer import listings
from glisk.tasks.documents.layer.lines import (
    box_of,
    is_beneath,
    pitch,
    rows_of,
    runs,
    spans_of,
    word_count,
)
from glisk.tasks.documents.layer.pages import BodyText

MAX_HEADING_WORDS = 20
MIN_RUN_IN_TEXT = 3  # Words after a heading in its line.
RUN_IN_LEVEL = 2  # Which sets it below a heading that has a line to itself.
# In units of the type's size.
INDENT = 0.7
PARAGRAPH_SPACE = 0.25


def usual_pitch(lines: Sequence[Line]) -> float:
    """Returns the step between the lines of a page's paragraphs."""
    steps = [
        pitch(upper, lower)
        for upper, lower in pairwise(rows_of(lines))
        if is_beneath(upper, lower, 3) and word_count(upper.text) > 5 and lower.text[0].islower()
    ]
    return statistics.median(steps or [1.3])


def blocks_of(
    lines: Sequence[Line], starts: Mapping[int, Block], body: BodyText, leading: float
) -> Iterator[Block]:
    """Yields blocks for lines in reading order. `starts` has the reader's, by their first lines."""
    closest = max(leading, 1.2) + PARAGRAPH_SPACE
    for is_code, rows in listings.split(rows_of(lines), body, closest):
        if is_code:
            yield listings.code_of(rows)
            continue
        stacks = runs(
            rows,
            lambda a, b: (is_beneath(a, b, closest) and _are_alike(a, b)) or _share_a_word(a, b),
        )
        paragraphs = [paragraph for stack in stacks for paragraph in _split(stack, starts)]
        for paragraph, following in zip(paragraphs, [*paragraphs[1:], []], strict=True):
            if count := _run_in_words(paragraph[0]):
                first, *rest = paragraph
                heading = [replace(first, words=first.words[:count])]
                paragraph = [replace(first, words=first.words[count:]), *rest]
                spans = spans_of(heading, body)
                yield Block(
                    Kind.HEADING,
                    spans=spans,
                    box=box_of(heading),
                    lines=heading,
                    level=RUN_IN_LEVEL,
                )
            yield _block(paragraph, starts.get(paragraph[0].number), body, len(following) > 1)


def _run_in_words(row: Line) -> int:
    """Returns how many of a paragraph's first words are a bold heading, a quad from the rest."""
    is_bold = [Style.BOLD in word.spans[0].style for word in row.words]
    count = is_bold.index(False) if not all(is_bold) else 0
    if not 0 < count <= len(row.words) - MIN_RUN_IN_TEXT:
        return 0
    heading = replace(row, words=row.words[:count])
    gap = (row.words[count].box.left - heading.box.right) / row.size
    is_label = (
        CAPTION.match(heading.text) or heading.text[-1] == ":" or not heading.text[0].isalpha()
    )
    return count if 0.8 < gap < 1.3 and len(heading.text) > 3 and not is_label else 0


def _are_alike(upper: Line, lower: Line) -> bool:
    """Returns whether two rows' type has one size, in all or where the one meets the other."""
    sizes = (upper.size, lower.size), (upper.words[-1].size, lower.words[0].size)
    return any(abs(first - second) < 0.08 * first for first, second in sizes)


def _share_a_word(upper: Line, lower: Line) -> bool:
    is_hyphenated = bool(re.search(r"[^\W\d]-$", upper.text)) and lower.text[0].islower()
    return is_hyphenated and is_beneath(upper, lower, 2)


def _split(stack: Sequence[Line], starts: Mapping[int, Block]) -> list[list[Line]]:
    ends = sum(bool(SENTENCE_END.search(row.text)) for row in stack)
    if (
        len(stack) > 3
        and ends >= 0.8 * len(stack)
        and not any(row.text[0].islower() for row in stack)
    ):
        return [[row] for row in stack]  # A sentence to a line, of which the longest looks full.
    right = box_of(stack).right
    paragraphs = [[stack[0]]]
    for row in stack[1:]:
        if _starts_anew(paragraphs[-1], row, right, row.number in starts):
            paragraphs.append([row])
        else:
            paragraphs[-1].append(row)
    return paragraphs


def _starts_anew(paragraph: Sequence[Line], row: Line, right: float, reader_says_so: bool) -> bool:
    first, last = paragraph[0], paragraph[-1]
    has_ended = bool(SENTENCE_END.search(last.text))
    is_in_list = _has_marker(first)
    if _has_marker(row) and (has_ended or not re.match(r"[-\u2013\w(\[]", row.text)):
        return True
    is_footnote = _starts_with_mark(row) and (has_ended or _starts_with_mark(first))
    if is_footnote or (_has_marker(row) and is_in_list and _is_flush(first, row)):
        return True
    if row.text[0].islower() and (last.text[-1] in ",-" or right - last.box.right < 10 * row.size):
        return False
    if _is_bold(paragraph) and row.share(Style.BOLD) < 0.2:
        return True
    indent = (row.box.left - last.box.left) / row.size
    is_centred = abs(indent) > INDENT and abs(row.box.centre[0] - last.box.centre[0]) < row.size / 3
    if is_centred and not has_ended:
        return False
    if right - last.box.right > row.words[0].box.width + 1.5 * row.size:
        return True  # The next word would have fitted.
    hangs = len(paragraph) == 1 and (is_in_list or indent < 0)
    return has_ended and not hangs and (abs(indent) > INDENT or reader_says_so)


def _has_marker(row: Line) -> bool:
    first = row.words[0].text
    return len(row.words) > 1 and bool(BULLET.fullmatch(first) or ENUMERATOR.fullmatch(first))


def _is_flush(row: Line, other: Line) -> bool:
    return abs(row.box.left - other.box.left) < row.size


def _is_bold(rows: Sequence[Line]) -> bool:
    return all(row.share(Style.BOLD) and row.share(Style.BOLD | Style.CODE) > 0.8 for row in rows)


def _block(rows: list[Line], given: Block | None, body: BodyText, precedes_prose: bool) -> Block:
    block = Block(Kind.PARAGRAPH, spans=spans_of(rows, body), box=box_of(rows), lines=rows)
    is_given_heading = bool(given and given.kind is Kind.HEADING)
    if CAPTION.match(block.text):
        block.kind = Kind.CAPTION
    elif _is_heading(block, body, is_given_heading, precedes_prose):
        block.kind = Kind.HEADING
    elif _has_marker(rows[0]):
        block.kind = Kind.LIST_ITEM
        block.level = given.level if given and given.kind is Kind.LIST_ITEM else 0
        take_marker(block)
    elif rows[0].size < 0.95 * body.size and _starts_with_mark(rows[0]):
        block.kind = Kind.FOOTNOTE
    return block


def _starts_with_mark(row: Line) -> bool:
    return Style.SUPERSCRIPT in row.words[0].spans[0].style or row.text[0] in "†‡"


def _is_heading(block: Block, body: BodyText, is_given: bool, precedes_prose: bool) -> bool:
    text, rows = block.text, block.lines
    if word_count(text) > MAX_HEADING_WORDS or len(rows) > 3 or not re.search(r"[^\W\d]{2}", text):
        return False
    size = max(rows[0].size, rows[0].words[0].size) / body.size  # Small capitals are smaller.
    is_sentence = text[-1] in ".,;" or text.count(",") > 2
    if size < 0.88 or BULLET.fullmatch(rows[0].words[0].text) or (is_sentence and size < 1.3):
        return False
    is_numbered = bool(SECTION_NUMBER.match(text))
    is_bold = _is_bold(rows) and Style.BOLD not in body.style
    is_italic = rows[0].share(Style.ITALIC) > 0.8
    return (
        size > 1.3
        or (size > 1.08 and (is_bold or is_given or is_numbered))
        or (
            is_bold
            and size > 0.95
            and (is_given or not text[0].islower())
            and not _has_columns(rows[0])
        )
        or (is_numbered and (is_bold or is_italic or text.isupper()))
        or (text.isupper() and len(rows) == 1 and (is_given or precedes_prose))
        or (is_italic and text.istitle() and precedes_prose)
    )


def _has_columns(row: Line) -> bool:
    words = row.words[1:]  # A number may stand well apart.
    return any(
        after.box.left - before.box.right > 2 * row.size for before, after in pairwise(words)
    )
