"""Reads a page from its layer, with liteparse's layout wherever the lines' places bear it out."""

import re
from itertools import pairwise, starmap
from typing import TYPE_CHECKING

from glisk.media.boxes import Box
from glisk.media.layer import Layer, Line
from glisk.tasks.documents.blocks import (
    SENTENCE_END,
    Block,
    Cell,
    Kind,
    passages_of,
    with_math,
)
from glisk.tasks.documents.layer import regions, table_areas, tables
from glisk.tasks.documents.layer.alignment import align
from glisk.tasks.documents.layer.arrangement import Arrangement
from glisk.tasks.documents.layer.lines import is_beneath, is_beside, word_count
from glisk.tasks.documents.layer.listings import is_monospaced
from glisk.tasks.documents.layer.pages import PROSE_WORDS, BodyText

if TYPE_CHECKING:
    from liteparse.types import AnnotationRect, LayoutBlock

KINDS = {"heading": Kind.HEADING, "list_item": Kind.LIST_ITEM, "table": Kind.TABLE}
MAX_INTERRUPTIONS = 1


def read(layer: Layer, body: BodyText) -> list[Block]:
    """Returns a page's blocks. Some may need the model."""
    given = [_block(block, layer.scale) for block in layer.layout]
    alignment = align(list(passages_of(given)), layer.lines)
    page = Arrangement(alignment.lines, body)
    for picture in layer.pictures:
        figure = regions.figure(picture.box, page.left(), body)
        figure.needs_model = picture.has_lettering
        page.add(figure)
    dropped = {line for line in alignment.lines if given and line not in alignment.owners}
    for block in regions.furniture(layer, page.left(), dropped, body):
        page.add(block)
    for table in (block for block in given if block.cells):
        for block in table_areas.tables_in(table, alignment.owners, page.left()):
            tables.write_cells(block, body)
            page.add(block)
    for block in regions.formulas(page.left(), body):
        page.add(block)
    for block in table_areas.missed_tables(page.left()):
        tables.write_cells(block, body)
        page.add(block)
    if _has_mixed_columns(page):
        page.order.sort(key=lambda line: line.number)
    firsts = {alignment.owners.get(line): line.number for line in reversed(alignment.lines)}
    return page.blocks({firsts[block]: block for block in given if block in firsts})


def _box(rect: "AnnotationRect | None", scale: float) -> Box | None:
    if rect is None:
        return None
    return Box(rect.x, rect.y, rect.x + rect.width, rect.y + rect.height).scaled(scale)


def _block(given: "LayoutBlock", scale: float) -> Block:
    box = _box(given.bbox, scale)
    text = re.sub(r"\\([*_])", r"\1", given.text or " ".join(given.lines or ()))
    rows = [given.header, *(given.rows or ())]
    cells = [
        Cell(
            range(top, top + 1),
            range(left, left + 1),
            is_header=row is given.header,
            spans=with_math(cell.text),
            box=_box(cell.bbox, scale) or box,
        )
        for top, row in enumerate(filter(None, rows))
        for left, cell in enumerate(row)
    ]
    return Block(
        KINDS.get(given.kind, Kind.PARAGRAPH),
        spans=with_math(text),
        box=box,
        level=(given.level or 0) // 2,
        marker=given.marker or "",
        cells=cells,
    )


def _runs_on(upper: Line, lower: Line) -> bool:
    is_open = word_count(upper.text) >= PROSE_WORDS and not SENTENCE_END.search(upper.text)
    is_in_margin = upper.text.isdecimal() and is_monospaced(lower) and is_beside(upper, lower, 8)
    return is_in_margin or (is_open and is_beneath(upper, lower, 2))


def _is_across_gutter(before: Line, line: Line) -> bool:
    are_prose = min(word_count(before.text), word_count(line.text)) >= PROSE_WORDS
    return are_prose and before.box.is_level_with(line.box) and abs(line.number - before.number) > 3


def _has_mixed_columns(page: Arrangement) -> bool:
    """Returns whether the reading order interrupts sentences, or runs across two columns."""
    drawn = page.left()
    left = set(drawn)
    following = dict(pairwise(line for line in page.order if line in left))
    interruptions = sum(_runs_on(a, b) and following.get(a) is not b for a, b in pairwise(drawn))
    return interruptions > MAX_INTERRUPTIONS or any(starmap(_is_across_gutter, following.items()))
