"""Resolves the server's and a request's media options into one `SizeOptions`."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from glisk.config.checks import require_between, require_int
from glisk.config.settings import Settings
from glisk.errors import InputError, LimitError
from glisk.inputs.media import Media
from glisk.media.appearance import WHITE, Colour
from glisk.media.frames import VideoMetadata
from glisk.media.pages import PageRanges
from glisk.media.times import ALL_TIME, TimeRange, parse_range, parse_time
from glisk.models.processor import Processor, SizeOptions

log = logging.getLogger(__name__)

SWITCHES = {"do_image_splitting", "do_pan_and_scan", "crop_to_patches"}
SIZES = {"max_pixels", "longest_edge", "max_patches", "max_soft_tokens"}
# If the server sets one of these, requests stay under it.
CEILINGS = SIZES - {"max_soft_tokens"} | SWITCHES
HIGH_DETAIL = 2  # Times the back end's cap. OpenAI's own "high" is about 2,500 tokens.
RATE_KEYS = {"fps", "num_frames"}
SAMPLING = {"do_sample_frames", *RATE_KEYS}
TIMING = {field.name for field in dataclasses.fields(VideoMetadata)}
LENGTHS = {"duration", "total_num_frames"}
RANGE_KEYS = {"video_start", "video_end"}
# The keys of Qwen's message parts, by what they apply to, and any other name of their fields.
IMAGE_KEYS = {"min_pixels", "max_pixels", "resized_height", "resized_width"}
VIDEO_KEYS = {"max_frames", *RANGE_KEYS, *SAMPLING}
FAMILY_VIDEO_KEYS = {"total_pixels", "min_frames", *IMAGE_KEYS}
KEY_FIELDS = {"nframes": "num_frames", "raw_fps": "source_fps", "sample_fps": "source_fps"}
AUDIO_IN_VIDEO_KEY = "use_audio_in_video"
ALIASES = {"load_audio_from_video": AUDIO_IN_VIDEO_KEY}  # Of mm_processor_kwargs.
TRANSCRIBE_HINT = "--transcribe can put what is said into the prompt"
UNLIMITED = 1 << 30
IMAGES_PER_VIDEO = 6  # A video's default budget, in the largest images.


@dataclass(frozen=True)
class MediaOptions:
    sizing: SizeOptions
    background: Colour = WHITE
    enough_side: int | None = None  # As in `Processor`.
    do_sample_frames: bool | None = None
    use_audio_in_video: bool = False
    during: TimeRange = ALL_TIME
    timing: VideoMetadata = dataclasses.field(default_factory=VideoMetadata)
    pages: PageRanges | None = dataclasses.field(default=None, compare=False)  # It changes no page.


class MediaOptionsResolver:
    """Lays a part's options over a request's, and those over the server's.

    `default_tokens` is the back end's cap on an image, unless the server or a request chooses a
    size. It spares images whose boxes it would put at the wrong scale.
    """

    def __init__(
        self, settings: Settings, processor: Processor, max_length: int, default_tokens: int | None
    ) -> None:
        self._settings = settings
        self._processor = processor
        self._own = self._read(settings.mm_processor_kwargs, settings.media_io_kwargs)
        tokens = self._image_tokens(default_tokens)
        self._default_cap = None if settings.max_image_tokens else tokens
        room = max_length * 7 // 8
        video_tokens = room
        if default_tokens:
            video_tokens = min(video_tokens, IMAGES_PER_VIDEO * max(default_tokens, tokens or 0))
        prunes_frames = settings.video_pruning_method == "frames"
        self._base = SizeOptions(
            max_tokens=tokens,
            max_frames=min(settings.limits.frames, self._own.get("num_frames", UNLIMITED)),
            video_tokens=video_tokens,
            video_and_audio_tokens=room,
            frame_pruning=settings.video_pruning_rate if prunes_frames else 0,
        )

    def _image_tokens(self, default_tokens: int | None) -> int | None:
        """Returns the limit on an image's tokens, if there is one."""
        minimum = self._processor.min_image_tokens
        if tokens := self._settings.max_image_tokens:
            if tokens < minimum:
                raise InputError(f"max_image_tokens must be at least {minimum} for this model")
            return tokens
        if not default_tokens or self._own.keys() & SIZES:
            return None
        tokens = max(default_tokens, minimum)
        if self._processor.boxes_in_pixels:
            log.info(
                "Images take up to %d tokens, so that boxes are in their own pixels; "
                "--max-image-tokens %d is faster.",
                self._processor.default_tokens,
                tokens,
            )
        elif self._processor.default_tokens > tokens:
            log.info(
                "Images are limited to %d tokens, where the model's own limit is %d; "
                "--max-image-tokens changes that.",
                tokens,
                self._processor.default_tokens,
            )
        return tokens

    def resolve(self, processor_kwargs: object, io_kwargs: object) -> MediaOptions:
        """Lays a request's options over the server's."""
        return self._options(self._read(processor_kwargs, io_kwargs))

    def resolve_part(
        self, processor_kwargs: object, io_kwargs: object, media: Media, kind: str
    ) -> MediaOptions:
        """Lays a message part's own options over those."""
        options = self._options(self._read(processor_kwargs, io_kwargs), self._keys(media, kind))
        tokens = options.sizing.max_tokens
        keeps_scale = kind == "image" and media.needs_boxes and self._processor.boxes_in_pixels
        if media.detail == "low":
            tokens = min(self._processor.low_detail_tokens, tokens or UNLIMITED)
        elif self._default_cap and (keeps_scale or media.detail == "original"):
            tokens = None
        elif self._default_cap and tokens and media.detail == "high":
            tokens = max(tokens, HIGH_DETAIL * self._default_cap)
        return replace(options, sizing=replace(options.sizing, max_tokens=tokens))

    def _options(self, *layers: Mapping[str, Any]) -> MediaOptions:
        chosen = dict(self._own)
        for layer in layers:
            if layer.keys() & RATE_KEYS:  # A rate replaces the one below it, of either kind.
                chosen = {key: value for key, value in chosen.items() if key not in RATE_KEYS}
            chosen |= layer
        for key in CEILINGS & self._own.keys():
            chosen[key] = min(self._own[key], chosen[key])
        for key in {"num_frames", "max_frames"} & chosen.keys():
            chosen[key] = min(chosen[key], self._base.max_frames)
        if ("resized_width" in chosen) != ("resized_height" in chosen):
            raise InputError("give both resized_width and resized_height")
        if self._default_cap and chosen.keys() & {"resized_width", *SIZES}:
            chosen["max_tokens"] = None
        elif self._default_cap:
            minimum = math.ceil(chosen.get("min_pixels", 0) / self._processor.token_pixels)
            chosen["max_tokens"] = max(self._default_cap, minimum + minimum // 4)  # Sides round up.
        timing = VideoMetadata(**{key: chosen.pop(key) for key in TIMING & chosen.keys()})
        sizes = {key: chosen.pop(key) for key in SizeOptions.__annotations__.keys() & chosen.keys()}
        during = parse_range(chosen.pop("video_start", None), chosen.pop("video_end", None))
        if self._settings.dtype != "float32":
            chosen["enough_side"] = self._processor.enough_side
        return MediaOptions(replace(self._base, **sizes), during=during, timing=timing, **chosen)

    def _keys(self, media: Media, kind: str) -> dict[str, Any]:
        """Checks a part's keys, and returns them as fields. It warns of those with no effect."""
        honoured = self._processor.option_names & IMAGE_KEYS
        if kind == "video":
            honoured = self._processor.option_names & FAMILY_VIDEO_KEYS | VIDEO_KEYS
        elif kind == "audio":
            honoured = frozenset(RANGE_KEYS)
        if isinstance(media.source, list):
            honoured |= TIMING
        values = {}
        for key in sorted(media.keys, key=str):  # So sample_fps wins over raw_fps.
            field = KEY_FIELDS.get(key, key)
            if field in honoured:
                values[field] = self._checked(key, field, media.keys[key])
        if ignored := [key for key in media.keys if KEY_FIELDS.get(key, key) not in honoured]:
            _warn_of_keys(", ".join(map(ascii, ignored[:10]))[:200], kind)
        return values

    def _read(self, processor_kwargs: object, io_kwargs: object) -> dict[str, Any]:
        """Checks the options, and returns them as fields of `SizeOptions` and of `MediaOptions`."""
        values: dict[str, Any] = {}
        for key, value in _entries(processor_kwargs, "mm_processor_kwargs"):
            name = f"mm_processor_kwargs.{key}"
            if key == "size" and self._processor.size_keys:
                for edge, size in _entries(value, name):
                    field = self._processor.size_keys.get(edge)
                    values[field or ""] = self._checked(f"{name}.{edge}", field, size)
            else:
                field = ALIASES.get(key, key)
                known = field in self._processor.option_names | SAMPLING
                if field == AUDIO_IN_VIDEO_KEY and "audio" not in self._processor.placeholders:
                    raise InputError(
                        f"{name} is not supported for this model, which cannot hear; "
                        + TRANSCRIBE_HINT
                    )
                values[field] = self._checked(name, field if known else None, value)
        for kind, options in _entries(io_kwargs, "media_io_kwargs"):
            for key, value in _entries(options, f"media_io_kwargs.{kind}"):
                name = f"media_io_kwargs.{kind}.{key}"
                known = kind == "video" and key in SAMPLING | TIMING - {"source_fps"}
                if (kind, key) == ("image", "rgba_background_color"):
                    values["background"] = _colour(name, value)
                elif (kind, key) == ("image", "pages"):
                    values["pages"] = PageRanges.parse(value)
                elif not (known and key in RATE_KEYS and value == -1):  # That is vLLM's "no limit".
                    values[key] = self._checked(name, key if known else None, value)
        return values

    def _checked(self, name: str, field: str | None, value: Any) -> Any:
        if field is None:
            raise InputError(f"{name} is not supported for this model")
        if field == "frames_indices":
            return _indices(name, value)
        if field in RANGE_KEYS:
            return parse_time(value, name)
        if field == "fps" and isinstance(value, list) and value and value[1:] == value[:-1]:
            value = value[0]  # Qwen's tools give one for each video.
        if field in SWITCHES or field in ("do_sample_frames", AUDIO_IN_VIDEO_KEY):
            if not isinstance(value, bool):
                raise InputError(f"{name} must be true or false")
        elif field in ("fps", "source_fps"):
            require_between(name, value, 1e-6, 1000)
        elif field in LENGTHS:
            require_between(name, value, 0, 1e9)
        else:
            require_int(name, value, 1, 2**40)
        if field == "num_frames" and value > self._settings.limits.frames:
            raise LimitError(f"{name} is over the limit of {self._settings.limits.frames} frames")
        return value


@functools.lru_cache(256)  # Once, and not at every turn of a conversation.
def _warn_of_keys(keys: str, kind: str) -> None:
    log.warning("A message's %s has keys that are not honoured for this model: %s", kind, keys)


def _indices(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | range):
        raise InputError(f"{name} must be a list of frame numbers")
    for index in value:
        require_int(name, index, 0, 10**9)
    if any(later < earlier for earlier, later in pairwise(value)):
        raise InputError(f"{name} must be in rising order")
    return tuple(value)


def _entries(value: object, name: str) -> list[tuple[str, Any]]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{name} must be an object")
    return [(key, entry) for key, entry in (value or {}).items() if entry is not None]


def _colour(name: str, value: object) -> Colour:
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise InputError(f"{name} must be [red, green, blue]")
    for channel in value:
        require_int(name, channel, 0, 255)
    return value[0], value[1], value[2]
