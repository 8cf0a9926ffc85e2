"""A page's pixels, and the turned copies and parts of them that a model is shown."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from PIL import Image, ImageDraw, ImageEnhance, ImageOps, ImageStat

from glisk.media import ink
from glisk.media.boxes import Box

PAGE_SIDE = 2048  # Document models see a page's longer side at about so many pixels.
TILE = 512
PAGE_MARGIN = 100
LINE_HEIGHT, LINE_LENGTH, SPACE = 32, 1300, 6  # Of ordinary print, at that scale.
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

    def on_page(self) -> tuple[Image.Image, Box]:
        """Returns a part at the top of a blank page, and what that covers.

        granite-docling makes up text for a picture that is no page. Blank tiles cost it little.
        """
        if self.page_side is None:
            return self.image, self.box
        scale = PAGE_SIDE / self.page_side
        is_wide = self.image.width * scale > PAGE_SIDE - TILE
        size = PAGE_SIDE if is_wide else PAGE_SIDE - TILE, PAGE_SIDE
        return self._placed(size, scale, PAGE_MARGIN)

    def on_tiles(self) -> tuple[Image.Image, Box]:
        """Returns a part at a page's scale, on as few tiles as will do but two, and their box."""
        scale = PAGE_SIDE / (self.page_side or max(self.image.size))
        columns, rows = (math.ceil(side * scale * SQUEEZE / TILE) for side in self.image.size)
        return self._placed((max(columns, 3 - rows) * TILE, rows * TILE), scale, TILE)

    def _placed(self, size: tuple[int, int], scale: float, margin: int) -> tuple[Image.Image, Box]:
        """Puts it on white, in the middle, or no further than `margin` from the top left."""
        scale = min(scale, 0.97 * size[0] / self.image.width, 0.97 * size[1] / self.image.height)
        part = self.image.resize([max(1, round(side * scale)) for side in self.image.size])
        left, top = (min(margin, (a - b) // 2) for a, b in zip(size, part.size, strict=True))
        canvas = Image.new("RGB", size, "white")
        canvas.paste(part, (left, top))
        return canvas, Box(0, 0, *size).moved(-left, -top).scaled(1 / scale)

    def lettering(self) -> "View | None":
        """Returns its lines of text alone, black on white, and set as paragraphs of one size."""
        lines = ink.lettering(self.grey)
        if ink.length_of(lines) < ink.MIN_LETTERING:
            return None
        sheet = Image.new("L", (LINE_LENGTH, 3 * LINE_HEIGHT * len(lines)), "white")
        top = 0
        for paragraph in ink.passages(lines, 1.2):
            left = 0
            for line in _in_order(paragraph):
                strip = _as_print(self.part(self.from_grey(line.grown(1.5))).image)
                if left + strip.width > LINE_LENGTH:
                    left, top = 0, top + LINE_HEIGHT + SPACE // 2
                sheet.paste(strip, (left, top))
                left += strip.width + SPACE
            top += 2 * LINE_HEIGHT
        return View(sheet.crop((0, 0, sheet.width, top)), f"{self.name} lettering", PAGE_SIDE)


def _in_order(lines: Iterable[Box]) -> list[Box]:
    boxes = sorted(lines, key=lambda box: box.top)
    return sorted(boxes, key=lambda box: (next(filter(box.is_level_with, boxes)).top, box.left))


def _as_print(line: Image.Image) -> Image.Image:
    grey = ImageOps.contain(ImageOps.autocontrast(line.convert("L")), (LINE_LENGTH, LINE_HEIGHT))
    dark = ImageOps.invert(grey) if ImageStat.Stat(grey).median[0] < 128 else grey
    return ImageEnhance.Brightness(dark).enhance(270 / ImageStat.Stat(dark).median[0])
