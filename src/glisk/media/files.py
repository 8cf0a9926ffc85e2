"""Tells files apart by their content, and opens them as pages or as a clip."""

from collections.abc import Callable

from PIL import Image

from glisk.errors import InputError
from glisk.media import image, pdf
from glisk.media.blob import Blob
from glisk.media.clip import ANIMATED, Animation, Clip, Watch
from glisk.media.limits import MediaLimits, require_at_most

VIDEO_STARTS = (
    b"\x1aE\xdf\xa3",
    b"FLV",
    b"OggS",
    b"0&\xb2u",
    b"DKIF",
    b"\0\0\1",
    b"\0\0\0\1",
    b"YUV4",
)
QUICKTIME_ATOMS = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")


def _is_pdf(blob: Blob) -> bool:
    return image.format_of(blob.head) is None and pdf.is_pdf(blob.head)


def kind_of(blob: Blob) -> str:
    """ "video", or else "image", which also stands for documents and for anything unknown."""
    head = blob.head
    transport = any(head[first::size][:4] == b"GGGG" for first, size in ((0, 188), (4, 192)))
    video = head.startswith(VIDEO_STARTS) or head[4:8] in QUICKTIME_ATOMS or head[8:12] == b"AVI "
    return "video" if (video or transport) and image.format_of(head) is None else "image"


def pages_of(blob: Blob, limits: MediaLimits) -> list[int]:
    """Each page of a PDF or a TIFF is a picture of its own."""
    if not _is_pdf(blob):
        return image.pages_of(blob, limits)
    count = pdf.page_count(blob)
    require_at_most(count, limits.pages, "pages")
    if count == 0:
        raise InputError("the PDF has no pages")
    return list(range(count))


def open_page(blob: Blob, page: int, background: image.Colour, limits: MediaLimits) -> Image.Image:
    return pdf.render(blob, page) if _is_pdf(blob) else image.decode(blob, page, background, limits)


def open_clip(
    blob: Blob, background: image.Colour, limits: MediaLimits, interrupt: Callable[[], None]
) -> Clip:
    watch = Watch(limits, interrupt)
    if image.format_of(blob.head) in ANIMATED:
        return Animation(blob, background, limits, watch)
    from glisk.media.video import Video  # FFmpeg costs 20 MB and a tenth of a second to load.

    return Video(blob, limits, watch)
