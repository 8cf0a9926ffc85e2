"""A page on its way from a file to the output."""

from dataclasses import dataclass, field
from enum import Enum

from glisk.media.blob import Blob
from glisk.tasks.documents.blocks import Block

NO_SIZE = (500, 500)  # That of a page which could not be read.


@dataclass(frozen=True)
class Page:
    name: str  # The file's, for messages.
    label: str  # The file's name in an output, which others may read.
    number: int  # From 1.
    blob: Blob
    frame: int  # What `files.open_page` calls it.
    fault: str | None = None  # Why the file cannot be read. Then this stands for all its pages.

    def place(self, name: str) -> str:
        return name if self.fault else f"{name}, page {self.number}"


class Way(Enum):
    """How a page was read."""

    LAYER = "text_layer"
    BOTH = "both"  # From its layer, but for some regions.
    MODEL = "model"


@dataclass
class PageContent:
    """What was read on a page, and why that is not all of it, if it is not."""

    page: Page
    blocks: list[Block] = field(default_factory=list)
    way: Way | None = None
    problem: str | None = None
    size: tuple[int, int] = NO_SIZE  # In pixels, when it is upright.
    turn: float = 0  # That sets it upright, in degrees clockwise.
    number: int = 0  # In the output.
