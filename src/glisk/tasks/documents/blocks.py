"""What a page is made of, whichever way it was read."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from glisk.media.boxes import Box
from glisk.media.layer import Line, Span, Style, text_of

BULLET = re.compile(r"[-*·•‣⁃∙■□▪▫►○●◦✓➢–\ufffd]")  # noqa: RUF001
ENUMERATOR = re.compile(r"\(?(?:\d{1,3}|[a-z]|[ivx]{2,4})\)|(?:\d{1,3}|[a-z])\.|\[\d{1,3}\]")
SECTION_NUMBER = re.compile(r"(?:\d{1,2}(?:\.\d{1,2})*\.?|[IVX]{1,5}\.|[A-Z](?:\.\d+)*\.)(?= \S)")
PAGE_NUMBER = re.compile(
    r"(?i)[-–— ]*(?:(?:page|p\.|seite|página) *)?(?:\d{1,3}|x{0,3}(?:i[vx]|v?i{1,3}|v|x))"  # noqa: RUF001
    r"(?: *(?:/|of|von|de|sur) *\d{1,4})?[-–— ]*"  # noqa: RUF001
)
CAPTION = re.compile(r"(?i:fig(?:ure|\.)|table|listing) ?[\dIVX]+(?:[-.]\d+)*(?:[.:]|$)")
# Pandoc's rule, by which "$5 or $6" is no formula.
INLINE_MATH = re.compile(r"\$(?![\s$])([^$]*[^\s$\\])\$(?!\d)")
SENTENCE_END = re.compile(r"[.!?:。！？：][\"'’”)\]」]*$")  # noqa: RUF001


class Kind(Enum):
    TITLE = auto()
    HEADING = auto()
    PARAGRAPH = auto()
    LIST_ITEM = auto()
    CAPTION = auto()
    FOOTNOTE = auto()
    CODE = auto()
    FORMULA = auto()
    TABLE = auto()
    FIGURE = auto()  # Its text is its labels.
    HEADER = auto()
    FOOTER = auto()
    NOTE = auto()  # Says that the page is incomplete.


FURNITURE = (Kind.HEADER, Kind.FOOTER)


@dataclass(eq=False, kw_only=True)
class Passage:
    spans: list[Span] = field(default_factory=list)
    box: Box | None = None
    lines: list[Line] = field(default_factory=list)  # Those of the text layer that it stands for.

    @property
    def text(self) -> str:
        return text_of(self.spans)


@dataclass(eq=False)
class Cell(Passage):
    rows: range
    columns: range
    is_header: bool = False


@dataclass(eq=False)
class Block(Passage):
    kind: Kind
    level: int = 0  # A heading's, from 1 below the title. For a list's item, how deep it is nested.
    marker: str = ""  # An item's number as printed, or "[x]" or "[ ]". A bullet is none.
    label: str = ""  # The language of code, or the class of a figure.
    cells: list[Cell] = field(default_factory=list)
    is_html: bool = False  # Whether the model wrote this table in HTML.
    needs_model: bool = False  # Whether the text layer leaves it in doubt.
    image: str = ""  # Where a figure is saved, from its document's folder.

    @property
    def latex(self) -> str:
        """A formula's LaTeX. It has none if only the layer's characters are known."""
        is_latex = self.kind is Kind.FORMULA and [span.style for span in self.spans] == [
            Style.LATEX
        ]
        return self.text if is_latex else ""

    @property
    def shape(self) -> tuple[int, int]:
        """A table's numbers of rows and of columns."""
        rows = max((cell.rows.stop for cell in self.cells), default=0)
        return rows, max((cell.columns.stop for cell in self.cells), default=0)

    def grid(self) -> list[list[Cell | None]]:
        """Returns the cell at each place of a table."""
        rows, columns = self.shape
        grid: list[list[Cell | None]] = [[None] * columns for _ in range(rows)]
        for cell in self.cells:
            for row in cell.rows:
                grid[row][cell.columns.start : cell.columns.stop] = [cell] * len(cell.columns)
        return grid

    @property
    def header_rows(self) -> int:
        """How many of a table's first rows have only headers."""
        filled = (cell for cell in self.cells if cell.text or cell.lines)
        starts = [cell.rows.start for cell in filled if not cell.is_header]
        return min(starts, default=min(1, self.shape[0]))


def passages_of(blocks: Sequence[Block]) -> Iterator[Passage]:
    for block in blocks:
        yield from block.cells
        if not block.cells:
            yield block


def place_for(box: Box | None, blocks: Sequence[Block]) -> int:
    """Returns the index of the block that is next beneath a box, or else that of the footers."""
    beneath = [
        (other.box.top, index)
        for index, other in enumerate(blocks)
        if box and other.box and other.box.top > box.centre[1] and other.box.shared_width(box) > 0
    ]
    if box and all(each.box and each.box.top > box.centre[1] for each in blocks):
        return 0
    return min(beneath)[1] if beneath else sum(each.kind is not Kind.FOOTER for each in blocks)


def plain(kind: Kind, text: str, box: Box | None = None) -> Block:
    return Block(kind, spans=[Span(text)], box=box)


def formula(latex: str, box: Box | None = None) -> Block:
    return Block(Kind.FORMULA, spans=[Span(latex.strip(), Style.LATEX)], box=box)


def with_math(text: str) -> list[Span]:
    """Returns the spans of plain text that has formulas between dollar signs."""
    parts = enumerate(INLINE_MATH.split(text))
    return [Span(part, Style.LATEX if index % 2 else Style.PLAIN) for index, part in parts if part]


def take_marker(item: Block) -> None:
    """Moves the bullet or number with which an item's text starts to its marker."""
    first = item.text.partition(" ")[0]
    if ENUMERATOR.fullmatch(first):
        item.marker = first
    elif not BULLET.fullmatch(first):
        return
    length = len(first) + 1
    while item.spans and length >= len(item.spans[0].text):
        length -= len(item.spans.pop(0).text)
    if item.spans:
        item.spans[0] = item.spans[0]._replace(text=item.spans[0].text[length:])
