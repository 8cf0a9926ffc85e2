"""The kinds of media, and all that sets one apart from another on its way into a prompt."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from PIL import Image

from glisk.errors import InputError
from glisk.inputs.interrupts import Interrupt
from glisk.inputs.sizing import MediaOptions
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.pages import PageRanges
from glisk.models.processor import ProcessedMedia, Processor
from glisk.prompt.prompt import VISION


@dataclass(frozen=True)
class MediaInput:
    """One image, page or clip, with all that decides its pieces."""

    where: str
    kind: str
    source: Blob | Image.Image
    page: int
    options: MediaOptions


@dataclass(frozen=True)
class Modality:
    encoder: str
    default_limit: int  # In one request.
    url_parts: Mapping[str, tuple[str, ...]]  # Types of message part, and the keys of their URL.
    local_parts: tuple[str, ...]  # Types of part that hold a path or an object, in the library.
    decode: Callable[[MediaInput, Processor, MediaLimits, Interrupt], ProcessedMedia]
    # Returns a file's pages by their numbers, which count from 1.
    pages: Callable[[Blob, PageRanges | None, MediaLimits], dict[int, int]] = lambda *_: {1: 0}
    prunable: bool = False


def _image_pages(blob: Blob, ranges: PageRanges | None, limits: MediaLimits) -> dict[int, int]:
    if ranges is None:
        return dict(enumerate(files.pages_of(blob, limits), 1))
    pages = files.chosen_pages(blob, ranges)
    require_at_most(len(pages), limits.pages, "pages")
    return pages


def _decode_image(
    media: MediaInput, processor: Processor, limits: MediaLimits, interrupt: Interrupt
) -> ProcessedMedia:
    image = media.source
    if isinstance(image, Blob):
        image = files.open_page(image, media.page, media.options.background, limits)
    return processor.image(image, media.options.sizing)


def _decode_video(
    media: MediaInput, processor: Processor, limits: MediaLimits, interrupt: Interrupt
) -> ProcessedMedia:
    if not isinstance(media.source, Blob):
        raise InputError("a PIL image is not a video")
    clip = files.open_clip(media.source, media.options.background, limits, interrupt)
    return processor.video(clip, media.options.sizing)


MODALITIES = {
    "image": Modality(
        encoder=VISION,
        default_limit=256,
        url_parts={"image_url": ("url",)},
        local_parts=("image", "image_pil"),
        decode=_decode_image,
        pages=_image_pages,
    ),
    "video": Modality(
        encoder=VISION,
        default_limit=16,
        url_parts={"video_url": ("url",), "input_video": ("data", "url")},
        local_parts=("video",),
        decode=_decode_video,
        prunable=True,
    ),
}


def item_limits(chosen: Mapping[str, int] | None) -> dict[str, int]:
    """Returns how many items of each kind one request may have, given `limit_mm_per_prompt`."""
    chosen = chosen or {}
    for kind, count in chosen.items():
        if kind not in MODALITIES and count:
            raise InputError(f"limit_mm_per_prompt knows {' and '.join(MODALITIES)}, not {kind}")
    return {kind: chosen.get(kind, modality.default_limit) for kind, modality in MODALITIES.items()}
