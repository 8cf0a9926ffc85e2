"""Reads a file that the page uploads, with what the user chose for it."""

from pydantic import StrictBytes

from glisk.api import bodies
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.media.pages import PageRanges
from glisk.utils.interrupts import Interrupt, never_interrupt


class Upload(bodies.FormBody):
    file: StrictBytes
    name: str = "the file"
    pages: str = ""
    language: str = ""


def chosen_pages(
    blob: Blob, choice: str, limits: MediaLimits, interrupt: Interrupt = never_interrupt
) -> dict[int, int]:
    """Returns `files.chosen_pages` for a choice like 2-5,9. An empty one takes them all."""
    files.require_pages(blob)
    ranges = PageRanges.parse(choice) if choice.strip() else None
    return files.chosen_pages(blob, ranges, limits, interrupt)
