"""Finds which lines really make a table where rules saw one.

Rules take in the next column's text, leave a header out, and see tables in code and in headings.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from glisk.media.boxes import Box
from glisk.media.layer import Line
from glisk.tasks.documents.blocks import CAPTION, SECTION_NUMBER, Block, Passage
from glisk.tasks.documents.layer import grid, tables
from glisk.tasks.documents.layer.lines import (
    as_one,
    box_of,
    is_beneath,
    is_beside,
    levels_of,
    runs,
    word_count,
)
from glisk.tasks.documents.layer.listings import is_monospaced
from glisk.tasks.documents.layer.pages import PROSE_WORDS

MIN_ROWS = 3  # Of a table that rules did not see.
# In units of the type's size.
ROW_DISTANCE = 1.5  # From a table to a row that was left out of it.
WIDEST_SPACE = 1.2  # In justified text.


def tables_in(
    table: Block, owners: Mapping[Line, Passage], drawn: Sequence[Line]
) -> Iterator[Block]:
    """Yields the table if it is right, or else any that its lines make."""
    cells = set(table.cells)
    own = [line for line in drawn if owners.get(line) in cells]
    if not own:
        return
    area = box_of(own)
    text = _running_text(drawn)
    free = [line for line in drawn if line not in text]
    for is_text, run in groupby(drawn, text.__contains__):
        rows = runs((line for line in run if not is_text and line in free), _is_next_cell)
        seed = [line for row in rows if any(area.holds(each.box) for each in row) for line in row]
        lines = _whole_table(seed, free) if seed else []
        if _is_tabular(lines):
            free = [line for line in free if line not in lines]
            is_right = set(own) <= set(lines) and tables.fill(table, lines, owners)
            yield grid.with_header(table) if is_right else grid.table_of(lines)


def missed_tables(drawn: Sequence[Line]) -> Iterator[Block]:
    """Yields the evident tables among lines in which rules saw none: drawn row by row, and full."""
    text = _running_text(drawn)
    for stack in runs(runs(drawn, _is_next_cell), _is_next_row):
        lines = [line for row in stack for line in row]
        has_numbers = sum(bool(tables.NUMBER.fullmatch(line.text)) for line in lines) >= len(stack)
        if len(stack) >= MIN_ROWS and has_numbers and text.isdisjoint(lines) and _is_tabular(lines):
            table = grid.table_of(lines)
            if not table.needs_model and table.shape[1] > 2:
                yield table


def _is_next_cell(before: Line, line: Line) -> bool:
    return before.box.is_level_with(line.box) and before.box.left < line.box.left


def _is_next_row(upper: Sequence[Line], lower: Sequence[Line]) -> bool:
    return len(upper) > 1 < len(lower) and is_beneath(as_one(upper), as_one(lower))


def _running_text(drawn: Sequence[Line]) -> set[Line]:
    """Returns the lines of captions, and of paragraphs that were not drawn beside a cell."""
    phrases = runs(drawn, lambda before, line: is_beside(before, line, WIDEST_SPACE))
    stacks = [
        [line for phrase in stack for line in phrase]
        for stack in runs(phrases, lambda upper, lower: _wraps(as_one(upper), as_one(lower)))
    ]
    text: set[Line] = set()
    for earlier, stack, later in zip([[], *stacks], stacks, [*stacks[1:], []], strict=False):
        box, words = box_of(stack), as_one(stack).text
        is_cell = any(line.box.is_level_with(box) for line in [*earlier[-1:], *later[:1]])
        is_long = len(re.findall(r"[^\W\d]{2,}", words)) >= PROSE_WORDS
        if CAPTION.match(words) or (is_long and not is_cell):
            text.update(stack)
    return text


def _wraps(upper: Line, lower: Line) -> bool:
    is_flush = lower.box.left < upper.box.left + 2 * upper.size
    return word_count(upper.text) >= PROSE_WORDS and is_flush and is_beneath(upper, lower, 1.6)


def _whole_table(seed: Sequence[Line], free: Sequence[Line]) -> list[Line]:
    """Adds the rows that adjoin a table's lines, and takes lone lines off its top and bottom."""
    area = box_of(seed)
    lines = dict.fromkeys(seed)
    levels = levels_of(line for line in free if line.box.shared_width(area) > 0)
    for level in sorted(levels, key=lambda level: -box_of(level).shared_height(area)):
        distance = -box_of(level).shared_height(box_of(lines))
        if (len(level) > 1 or _heads_columns(level[0], area)) and distance < ROW_DISTANCE * level[
            0
        ].size:
            lines |= dict.fromkeys(level)
    levels = levels_of(lines)
    crowded = [index for index, level in enumerate(levels) if len(level) > 1]
    if not crowded:
        return []
    start = crowded[0] - (crowded[0] > 0 and _heads_columns(levels[crowded[0] - 1][0], area))
    end = crowded[-1] + 1
    while end < len(levels) and levels[end][0].text[0].islower():  # A last cell's further lines.
        end += 1
    return [line for level in levels[start:end] for line in level]


def _heads_columns(line: Line, table: Box) -> bool:
    """Returns whether a lone line at a table's top is a header of some columns, and no title."""
    is_off_centre = line.box.centre[0] - table.centre[0] > 2 * line.size
    return is_off_centre and line.box.top < table.top + line.size and word_count(line.text) <= 3


def _is_tabular(lines: Sequence[Line]) -> bool:
    """Returns whether lines are in rows, and are no code, list or numbered headings."""
    rows = [level for level in levels_of(lines) if len(level) > 1]
    is_code = sum(is_monospaced(as_one(row)) for row in rows) > len(rows) / 2
    return not is_code and sum(len(row) > 2 or not _is_marker(row[0].text) for row in rows) > 1


def _is_marker(text: str) -> bool:
    return bool(SECTION_NUMBER.match(f"{text} x")) or not re.search(r"\w", text)
