"""Fetches pages' text layers, each with the type in which its document is mostly set."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from glisk.errors import InputError
from glisk.media import files
from glisk.media.layer import Layer, Style, usual_size
from glisk.media.limits import MediaLimits
from glisk.tasks.documents.page import Page
from glisk.utils.interrupts import Interrupt

# A PDF's pages are laid out in fixed groups, so a page's result does not depend on --pages.
GROUP = 16
PROSE_WORDS = 6


class BodyText(NamedTuple):
    size: float
    style: Style  # What is so usual that it marks nothing, as with a typewriter's face.
    compounds: frozenset[str]  # Words that have a hyphen in the middle of a line, in lower case.

    @staticmethod
    def of(layers: Iterable[Layer]) -> "BodyText":
        lines = [line for layer in layers for line in layer.lines]
        if not lines:
            return BodyText(0, Style.PLAIN, frozenset())
        prose = [line for line in lines if len(line.words) >= PROSE_WORDS] or lines
        counts = Counter(style for line in lines for style in Style if line.share(style) > 0.5)
        style = Style(sum(each.value for each, count in counts.items() if count > 0.9 * len(lines)))
        text = " ".join(line.text for line in lines).lower()
        size = usual_size(word for line in prose for word in line.words)
        return BodyText(size, style, frozenset(re.findall(r"\b(?=(\w+-\w+))", text)))


class LayerSource:
    """Gives the layers of pages that are asked for in order, and holds one group at a time."""

    def __init__(self, limits: MediaLimits, interrupt: Interrupt) -> None:
        self._limits = limits
        self._interrupt = interrupt
        self._group: object = None
        self._layers: dict[int, Layer] = {}
        self._body = BodyText.of(())

    def get(self, page: Page) -> tuple[Layer, BodyText]:
        """Returns a PDF page's layer, or raises InputError."""
        first = page.frame - page.frame % GROUP
        if self._group != (page.blob, first):
            self._group = page.blob, first
            try:
                self._fetch(page, range(first, first + GROUP))
            except InputError:  # One page may be at fault, so each is tried alone.
                self._layers = {}
        if page.frame not in self._layers:
            self._fetch(page, [page.frame])
        return self._layers[page.frame], self._body

    def _fetch(self, page: Page, frames: Sequence[int]) -> None:
        self._layers = files.layers(page.blob, frames, self._limits, self._interrupt)
        self._body = BodyText.of(layer for layer in self._layers.values() if not layer.flaw)
