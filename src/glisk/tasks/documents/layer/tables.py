"""Fills a reader's table with the layer's lines, if their places bear its cells out."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

from glisk.media.boxes import Box
from glisk.media.layer import Line
from glisk.tasks.documents.blocks import Block, Cell, Passage
from glisk.tasks.documents.layer.lines import box_of, levels_of, pitch, rows_of, spans_of
from glisk.tasks.documents.layer.pages import BodyText

NUMBER = re.compile(r"\W*\d[\d\W]*")
# In units of the type's size.
MAX_GAP_IN_CELL = 1.5
MAX_PITCH_IN_CELL = 1.7


def fill(table: Block, lines: Sequence[Line], owners: Mapping[Line, Passage]) -> bool:
    """Gives each cell its lines. Returns whether all found a cell, and these form a grid."""
    table.lines = list(lines)
    cells = set(table.cells)
    for cell in cells:
        cell.lines = []
    for line in lines:
        if (owner := owners.get(line)) in cells:
            owner.lines.append(line)
    rows = _bands([cell for cell in cells if len(cell.rows) == 1], "rows")
    columns = _bands([cell for cell in cells if len(cell.columns) == 1], "columns")
    grid = table.grid()
    for line in lines:
        if owners.get(line) not in cells:  # It was misread, or left out.
            row = [at for at, band in rows.items() if band.is_level_with(line.box)]
            column = [at for at, band in columns.items() if band.shared_width(line.box) > 0]
            if not (len(row) == len(column) == 1 and (place := grid[row[0]][column[0]])):
                return False
            place.lines = [each for level in levels_of([*place.lines, line]) for each in level]
    return _is_grid(rows, columns) and all(_is_one_cell(cell, rows, columns) for cell in cells)


def _bands(cells: Sequence[Cell], axis: str) -> dict[int, Box]:
    """Returns the box around the lines of each row or column that has any, in order."""
    lines: dict[int, list[Line]] = {}
    for cell in cells:
        lines.setdefault(getattr(cell, axis).start, []).extend(cell.lines)
    return {index: box_of(lines[index]) for index in sorted(lines) if lines[index]}


def _is_grid(rows: Mapping[int, Box], columns: Mapping[int, Box]) -> bool:
    return (
        len(rows) > 1
        and len(columns) > 1
        and all(a.top < b.top and not a.is_level_with(b) for a, b in pairwise(rows.values()))
        and all(a.shared_width(b) <= 0 for a, b in combinations(columns.values(), 2))
    )


def _is_one_cell(cell: Cell, rows: Mapping[int, Box], columns: Mapping[int, Box]) -> bool:
    """Returns whether a cell's lines are neither those of several cells, nor another cell's."""
    for before, line in pairwise(cell.lines):
        is_apart = before.box.shared_width(line.box) < -MAX_GAP_IN_CELL * line.size
        if before.box.is_level_with(line.box) and is_apart and re.search(r"\w", before.text):
            return False
    for upper, lower in pairwise(rows_of(cell.lines)):
        are_numbers = NUMBER.fullmatch(upper.text) and NUMBER.fullmatch(lower.text)
        if are_numbers or not 0 < pitch(upper, lower) < MAX_PITCH_IN_CELL:
            return False
    others = [band for at, band in columns.items() if at not in cell.columns]
    other_rows = [band for at, band in rows.items() if at not in cell.rows]
    return not any(
        any(band.left < line.box.centre[0] < band.right for band in others)
        or any(band.top < line.box.centre[1] < band.bottom for band in other_rows)
        for line in cell.lines
    )


def write_cells(table: Block, body: BodyText) -> None:
    """Makes each cell's text that of its lines."""
    table.box = box_of(table.lines)
    for cell in table.cells:
        cell.spans = spans_of(cell.lines, body)
        cell.box = box_of(cell.lines) if cell.lines else None
