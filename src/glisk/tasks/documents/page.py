"""A page on its way from a file to the output."""

from dataclasses import dataclass
from typing import NamedTuple

from glisk.media.blob import Blob


@dataclass(frozen=True)
class Page:
    name: str  # The file's, as the user knows it.
    number: int  # From 1.
    blob: Blob
    frame: int  # What `files.open_page` calls it.
    fault: str | None = None  # Why the file cannot be read. Then this stands for all its pages.

    @property
    def place(self) -> str:
        return self.name if self.fault else f"{self.name}, page {self.number}"


class PageText(NamedTuple):
    """What the model wrote for a page, and why that is not all of it, if it is not."""

    text: str
    problem: str | None = None
