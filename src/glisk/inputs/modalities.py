"""The kinds of media, and all that sets one apart from another on its way into a prompt."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from PIL import Image

from glisk.errors import InputError
from glisk.inputs.sizing import MediaOptions
from glisk.media import files
from glisk.media.audio import Audio, Samples
from glisk.media.blob import Blob
from glisk.media.frames import FrameList
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.pages import PageRanges
from glisk.media.stored_audio import StoredAudio
from glisk.media.times import ALL_TIME
from glisk.media.video import Video, VideoExcerpt
from glisk.models.processor import ProcessedMedia, Processor, SizeOptions
from glisk.prompt.layout import placeholders_of
from glisk.utils.interrupts import Interrupt

FRAME_LIST_FPS = 2  # Qwen's, for frames that come without a rate.
RESIZING_BYTES = 12  # For each pixel of a resized image, with the copies on the way to pieces.
PIECE_BYTES = 3
AUDIO_FEATURE_BYTES = 24  # For each sample, with its padded copies and its features.
MIN_SECONDS = 1e-6
MAX_SECONDS = 1e7  # Four months. Longer times would overflow positions.

MediaContent: TypeAlias = Blob | Image.Image | Audio


@dataclass(frozen=True)
class MediaInput:
    """One image, page, video or audio, and all that decides its pieces. A tuple is frames."""

    where: str
    kind: str
    source: MediaContent | tuple[Blob | Image.Image, ...]
    page: int
    options: MediaOptions
    track: Blob | Audio | None = None  # A video's audio, if that was given apart from it.

    @property
    def is_video_with_audio(self) -> bool:
        return self.kind == "video" and self.options.use_audio_in_video

    @property
    def is_excerpt_on_disk(self) -> bool:
        is_on_disk = isinstance(self.source, Blob) and self.source.is_on_disk
        return is_on_disk and self.options.during != ALL_TIME


class PendingDecode(NamedTuple):
    """The work that is left once a file's headers have been read."""

    peak_bytes: int
    run: Callable[[], ProcessedMedia]


@dataclass(frozen=True)
class Modality:
    """What is particular to one kind of media."""

    default_limit: int  # In one request.
    # Types of message part, and the keys of their source. In the library, a type that is its own
    # key takes a path where the others take a URL.
    parts: Mapping[str, tuple[str, ...]]
    open: Callable[[MediaInput, Processor, MediaLimits, Interrupt], PendingDecode]
    # Returns a file's pages by their numbers, which count from 1.
    pages: Callable[[Blob, PageRanges | None, MediaLimits, Interrupt], dict[int, int]]
    prunable: bool = False


def _image_pages(
    blob: Blob, ranges: PageRanges | None, limits: MediaLimits, interrupt: Interrupt
) -> dict[int, int]:
    if ranges is None:
        return dict(enumerate(files.pages_of(blob, limits, interrupt), 1))
    pages = files.chosen_pages(blob, ranges, limits, interrupt)
    require_at_most(len(pages), limits.pages, "pages")
    return pages


def _open_image(
    media: MediaInput, processor: Processor, limits: MediaLimits, interrupt: Interrupt
) -> PendingDecode:
    source = media.source
    sizing = media.options.sizing
    if isinstance(source, Image.Image):
        resizing = RESIZING_BYTES * processor.image_pixels(source.size, sizing)
        return PendingDecode(resizing, lambda: processor.image(source, sizing))
    assert isinstance(source, Blob)
    image = files.StoredImage(source, media.page, limits, interrupt, media.options.enough_side)
    return PendingDecode(
        image.peak_bytes + RESIZING_BYTES * processor.image_pixels(image.size, sizing),
        lambda: processor.image(image.decode(media.options.background), sizing),
    )


def _open_video(
    media: MediaInput, processor: Processor, limits: MediaLimits, interrupt: Interrupt
) -> PendingDecode:
    video = _video(media, limits, interrupt)
    if not MIN_SECONDS <= video.duration <= MAX_SECONDS:
        raise InputError(f"the video's times are damaged: it would last {video.duration:g} s")
    sizing = _video_sizing(media, video)
    peak_bytes = video.peak_bytes + PIECE_BYTES * processor.video_pixels(video, sizing)
    audio = _audio_track(media, limits, interrupt)
    if audio is None:
        return PendingDecode(peak_bytes, lambda: processor.video(video, sizing))
    return PendingDecode(
        peak_bytes + AUDIO_FEATURE_BYTES * audio.length,
        lambda: _with_audio(processor, video, sizing, audio.read()),
    )


def _video(media: MediaInput, limits: MediaLimits, interrupt: Interrupt) -> Video:
    source = media.source
    options = media.options
    is_whole = options.during == ALL_TIME
    if isinstance(source, tuple):
        fps = options.sizing.fps or FRAME_LIST_FPS
        frames = FrameList(source, options.timing, fps, options.background, limits, interrupt)
        return frames if is_whole else VideoExcerpt(frames, options.during)
    assert isinstance(source, Blob)
    if is_whole:
        return files.open_video(source, options.background, limits, interrupt)
    return files.open_excerpt(source, options.during, options.background, limits, interrupt)


def _audio_track(
    media: MediaInput, limits: MediaLimits, interrupt: Interrupt
) -> StoredAudio | None:
    """Returns a video's audio, if it has any and the request asks for it."""
    during = media.options.during
    if media.track is not None:
        return StoredAudio(media.track, during, limits, interrupt)
    source = media.source
    if not (media.options.use_audio_in_video and isinstance(source, Blob)):
        return None
    has_audio = files.has_audio(source, limits, interrupt)
    return StoredAudio(source, during, limits, interrupt) if has_audio else None


def _with_audio(
    processor: Processor, video: Video, sizing: SizeOptions, samples: Samples
) -> ProcessedMedia:
    """Processes a video with its audio. The frames get the room that the audio leaves."""
    if not len(samples):  # The track ends before the chosen part.
        return processor.video(video, sizing)
    audio = processor.audio(samples)
    room = sizing.video_and_audio_tokens - sum(
        part.tokens for part in placeholders_of(audio.layout)
    )
    sizing = replace(sizing, video_tokens=max(1, min(sizing.video_tokens, room)))
    return processor.video_with_audio(video, sizing, audio)


def _open_audio(
    media: MediaInput, processor: Processor, limits: MediaLimits, interrupt: Interrupt
) -> PendingDecode:
    assert isinstance(media.source, Blob | Audio)
    during = media.options.during
    audio = StoredAudio(media.source, during, limits, interrupt)

    def run() -> ProcessedMedia:
        if len(samples := audio.read()):
            return processor.audio(samples)
        if during == ALL_TIME:
            raise InputError("the recording is empty")
        raise InputError(f"the start is {during.start:g} s, but the recording ends before that")

    return PendingDecode(AUDIO_FEATURE_BYTES * audio.length, run)


def _video_sizing(media: MediaInput, video: Video) -> SizeOptions:
    """Asks for every frame if the client has chosen them, as it has when it sends a list."""
    sizing = media.options.sizing
    samples = media.options.do_sample_frames
    if samples is None:
        samples = isinstance(media.source, Blob) or sizing.num_frames is not None
    if samples:
        return sizing
    require_at_most(len(video), sizing.max_frames, "frames, of which all are to be used,")
    return replace(sizing, num_frames=len(video))


MODALITIES = {
    "image": Modality(
        default_limit=256,
        parts={"image_url": ("url",), "image": ("image",), "image_pil": ("image_pil",)},
        open=_open_image,
        pages=_image_pages,
    ),
    "video": Modality(
        default_limit=16,
        parts={"video_url": ("url",), "input_video": ("data", "url"), "video": ("video",)},
        open=_open_video,
        pages=lambda *_: {1: 0},
        prunable=True,
    ),
    "audio": Modality(
        default_limit=16,
        parts={"input_audio": ("data",), "audio_url": ("url",), "audio": ("audio", "audio_url")},
        open=_open_audio,
        pages=lambda *_: {1: 0},
    ),
}


def item_limits(chosen: Mapping[str, int] | None) -> dict[str, int]:
    """Returns how many items of each kind one request may have, given `limit_mm_per_prompt`."""
    chosen = chosen or {}
    for kind, count in chosen.items():
        if kind not in MODALITIES and count:  # A limit permits nothing.
            raise InputError(f"limit_mm_per_prompt knows {', '.join(MODALITIES)}, not {kind}")
    return {kind: chosen.get(kind, modality.default_limit) for kind, modality in MODALITIES.items()}
