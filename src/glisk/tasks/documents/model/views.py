"""A page's pixels, and the turned copies and parts of them that a model is shown."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from PIL import Image, ImageDraw

from glisk.media import ink
from glisk.media.boxes import Box

PAGE_SIDE = 2048  # Document models see a page's longer side at about so many pixels.
TILE = 512
SQUEEZE = 0.8  # A part may be shown this much smaller, to save a row or a column of tiles.


def turned(image: Image.Image, degrees: float) -> Image.Image:
    """Returns an image turned clockwise, on white."""
    return image.rotate(-degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")


@dataclass(frozen=True)
class View:
    image: Image.Image
    name: str = ""  # Tells it from the page's other views. The page as it is has none.
    page_side: int | None = None  # For a part: the longer side of its page.

    def turned(self, degrees: float) -> "View":
        if not degrees:
            return self
        return replace(
            self, image=turned(self.image, degrees), name=f"{self.name} turn {degrees:g}"
        )

    def part(self, box: Box, hidden: Iterable[Box] = ()) -> "View":
        """Returns what is in a box, with any `hidden` boxes painted out."""
        left, top, right, bottom = map(round, box.within(self.box))
        image = self.image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        for other in hidden:
            ImageDraw.Draw(image).rectangle(other.moved(-left, -top), "white")
        name = f"{self.name} part {left} {top} {right} {bottom}"
        return View(image, name, self.page_side or max(self.image.size))

    @property
    def box(self) -> Box:
        return Box(0, 0, *self.image.size)

    @cached_property
    def grey(self) -> ink.Grey:
        return ink.surveyed(self.image, self.page_side or max(self.image.size))

    def from_grey(self, box: Box) -> Box:
        return box.scaled(self.image.height / len(self.grey))

    def shown(self) -> tuple[Image.Image, Box]:
        """Returns the picture for a model, and what it covers.

        A part keeps the scale of a whole page, on blank tiles. It has at least two, because
        granite-docling makes up a page's text for a picture of one.
        """
        if self.page_side is None:
            return self.image, self.box
        scale = PAGE_SIDE / self.page_side
        columns, rows = (math.ceil(side * scale * SQUEEZE / TILE) for side in self.image.size)
        size = max(columns, 3 - rows) * TILE, rows * TILE
        scale = min(scale, 0.97 * size[0] / self.image.width, 0.97 * size[1] / self.image.height)
        part = self.image.resize([max(1, round(side * scale)) for side in self.image.size])
        left, top = (size[0] - part.width) // 2, (size[1] - part.height) // 2
        canvas = Image.new("RGB", size, "white")
        canvas.paste(part, (left, top))
        return canvas, Box(0, 0, *size).moved(-left, -top).scaled(1 / scale)
