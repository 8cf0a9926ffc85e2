"""Holds what a model wrote to the page's own characters.

The model's blocks keep their kinds and order. Their words become the layer's, lines that it left
out are put back, and what it made up is dropped, unless it is lettering in a picture.
"""

from collections.abc import Sequence

from glisk.media.layer import Layer, Line, Span, Style
from glisk.tasks.documents.blocks import Block, Kind, passages_of, take_marker
from glisk.tasks.documents.layer import grid, latex, listings, regions, tables
from glisk.tasks.documents.layer.alignment import Alignment, align
from glisk.tasks.documents.layer.arrangement import Arrangement
from glisk.tasks.documents.layer.lines import box_of, levels_of, rows_of, spans_of
from glisk.tasks.documents.layer.pages import BodyText


def page(written: Sequence[Block], layer: Layer, body: BodyText) -> list[Block]:
    """Returns the blocks of a page that the model read whole."""
    alignment = align(list(passages_of(written)), layer.lines)
    arrangement = Arrangement(alignment.lines, body)
    in_figures = [block.box for block in written if block.kind is Kind.FIGURE and block.box]
    outside = [
        line for line in alignment.lines if not any(box.holds(line.box) for box in in_figures)
    ]
    for block in regions.furniture(layer, outside, (), body):
        arrangement.add(block)
    for block in sorted(written, key=lambda block: block.kind is Kind.FIGURE):
        if block.kind is Kind.FIGURE and block.box:
            figure = regions.figure(block.box, arrangement.left(), body)
            figure.label = block.label
            figure.needs_model = _is_lettering(figure, layer)
            arrangement.add(figure)
        elif lines := _lines_of(block, alignment, arrangement.left()):
            arrangement.add(_held_to(block, lines, alignment, body))
        elif _is_lettering(block, layer):
            arrangement.add(block)
    return arrangement.blocks({})


def _lines_of(block: Block, alignment: Alignment, left: Sequence[Line]) -> list[Line]:
    """Returns in reading order a block's own lines, and those in its place that no block has."""
    passages = {block, *block.cells}
    own = {line for line in left if alignment.owners.get(line) in passages}
    area = block.box or (box_of(own) if own else None)
    if area and block.kind in (Kind.TABLE, Kind.FORMULA, Kind.CODE):
        own |= {line for line in left if line not in alignment.owners and area.holds(line.box)}
    return [line for line in alignment.lines if line in own]


def _is_lettering(block: Block, layer: Layer) -> bool:
    """Returns whether a block of which the layer has nothing can have been read in a picture."""
    lettered = [picture.box for picture in layer.pictures if picture.has_lettering]
    return any(block.box is None or box.holds(block.box) for box in lettered)


def _held_to(block: Block, lines: list[Line], alignment: Alignment, body: BodyText) -> Block:
    if block.kind is Kind.TABLE:
        table = block if tables.fill(block, lines, alignment.owners) else grid.table_of(lines)
        tables.write_cells(table, body)
        return table
    if block.kind is Kind.CODE:
        code = listings.code_of(rows_of(line for level in levels_of(lines) for line in level))
        code.label = block.label
        code.lines = lines
        return code
    written = block.text
    block.lines = lines
    block.box = box_of(lines)
    block.spans = spans_of(lines, body)
    if block.kind is Kind.FORMULA:
        take_latex(block, written)
    elif block.kind is Kind.LIST_ITEM:
        block.marker = block.marker if block.marker in ("[x]", "[ ]") else ""
        take_marker(block)
    return block


def take_cells(table: Block, written: Block, body: BodyText) -> None:
    """Gives a table the cells that the model saw in its region, if they fit its lines."""
    alignment = align(written.cells, sorted(table.lines, key=lambda line: line.number))
    if tables.fill(written, alignment.lines, alignment.owners):
        table.cells = written.cells
        tables.write_cells(table, body)


def take_latex(formula: Block, written: str) -> None:
    """Gives a formula the model's LaTeX, if that agrees with its lines."""
    numbers = [line for line in formula.lines if regions.EQUATION_NUMBER.fullmatch(line.text)]
    if latex.agrees(written, _drawn(formula.lines)):
        formula.spans = [Span(written, Style.LATEX)]
    elif latex.agrees(written, _drawn([line for line in formula.lines if line not in numbers])):
        tags = "".join(rf" \qquad {line.text}" for line in numbers)
        formula.spans = [Span(written + tags, Style.LATEX)]


def _drawn(lines: Sequence[Line]) -> str:
    spans = (span for line in lines for word in line.words for span in word.spans)
    return " ".join(
        latex.as_drawn(text) if Style.LATEX in style else text for text, style, _ in spans
    )
