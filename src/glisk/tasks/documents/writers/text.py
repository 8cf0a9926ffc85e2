"""Plain text. It has no comments, so furniture stays unless it is a page's number or repeats."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import TextIO

from glisk.tasks.documents.blocks import FURNITURE, PAGE_NUMBER, Block, Kind
from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.writers import inline

NEAR = 2  # How many pages away a line is looked for. Left and right pages may have their own.
COUNTED_PAGE = re.compile(r"(?i)\bpage \d+(?: *(?:of|/) *\d+)?")


def write(pages: Iterable[PageContent], file: TextIO, name: str) -> None:
    inline.write_apart(map(_page, _without_repeats(pages)), file)


def _furniture(page: PageContent | None) -> set[str]:
    return {_key(block) for block in page.blocks if block.kind in FURNITURE} if page else set()


def _key(block: Block) -> str:
    return COUNTED_PAGE.sub("", block.text).strip()


def _without_repeats(pages: Iterable[PageContent]) -> Iterator[list[Block]]:
    """Yields each page's blocks. A repeated line with a number, as of an invoice, is kept once."""
    window: deque[PageContent | None] = deque([None] * 2 * NEAR, 2 * NEAR + 1)
    for latest in chain(pages, [None] * NEAR):
        window.append(latest)
        if page := window[NEAR]:
            counts = Counter(key for each in window for key in _furniture(each))
            earlier = {key for index in range(NEAR) for key in _furniture(window[index])}
            repeats = {key for key in counts if counts[key] > 1 and not re.search(r"\d", key)}
            yield [block for block in page.blocks if _stays(block, earlier | repeats)]


def _stays(block: Block, repeats: set[str]) -> bool:
    return block.kind not in FURNITURE or not (
        PAGE_NUMBER.fullmatch(block.text) or _key(block) in repeats
    )


def _page(blocks: Sequence[Block]) -> str:
    runs = groupby(blocks, lambda block: block.kind is Kind.LIST_ITEM)
    texts = (
        ("\n" if is_list else "\n\n").join(filter(None, map(_block, run))) for is_list, run in runs
    )
    return "\n\n".join(filter(None, texts))


def _block(block: Block) -> str:
    if block.kind is Kind.TABLE:
        rows = (
            [inline.plain_text(cell.spans) if cell else "" for cell in row] for row in block.grid()
        )
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if block.kind is Kind.LIST_ITEM:
        return f"{'    ' * block.level}{block.marker or '-'} {inline.plain_text(block.spans)}"
    return block.latex or inline.plain_text(block.spans)
