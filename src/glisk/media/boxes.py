"""Rectangles on a page."""

from collections.abc import Iterable
from typing import NamedTuple


class Box(NamedTuple):
    """In pixels from the page's top left corner."""

    left: float
    top: float
    right: float
    bottom: float

    @staticmethod
    def around(boxes: "Iterable[Box]") -> "Box":
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return Box(min(lefts), min(tops), max(rights), max(bottoms))

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of an array that it touches."""
        left, top, right, bottom = (max(0, int(edge)) for edge in self)
        return slice(top, bottom + 1), slice(left, right + 1)

    def holds(self, other: "Box") -> bool:
        """Returns whether the other's centre is inside."""
        x, y = other.centre
        return self.left <= x <= self.right and self.top <= y <= self.bottom

    def shared_width(self, other: "Box") -> float:
        """Returns how far the two overlap from left to right. A gap between them is negative."""
        return min(self.right, other.right) - max(self.left, other.left)

    def shared_height(self, other: "Box") -> float:
        return min(self.bottom, other.bottom) - max(self.top, other.top)

    def is_level_with(self, other: "Box") -> bool:
        return self.shared_height(other) > 0.5 * min(self.height, other.height)

    def meets(self, other: "Box") -> bool:
        return self.shared_width(other) > 0 and self.shared_height(other) > 0

    def within(self, other: "Box") -> "Box":
        """Returns the part that is inside the other, which it must meet."""
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def part(self, shares: "Box") -> "Box":
        """Returns the box whose edges are at these shares of the width and the height."""
        left, right = (self.left + share * self.width for share in shares[::2])
        top, bottom = (self.top + share * self.height for share in shares[1::2])
        return Box(left, top, right, bottom)

    def grown(self, margin: float) -> "Box":
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def scaled(self, factor: float) -> "Box":
        return Box(*(edge * factor for edge in self))

    def moved(self, x: float, y: float) -> "Box":
        return Box(self.left + x, self.top + y, self.right + x, self.bottom + y)
