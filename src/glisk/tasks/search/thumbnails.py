"""The picture that a result stands for."""

from PIL import Image

from glisk.errors import InputError
from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.media.times import TimeRange
from glisk.tasks.search.results import SearchResult
from glisk.utils.interrupts import never_interrupt


def picture_of(
    result: SearchResult, blob: Blob, limits: MediaLimits, enough_side: int | None = None
) -> Image.Image | None:
    """Returns a result's photo, page or first frame, or None for a text file or a recording."""
    if result.line is not None or (kind := files.kind_of(blob, None, limits)) == "audio":
        return None
    if kind == "video":
        during = TimeRange(result.start or 0)
        (frame,) = files.open_excerpt(blob, during, WHITE, limits, never_interrupt).read([0])
        return frame.image
    frame_of = files.chosen_pages(blob, None, limits)
    if (page := result.page or 1) not in frame_of:
        raise InputError(f"it no longer has a page {page}")
    return files.StoredImage(blob, frame_of[page], limits, never_interrupt, enough_side).decode(
        WHITE
    )
