"""Makes a table of lines by their places alone, for when no reader's cells fit them."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from glisk.media.layer import Line
from glisk.tasks.documents.blocks import Block, Cell, Kind
from glisk.tasks.documents.layer.lines import box_of, is_beneath, is_beside, runs, word_count
from glisk.tasks.documents.layer.tables import MAX_PITCH_IN_CELL, NUMBER

Interval: TypeAlias = tuple[float, float]

MAX_HEADER_ROWS = 3
MAX_HALF_ROW = 2.2  # The step between the rows around one, in units of the type's size.
MIN_FILLED = 0.7  # The share of a table's places. With fewer, its rows and columns are a guess.


def table_of(lines: Sequence[Line]) -> Block:
    """Returns the table, which needs the model unless its grid is evident."""
    groups = runs(sorted(lines, key=lambda line: line.number), _goes_on)
    boxes = [box_of(group) for group in groups]
    # Lines that only touch are not in one row.
    margins = [group[0].size / 10 for group in groups]
    rows = _ranges([(b.top + m, b.bottom - m) for b, m in zip(boxes, margins, strict=True)])
    columns = _ranges([(box.left, box.right) for box in boxes])
    cells = [
        Cell(row, column, lines=group, box=box)
        for group, box, row, column in zip(groups, boxes, rows, columns, strict=True)
    ]
    table = Block(Kind.TABLE, cells=_without_collisions(cells), lines=list(lines))
    _remove_half_rows(table)
    _spread_between_rows(table)
    _remove_lone_columns(table)
    _join_split_columns(table)
    with_header(table)
    for cell in table.cells:
        if cell.rows.stop < table.header_rows or len(cell.columns) > 1:
            _widen(cell, table.grid()[cell.rows.start])
    grid = table.grid()
    filled = sum(cell is not None for row in grid for cell in row)
    table.needs_model = filled < MIN_FILLED * len(grid) * len(grid[0])
    return table


def _goes_on(before: Line, line: Line) -> bool:
    """Returns whether a line goes on with a cell's text, or is the amount after its currency."""
    if before.box.is_level_with(line.box):
        is_spaced_out = is_beside(before, line, 1.2)
        is_prose = word_count(before.text) > 2 and line.text[0].islower()
        return bool(re.fullmatch("[$£€¥•]", before.text)) or (is_spaced_out and is_prose)
    is_wrapped = line.text[0].islower() or word_count(before.text) > 2
    is_under = is_beneath(before, line, MAX_PITCH_IN_CELL) and before.box.shared_width(line.box) > 0
    return is_wrapped and is_under


def _ranges(intervals: Sequence[Interval]) -> list[range]:
    """Finds the fewest bands that meet all intervals, and returns those that each one meets."""
    bands: list[Interval] = []
    for start, end in sorted(intervals, key=lambda interval: interval[1]):
        if bands and start < bands[-1][1]:
            bands[-1] = max(start, bands[-1][0]), bands[-1][1]
        else:
            bands.append((start, end))
    ranges = []
    for start, end in intervals:
        met = [index for index, (low, high) in enumerate(bands) if start <= high and low <= end]
        ranges.append(range(met[0], met[-1] + 1))
    return ranges


def _without_collisions(cells: Iterable[Cell]) -> list[Cell]:
    """Gives the lines of a cell to any earlier one that has one of its places."""
    kept = []
    places: dict[tuple[int, int], Cell] = {}
    for cell in sorted(cells, key=lambda cell: (cell.rows.start, cell.columns.start)):
        own = [(row, column) for row in cell.rows for column in cell.columns]
        if earlier := next((places[place] for place in own if place in places), None):
            earlier.lines += cell.lines
        else:
            places |= dict.fromkeys(own, cell)
            kept.append(cell)
    return kept


def _middle(table: Block, row: int) -> float:
    own = [cell.box.centre[1] for cell in table.cells if cell.box and row in cell.rows]
    return statistics.median(own or [0])


def _remove_half_rows(table: Block) -> None:
    """Removes a row whose cells only stand between two others, which have gaps there."""
    for row in reversed(range(1, table.shape[0] - 1)):
        columns = zip(*table.grid()[row - 1 : row + 2], strict=True)
        if any(own and (above or below) for above, own, below in columns):
            continue
        if _middle(table, row + 1) - _middle(table, row - 1) < MAX_HALF_ROW * table.lines[0].size:
            for cell in table.cells:
                start, stop = cell.rows.start, cell.rows.stop
                cell.rows = range(start - (start >= row), stop - (stop > row + 1))


def _spread_between_rows(table: Block) -> None:
    """Spreads a cell over a gap above or below it, if it stands halfway there."""
    grid = table.grid()
    middles = [_middle(table, row) for row in range(len(grid))]
    for cell in table.cells:
        row = cell.rows.start
        for other in (row - 1, row + 1):
            if not (cell.box and len(cell.rows) == 1 and 0 <= other < len(grid)):
                continue
            way = middles[other] - middles[row]
            is_halfway = way and (cell.box.centre[1] - middles[row]) / way > 0.35
            if is_halfway and not any(grid[other][at] for at in cell.columns):
                cell.rows = range(min(row, other), max(row, other) + 1)
                grid[other][cell.columns.start : cell.columns.stop] = [cell] * len(cell.columns)


def _remove_lone_columns(table: Block) -> None:
    """Moves a cell that is alone in its column, beside a gap, over the gaps on each side."""
    rows, _ = table.shape
    for column in reversed(range(table.shape[1])):
        own = [cell for cell in table.cells if column in cell.columns]
        if rows < 3 or len(own) != 1 or len(own[0].columns) != 1:
            continue
        (cell,) = own
        row = table.grid()[cell.rows.start]
        gaps = [at for at in (column - 1, column + 1) if 0 <= at < len(row) and not row[at]]
        if gaps:
            cell.columns = range(min(*gaps, column), max(*gaps, column) + 1)
            _join_to_previous(table, column if column - 1 in gaps else column + 1)


def _join_split_columns(table: Block) -> None:
    """Joins columns of which no row has both, as when numbers are right of their header."""
    for column in reversed(range(1, table.shape[1])):
        pairs = (row[column - 1 : column + 1] for row in table.grid())
        if not any(left and right and left is not right for left, right in pairs):
            _join_to_previous(table, column)


def _join_to_previous(table: Block, column: int) -> None:
    for cell in table.cells:
        start, stop = cell.columns.start, cell.columns.stop
        cell.columns = range(start - (start >= column), stop - (stop > column))


def with_header(table: Block) -> Block:
    """Marks a table's first rows as headers: those above its first number, if they look it."""
    values = [cell for cell in table.cells if cell.lines and _is_value(cell.lines[0].text)]
    count = min((cell.rows.start for cell in values), default=1)
    first, *others = table.grid()[:count] or [[]]
    is_whole = all(
        cell and cell.lines and len(cell.columns) == len(cell.rows) == 1 for cell in first[1:]
    )
    are_units = all(_is_unit(cell) for row in others for cell in row[1:])
    if count > MAX_HEADER_ROWS or (is_whole and not are_units):
        count = 1
    for cell in table.cells:
        cell.is_header = cell.rows.start < count
    return table


def _is_unit(cell: Cell | None) -> bool:
    return not (cell and cell.lines) or cell.lines[0].text[0] in "(["


def _is_value(text: str) -> bool:
    return bool(NUMBER.fullmatch(text)) and not re.fullmatch(r"\(.*\)|(19|20)\d\d", text)


def _widen(cell: Cell, row: Sequence[Cell | None]) -> None:
    """Spreads a cell over the gaps on both its sides."""
    start, stop = cell.columns.start, cell.columns.stop
    while start > 0 and stop < len(row) and not (row[start - 1] or row[stop]):
        start, stop = start - 1, stop + 1
    cell.columns = range(start, stop)
