"""Reads DocTags into blocks. No text is lost to an element that is unknown or not closed, and what
only looks like a tag, such as the <stdio.h> of an #include, stays text.
"""

import re
from collections.abc import Iterator

from glisk.media.boxes import Box
from glisk.media.layer import Span
from glisk.tasks.documents.blocks import Block, Cell, Kind, formula, plain, take_marker, with_math

KINDS = {
    "title": Kind.TITLE,
    "text": Kind.PARAGRAPH,
    "page_header": Kind.HEADER,
    "page_footer": Kind.FOOTER,
    "caption": Kind.CAPTION,
    "footnote": Kind.FOOTNOTE,
}
CHECKBOXES = {"checkbox_selected": "[x]", "checkbox_unselected": "[ ]"}
OTHER_NAMES = "section_header_level_[1-6]|formula|code|(?:un)?ordered_list|otsl|picture|chart"
ELEMENT_NAMES = "|".join([*KINDS, *CHECKBOXES, OTHER_NAMES])
# The text in these becomes paragraphs.
UNWRAPPED_NAMES = (
    "doctag|page_break|paragraph|references?|handwritten_text|form|group|inline|smiles|"
    r"document_index|key_value_region|section_header_level_0|(?:key|value|link)_\d+"
)
CELL_NAMES = "fcel|ecel|lcel|ucel|xcel|ched|rhed|srow"
ELEMENT = re.compile(f"<({ELEMENT_NAMES})>(.*?)</\\1>", re.DOTALL)
TAG = re.compile(rf"</?(?:{ELEMENT_NAMES}|{UNWRAPPED_NAMES}|{CELL_NAMES}|nl|list_item|loc_\d+)>")
TABLE = re.compile(
    f"((?:<otsl>|<(?:{CELL_NAMES})>).*?(?:</otsl>|<nl>(?!<(?:{CELL_NAMES})>)|$))", re.S
)
CELL = re.compile(f"<({CELL_NAMES})>")
ATTACHED = re.compile(r"<(caption|footnote)>(.*?)</\1>", re.DOTALL)
BOX = re.compile(r"<loc_(\d{1,9})>" * 4)
LANGUAGE = re.compile(r"<_([^<>]+)_>")
FIGURE_CLASS = re.compile(r"<([a-z_]+)>(?=<|$)")
GRID = 500  # Locations run from 0 to this.


def parse(doctags: str) -> list[Block]:
    """Returns the blocks, whose boxes are shares of the picture's sides."""
    blocks: list[Block] = []
    end = 0
    for match in ELEMENT.finditer(doctags):
        blocks += _loose_blocks(doctags[end : match.start()])
        blocks += _element(match[1], match[2])
        end = match.end()
    blocks += _loose_blocks(doctags[end:])
    return [block for block in blocks if block.text or block.cells or block.kind is Kind.FIGURE]


def _box(content: str) -> Box | None:
    """Returns an element's box, so that it lies on the picture and is not empty."""
    if not (match := BOX.match(content)):
        return None
    x1, y1, x2, y2 = (min(int(value), GRID) for value in match.groups())
    left, top = min(x1, x2, GRID - 1), min(y1, y2, GRID - 1)
    return Box(left, top, max(x1, x2, left + 1), max(y1, y2, top + 1)).scaled(1 / GRID)


def _text(content: str) -> list[Span]:
    return with_math(TAG.sub("", content).strip())


def _element(name: str, content: str) -> Iterator[Block]:
    box = _box(content)
    if name in KINDS:
        yield Block(KINDS[name], spans=_text(content), box=box)
    elif name in CHECKBOXES:
        yield Block(Kind.LIST_ITEM, spans=_text(content), box=box, marker=CHECKBOXES[name])
    elif name.startswith("section_header"):
        yield Block(Kind.HEADING, spans=_text(content), box=box, level=int(name[-1]))
    elif name == "formula":
        yield formula(TAG.sub("", content), box)
    elif name.endswith("list"):
        yield from _list(content, name == "ordered_list")
    else:
        attached = [block for each in ATTACHED.findall(content) for block in _element(*each)]
        above = [each for each in attached if box and each.box and each.box.top < box.top]
        yield from above
        yield from _float(name, ATTACHED.sub("", content), box)
        yield from (each for each in attached if each not in above)


def _float(name: str, content: str, box: Box | None) -> Iterator[Block]:
    """Yields code, a table, or a figure with any table of its values and any text in it."""
    if name == "code":
        content = re.sub(r"<loc_\d+>", "", content)
        code = plain(Kind.CODE, LANGUAGE.sub("", content, count=1).strip("\n"), box)
        code.label = language[1] if (language := LANGUAGE.match(content)) else ""
        yield code
    elif name == "otsl":
        yield Block(Kind.TABLE, cells=_cells(content), box=box)
    else:
        rest = BOX.sub("", content, count=1)
        label = FIGURE_CLASS.match(rest) if not TAG.match(rest) else None
        yield Block(Kind.FIGURE, box=box, label=label[1] if label else "")
        yield from parse(rest[label.end() :] if label else rest)


def _list(content: str, is_ordered: bool) -> Iterator[Block]:
    before, *items = content.split("<list_item>")
    yield from _paragraphs(before)
    for number, item in enumerate(items, 1):
        block = Block(Kind.LIST_ITEM, spans=_text(item), box=_box(item))
        block.marker = f"{number}." if is_ordered else ""
        take_marker(block)
        yield block


def _cells(otsl: str) -> list[Cell]:
    """Returns a table's cells. In OTSL, lcel widens the one to the left, and ucel the one above."""
    places: dict[tuple[int, int], Cell] = {}
    rows = (CELL.split(row)[1:] for row in otsl.split("<nl>"))
    for top, row in enumerate(filter(None, rows)):
        names = row[::2]
        for left, (name, content) in enumerate(zip(names, row[1::2], strict=True)):
            sides = {"lcel": (top, left - 1), "ucel": (top - 1, left), "xcel": (top - 1, left)}
            cell = places.get(sides.get(name, (top, left)))
            if cell and name == "lcel" and cell.rows.start == top:
                cell.columns = range(cell.columns.start, left + 1)
            elif cell and {*names[cell.columns.start : cell.columns.stop]} <= {"ucel", "xcel"}:
                cell.rows = range(cell.rows.start, top + 1)
            else:
                cell = Cell(range(top, top + 1), range(left, left + 1), is_header=name == "ched")
            cell.spans += _text(content)
            places[top, left] = cell
    return list(dict.fromkeys(places.values()))


def _loose_blocks(text: str) -> Iterator[Block]:
    """Yields blocks for what stands outside any element, or was cut off."""
    if unclosed := re.search("<(code|formula)>", text):
        yield from _loose_blocks(text[: unclosed.start()])
        yield from _element(unclosed[1], text[unclosed.end() :])
        return
    for index, part in enumerate(TABLE.split(text)):
        if index % 2:
            yield from _element("otsl", part.removeprefix("<otsl>"))
        else:
            yield from _list(part, "<ordered_list>" in part)


def _paragraphs(text: str) -> Iterator[Block]:
    text = re.sub(r"</key_\d+>\s*<value_\d+>", " ", text)
    for paragraph in re.split(rf"\n\s*\n|</?(?:{UNWRAPPED_NAMES}|{ELEMENT_NAMES})>", text):
        yield from _element("text", paragraph)
