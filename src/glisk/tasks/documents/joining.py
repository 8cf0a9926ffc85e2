"""Joins the paragraphs, tables and code that run over a column's or a page's end."""

import re
from collections.abc import Iterable, Iterator, Sequence

from glisk.media.boxes import Box
from glisk.media.layer import Span
from glisk.tasks.documents.blocks import FURNITURE, SENTENCE_END, Block, Kind
from glisk.tasks.documents.layer.lines import UNSPACED_LETTER, joined, word_count
from glisk.tasks.documents.page import Page, PageContent

ASIDE = (*FURNITURE, Kind.FOOTNOTE)
FLOATS = (Kind.FIGURE, Kind.CAPTION, Kind.TABLE)  # These may stand in the middle of a sentence.
TEXT = (Kind.PARAGRAPH, Kind.LIST_ITEM)
MAX_HELD_PAGES = 50
MIN_WORDS, MIN_WORDS_BEFORE_CAPITAL = 3, 20
FOOT = 0.6  # A table or code that ends above this share of its page's height has not run over.


def joined_pages(pages: Iterable[PageContent]) -> Iterator[PageContent]:
    """Passes pages on. A block that runs over is whole on its first page, which waits for that."""
    held: list[PageContent] = []
    tail = None  # The block that may run over.
    for content in pages:
        _join_columns(content.blocks)
        follows = bool(held) and _follows(held[-1].page, content.page)
        head = _continuation(tail, content.blocks) if tail and follows else None
        last = _open_end(content)
        if tail and head:
            _append(tail, head)
            content.blocks.remove(head)
        if not (head and last is head and len(held) < MAX_HELD_PAGES):
            yield from held
            held, tail = [], None if last is head else last
        held.append(content)
        if not tail:
            yield held.pop()
    yield from held


def _follows(before: Page, page: Page) -> bool:
    return before.blob is page.blob and before.number + 1 == page.number


def _open_end(content: PageContent) -> Block | None:
    """Returns a page's last block, if it may go on."""
    body = [block for block in content.blocks if block.kind not in ASIDE]
    if body and body[-1].kind in (Kind.TABLE, Kind.CODE):
        box = body[-1].box
        return body[-1] if box and box.bottom > FOOT * content.size[1] else None
    last = next((block for block in reversed(body) if block.kind not in FLOATS), None)
    return last if last and _is_open(last) else None


def _is_open(block: Block) -> bool:
    is_long = word_count(block.text) >= MIN_WORDS
    return block.kind in TEXT and is_long and not SENTENCE_END.search(block.text)


def _continuation(tail: Block, following: Sequence[Block]) -> Block | None:
    """Returns the one among the following blocks that goes on with an open one."""
    skipped = (*ASIDE, *FLOATS) if tail.kind in TEXT else ASIDE
    head = next((block for block in following if block.kind not in skipped), None)
    if head is None:
        return None
    if tail.kind is Kind.TABLE:
        return head if head.kind is Kind.TABLE and _is_same_table(tail, head) else None
    if tail.kind is Kind.CODE:
        return head if head.kind is Kind.CODE else None
    start = head.text[:1]
    is_cut = word_count(tail.text) >= MIN_WORDS_BEFORE_CAPITAL and re.search(r"[\w,-]$", tail.text)
    goes_on = start.islower() or UNSPACED_LETTER.match(start) or is_cut
    sizes = [block.lines[0].size for block in (tail, head) if block.lines]
    is_alike = len(sizes) < 2 or max(sizes) < 1.08 * min(sizes)
    return head if head.kind is Kind.PARAGRAPH and goes_on and is_alike else None


def join_halves(upper: list[Block], lower: list[Block]) -> None:
    """Joins what was cut in two so that a page could be read in halves, one above the other."""
    if not (upper and lower):
        return
    tail, head = upper[-1], lower[0]
    is_open = tail.kind in (Kind.TABLE, Kind.CODE) or _is_open(tail)
    if is_open and _continuation(tail, [head]):
        _append(tail, lower.pop(0))
        tail.box = tail.box and head.box and Box.around([tail.box, head.box])


def _join_columns(blocks: list[Block]) -> None:
    """Joins a page's text where it goes on at the top of the next column, or after a float."""
    index = 0
    while index < len(blocks):
        tail = blocks[index]
        head = _continuation(tail, blocks[index + 1 :]) if _is_open(tail) else None
        if head and _is_parted(tail, head, blocks[index + 1] is not head):
            _append(tail, head)
            blocks.remove(head)
        else:
            index += 1


def _is_parted(tail: Block, head: Block, has_float_between: bool) -> bool:
    """Returns whether a float or a column's end explains why one text is two blocks."""
    if not (tail.box and head.box):
        return has_float_between and head.text[:1].islower()
    is_in_next_column = tail.box.shared_width(head.box) < 0 and head.box.top < tail.box.bottom
    return is_in_next_column or (has_float_between and head.text[:1].islower())


def _first_row(table: Block) -> list[str]:
    return [cell.text if cell else "" for cell in table.grid()[0]]


def _is_same_table(table: Block, rest: Block) -> bool:
    """Returns whether a table has another's columns, and no header of its own."""
    if table.shape[1] != rest.shape[1] or not rest.cells:
        return False
    has_numbers = any(re.search(r"\d", cell.text) for cell in rest.cells)
    is_data = not has_numbers or re.search(r"\d", "".join(_first_row(rest)))
    return _first_row(rest) == _first_row(table) or bool(is_data)


def _append(tail: Block, head: Block) -> None:
    if tail.kind is Kind.TABLE:
        repeated = max(1, tail.header_rows) if _first_row(head) == _first_row(tail) else 0
        shift = tail.shape[0] - repeated
        for cell in head.cells:
            if cell.rows.start >= repeated:
                cell.rows = range(cell.rows.start + shift, cell.rows.stop + shift)
                cell.is_header = False
                cell.box = None
                tail.cells.append(cell)
    elif tail.kind is Kind.CODE:
        tail.spans = [Span(f"{tail.text}\n{head.text}")]
    else:
        compounds = re.findall(r"\w+-\w+", f"{tail.text} {head.text}".lower())
        tail.spans = joined(tail.spans, head.spans, compounds)
