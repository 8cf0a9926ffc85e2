"""Puts a page together from its layer, so that every line is in just one block."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from glisk.media.layer import Line
from glisk.tasks.documents.blocks import Block, Kind, place_for
from glisk.tasks.documents.layer import prose
from glisk.tasks.documents.layer.pages import BodyText


class Arrangement:
    """Blocks that have taken lines. The lines that are left are running text."""

    def __init__(self, lines: Sequence[Line], body: BodyText) -> None:
        self._body = body
        self._blocks: dict[Line, Block] = {}
        self._without_lines: list[Block] = []
        self.order = list(lines)

    def left(self, lines: Iterable[Line] | None = None) -> list[Line]:
        """Returns those of the lines that no block has, or all such, in the order of drawing."""
        free = (
            line for line in (self.order if lines is None else lines) if line not in self._blocks
        )
        return sorted(free, key=lambda line: line.number)

    def add(self, block: Block) -> None:
        self._blocks |= dict.fromkeys(block.lines, block)
        if block.kind is Kind.FIGURE or not block.lines:
            self._without_lines.append(block)

    def blocks(self, starts: Mapping[int, Block]) -> list[Block]:
        """Returns all blocks in reading order. `starts` are the reader's, by their first lines."""
        leading = prose.usual_pitch(self.left())
        placed = set(self._without_lines)
        order = [line for line in self.order if self._blocks.get(line) not in placed]
        blocks: list[Block] = []
        for block, lines in groupby(order, self._blocks.get):
            if block is None:
                blocks += prose.blocks_of(list(lines), starts, self._body, leading)
            elif block not in placed:
                placed.add(block)
                blocks.append(block)
        for block in self._without_lines:
            blocks.insert(place_for(block.box, blocks), block)
        ranks = {Kind.HEADER: -1, Kind.FOOTER: 1}
        return sorted(blocks, key=lambda block: ranks.get(block.kind, 0))
