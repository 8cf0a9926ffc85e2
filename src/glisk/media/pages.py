"""A document's pages: their resolution, and a choice of them like 2-5,9."""

import re
from dataclasses import dataclass
from typing import Self

from glisk.errors import InputError
from glisk.media.limits import require_at_most

DOTS_PER_INCH = 200
RANGE = re.compile(r"([0-9]{1,9})(?:(-)([0-9]{1,9})?)?")
OPEN_END = 10**9
MAX_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class PageRanges:
    """A choice of pages, counted from 1. A range may end past a document, but not start there."""

    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, text: object) -> Self:
        require_at_most(len(str(text)), MAX_CHARACTERS, "characters in a choice of pages")
        ranges = []
        for item in str(text).split(","):
            match = RANGE.fullmatch(item.replace(" ", ""))
            if match:
                first, dash, last = match.groups()
                stop = int(last or (OPEN_END if dash else first)) + 1
                ranges.append(range(int(first), stop))
            if not match or not ranges[-1] or ranges[-1].start == 0:
                raise InputError(f"pages count from 1 and look like 2-5,9, not {text!r:.40}")
        return cls(tuple(ranges))

    def numbers(self, count: int) -> list[int]:
        """Returns the chosen pages of a document that has `count`, in order and each once."""
        numbers: list[int] = []
        for pages in sorted(self.ranges, key=lambda pages: pages.start):
            if pages.start > count:
                raise InputError(f"it has no page {pages.start}; its last is {count}")
            first = max(pages.start, numbers[-1] + 1 if numbers else 1)
            numbers += range(first, min(pages.stop, count + 1))
        return numbers
