"""Tells files apart by their content, and opens them as pages or as a clip.

`media.video` is imported only where it is needed: FFmpeg costs 20 MB and a tenth of a second.
"""

import contextlib
from collections.abc import Callable, Iterable

from PIL import Image

from glisk.errors import InputError
from glisk.media import image, pdf
from glisk.media.blob import Blob
from glisk.media.clip import ANIMATED, Animation, Clip, Deadline
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.pages import PageRanges

ANY_LENGTH = MediaLimits(pages=1_000_000)


def kind_of(blob: Blob) -> str:
    """Returns "image", which also stands for documents, or "video". Raises for any other file."""
    if not blob.head:
        raise InputError("the file is empty")
    if is_still(blob):
        return "image"
    from glisk.media.video import open_video

    with open_video(blob, "an image, a PDF or a video"):
        return "video"


def is_still(blob: Blob) -> bool:
    """Returns whether the file begins as a picture or a PDF does."""
    return bool(image.format_of(blob.head)) or pdf.is_pdf(blob.head)


def pages_of(blob: Blob, limits: MediaLimits) -> list[int]:
    """Returns the pages of a PDF or a TIFF, each a picture of its own. Other pictures have one."""
    if not _is_pdf(blob):
        return image.pages_of(blob, limits)
    count = pdf.page_count(blob)
    require_at_most(count, limits.pages, "pages")
    if count == 0:
        raise InputError("the PDF has no pages")
    return list(range(count))


def chosen_pages(blob: Blob, ranges: PageRanges | None) -> dict[int, int]:
    """Returns some of `pages_of`, by their numbers from 1. A lone picture is no document."""
    pages = dict(enumerate(pages_of(blob, ANY_LENGTH), 1))
    if ranges is None or (len(pages) == 1 and not _is_pdf(blob)):
        return pages
    return {number: pages[number] for number in ranges.numbers(len(pages))}


def text_layer(blob: Blob, pages: Iterable[int], most: int) -> str:
    """Returns up to `most` characters of the text that a PDF's pages hold, if it can be read."""
    with contextlib.suppress(InputError):
        return pdf.text(blob, pages, most) if _is_pdf(blob) else ""
    return ""


def open_page(blob: Blob, page: int, background: image.Colour, limits: MediaLimits) -> Image.Image:
    return pdf.render(blob, page) if _is_pdf(blob) else image.decode(blob, page, background, limits)


def open_clip(
    blob: Blob, background: image.Colour, limits: MediaLimits, interrupt: Callable[[], None]
) -> Clip:
    deadline = Deadline(limits.decode_seconds, interrupt)
    if image.format_of(blob.head) in ANIMATED:
        return Animation(blob, background, limits, deadline)
    from glisk.media.video import Video

    return Video(blob, limits, deadline)


def _is_pdf(blob: Blob) -> bool:
    return image.format_of(blob.head) is None and pdf.is_pdf(blob.head)
