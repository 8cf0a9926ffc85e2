"""Tells files apart by their content, and opens them as images, pages, video or audio.

Decoders are imported only where they are needed: FFmpeg alone costs 20 MB and a tenth of a second.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from PIL import Image

from glisk.errors import InputError, LimitError
from glisk.media import bands
from glisk.media.appearance import Colour
from glisk.media.audio import Audio
from glisk.media.blob import Blob
from glisk.media.decoders import image as image_decoder
from glisk.media.decoders import jpeg
from glisk.media.formats import ANIMATED, OFFICE, format_of
from glisk.media.layer import Layer
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.pages import PageRanges
from glisk.media.stored_audio import StoredAudio
from glisk.media.times import ALL_TIME, TimeRange
from glisk.media.video import FrameIndex, StoredVideo, Video, VideoExcerpt
from glisk.media.workers import (
    DOCUMENT_WORKERS,
    IMAGE_WORKERS,
    VIDEO_WORKERS,
    page_job_limits,
    video_job_limits,
)
from glisk.utils.interrupts import Interrupt, never_interrupt
from glisk.utils.lru import LruCache
from glisk.utils.workers.pool import WorkerPool

DEFAULT_LIMITS = MediaLimits()
MAX_CHOSEN_PAGES = 1_000_000
TEXT_PAGES = 50  # In one job.
STILL_FORMATS = "JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC or PDF"
INDEX_BYTES = 128 << 20  # An hour's takes about 2 MB, or 6 MB if every frame is a key frame.

_INDEXES: LruCache[FrameIndex] = LruCache(INDEX_BYTES)


def kind_of(
    blob: Blob,
    stated: str | None = None,
    limits: MediaLimits = DEFAULT_LIMITS,
    interrupt: Interrupt = never_interrupt,
) -> str:
    """Returns "image", which also stands for documents, "video" or "audio", or else raises.

    The stated kind counts only where a file can be either, as a GIF or a video with audio can.
    """
    name = format_of(blob.head)
    if stated == "audio":
        return "audio"
    if stated == "video" and name in (None, "JPEG", *ANIMATED):
        return "video"
    if name is not None:
        return "video" if _is_motion_jpeg(blob, limits, interrupt) else "image"
    if not blob.head:
        raise InputError("the file is empty")
    from glisk.media.decoders import container

    return VIDEO_WORKERS.call(video_job_limits(limits, interrupt), container.kind_of, blob)


def is_still(blob: Blob) -> bool:
    """Returns whether the file begins as an image or a PDF does."""
    return format_of(blob.head) is not None


def is_clip(blob: Blob) -> bool:
    """Returns whether the file is a video. One that cannot be read is not."""
    with contextlib.suppress(InputError):
        return not is_still(blob) and kind_of(blob) == "video"
    return False


def require_pages(blob: Blob) -> None:
    """Raises unless the file is a PDF or a picture."""
    if OFFICE.match(blob.head):
        raise InputError(
            "it is an Office file; export it as a PDF, or run: soffice --convert-to pdf FILE"
        )
    if not is_still(blob):
        raise InputError("it is no PDF or picture" if blob.head else "the file is empty")


def is_pdf(blob: Blob) -> bool:
    return format_of(blob.head) == "PDF"


def pages_of(blob: Blob, limits: MediaLimits, interrupt: Interrupt = never_interrupt) -> list[int]:
    """Returns the pages of a PDF or a TIFF, each an image of its own. Other images have one."""
    return _pages(blob, limits.pages, limits, interrupt)


def chosen_pages(
    blob: Blob,
    ranges: PageRanges | None,
    limits: MediaLimits = DEFAULT_LIMITS,
    interrupt: Interrupt = never_interrupt,
) -> dict[int, int]:
    """Returns some of `pages_of`, by their numbers from 1. A lone image ignores `ranges`."""
    pages = dict(enumerate(_pages(blob, MAX_CHOSEN_PAGES, limits, interrupt), 1))
    if ranges is None or (len(pages) == 1 and not is_pdf(blob)):
        return pages
    return {number: pages[number] for number in ranges.numbers(len(pages))}


def text_layer(
    blob: Blob,
    pages: Sequence[int],
    limit: int,
    limits: MediaLimits = DEFAULT_LIMITS,
    interrupt: Interrupt = never_interrupt,
) -> str:
    """Returns up to `limit` characters of the text that a PDF's pages hold, if it can be read."""
    with contextlib.suppress(InputError):
        if is_pdf(blob):
            from glisk.media.decoders import pdf

            job_limits = page_job_limits(blob, limits, interrupt)
            return DOCUMENT_WORKERS.call(job_limits, pdf.text, blob, list(pages), limit)
    return ""


def page_texts(
    blob: Blob, pages: Sequence[int], limits: MediaLimits, interrupt: Interrupt = never_interrupt
) -> Iterator[str]:
    """Yields the text that each of these pages of a PDF holds."""
    from glisk.media.decoders import pdf

    for start in range(0, len(pages), TEXT_PAGES):
        job_limits = page_job_limits(blob, limits, interrupt)
        some = list(pages[start : start + TEXT_PAGES])
        yield from DOCUMENT_WORKERS.call(job_limits, pdf.page_texts, blob, some)


def layers(
    blob: Blob, pages: Sequence[int], limits: MediaLimits, interrupt: Interrupt
) -> dict[int, Layer]:
    """Returns the text layers of a PDF's pages. It needs the `documents` extra."""
    from glisk.media.decoders import pdf_layer

    job_limits = page_job_limits(blob, limits, interrupt)
    return DOCUMENT_WORKERS.call(job_limits, pdf_layer.layers, blob, pages)


class StoredImage:
    """An image or a page whose header has been read, and is within the limits.

    With `enough_side`, a JPEG is decoded at a half, a quarter or an eighth if its sides keep that.
    """

    def __init__(
        self,
        blob: Blob,
        page: int,
        limits: MediaLimits,
        interrupt: Interrupt,
        enough_side: int | None = None,
    ) -> None:
        if not is_still(blob):
            cause = "it is not an image in a known format" if blob.head else "the file is empty"
            raise InputError(f"{cause} ({STILL_FORMATS} is needed)")
        self._blob = blob
        self._page = page
        self._workers = DOCUMENT_WORKERS if is_pdf(blob) else IMAGE_WORKERS
        read_header = image_decoder.header
        self._decode: Callable[..., bands.Parts] = partial(
            image_decoder.decode, enough_side=enough_side
        )
        if is_pdf(blob):
            from glisk.media.decoders import pdf

            read_header, self._decode = pdf.header, pdf.decode
        job_limits = page_job_limits(blob, limits, interrupt)
        header = self._workers.call(job_limits, read_header, blob, page)
        if not is_pdf(blob):
            require_at_most(header.pixels, limits.pixels, "pixels")
        if not header.pixels:
            raise InputError("the image has no pixels")
        self.size = header.shown_size
        self.peak_bytes = header.peak_bytes
        self._job_limits = page_job_limits(blob, limits, interrupt, header.pixels, self.peak_bytes)

    def decode(self, background: Colour) -> Image.Image:
        decode = partial(self._decode, background=background)
        with self._workers.stream(self._job_limits, decode, self._blob, self._page) as parts:
            ((band_header, image),) = bands.join(parts)
        return band_header.transform.apply(image)


def open_page(blob: Blob, page: int, background: Colour, limits: MediaLimits) -> Image.Image:
    return StoredImage(blob, page, limits, never_interrupt).decode(background)


def open_excerpt(
    blob: Blob,
    during: TimeRange,
    background: Colour,
    limits: MediaLimits,
    interrupt: Interrupt,
    workers: WorkerPool = VIDEO_WORKERS,
) -> Video:
    """Opens a part of a video, and reads as little of the rest as its format allows."""
    return VideoExcerpt(open_video(blob, background, limits, interrupt, during, workers), during)


def has_audio(blob: Blob, limits: MediaLimits, interrupt: Interrupt = never_interrupt) -> bool:
    if is_still(blob):
        return False
    from glisk.media.decoders import audio

    return VIDEO_WORKERS.call(video_job_limits(limits, interrupt), audio.has_track, blob)


def open_audio(blob: Blob, limits: MediaLimits, interrupt: Interrupt = never_interrupt) -> Audio:
    """Decodes a recording, or a video's audio track."""
    if (audio := audio_during(blob, ALL_TIME, limits, interrupt)) is None:
        raise InputError("the recording is empty")
    return audio


def audio_during(
    blob: Blob, during: TimeRange, limits: MediaLimits, interrupt: Interrupt = never_interrupt
) -> Audio | None:
    """Decodes a part of a recording or an audio track. Returns None if that ends before it."""
    return StoredAudio(blob, during, limits, interrupt).decode()


def open_video(
    blob: Blob,
    background: Colour,
    limits: MediaLimits,
    interrupt: Interrupt,
    during: TimeRange = ALL_TIME,
    workers: WorkerPool = VIDEO_WORKERS,
) -> Video:
    """Indexes a video. Frames outside `during` may be left out."""
    job_limits = video_job_limits(limits, interrupt)
    if is_still(blob) and not _is_motion_jpeg(blob, limits, interrupt):
        from glisk.media.decoders import animation

        index: FrameIndex = workers.call(job_limits, animation.index, blob, limits)
    else:
        from glisk.media.decoders import video_index

        def make(part: TimeRange) -> FrameIndex:
            return workers.call(job_limits, video_index.index, blob, limits, part)

        index = _cached_index(blob, during, limits, make)
    return StoredVideo(blob, index, background, limits, job_limits, workers)


def _cached_index(
    blob: Blob, during: TimeRange, limits: MediaLimits, make: Callable[[TimeRange], FrameIndex]
) -> FrameIndex:
    """Returns an index that covers the range, so that a file need not be read for each excerpt.

    One that falls short is made anew for twice as long, so all of a file's excerpts together cost a
    few passes over it.
    """
    if not blob.is_on_disk:  # An upload's index would outlive its request.
        return make(during)
    key = blob.version, limits
    known = _INDEXES.use(key)
    if known and during.end <= known.complete_until:
        return known
    index = None
    if known and during.end < 2 * known.complete_until:
        with contextlib.suppress(LimitError):  # The range itself may be within the limits.
            index = make(TimeRange(0, 2 * known.complete_until))
    index = index or make(during)
    if index.complete_until:
        _INDEXES.put(key, index, len(pickle.dumps(index)))
    return index


def _pages(blob: Blob, limit: int, limits: MediaLimits, interrupt: Interrupt) -> list[int]:
    job_limits = page_job_limits(blob, limits, interrupt)
    if format_of(blob.head) == "TIFF":
        from glisk.media.decoders import tiff

        return IMAGE_WORKERS.call(job_limits, tiff.pages, blob, limit)
    if not is_pdf(blob):
        return [0]
    from glisk.media.decoders import pdf

    count = DOCUMENT_WORKERS.call(job_limits, pdf.page_count, blob)
    require_at_most(count, limit, "pages")
    if count == 0:
        raise InputError("the PDF has no pages")
    return list(range(count))


def _is_motion_jpeg(blob: Blob, limits: MediaLimits, interrupt: Interrupt) -> bool:
    if format_of(blob.head) != "JPEG":
        return False
    return IMAGE_WORKERS.call(page_job_limits(blob, limits, interrupt), jpeg.is_motion_jpeg, blob)
