"""Resolves the server's and a request's media options into one `Sizing`."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from glisk.config.checks import require_between, require_whole
from glisk.config.settings import Settings
from glisk.errors import InputError, LimitError
from glisk.media.image import WHITE, Colour
from glisk.media.pages import PageRanges
from glisk.models.processor import Processor, Sizing

log = logging.getLogger(__name__)

SWITCHES = {"do_image_splitting", "do_pan_and_scan"}
CEILINGS = {"max_pixels", "longest_edge", *SWITCHES}  # If the server sets one, requests stay under.
RATE = {"fps", "num_frames"}
UNLIMITED = 1 << 30
CLIP_IMAGES = 6  # By default a clip may take as many tokens as this many of the largest images.


@dataclass(frozen=True)
class MediaOptions:
    sizing: Sizing
    background: Colour
    pages: PageRanges | None = dataclasses.field(default=None, compare=False)  # It changes no page.


class Sizer:
    """`default_tokens` is the back end's cap on an image, unless the server chooses a size."""

    def __init__(
        self, settings: Settings, processor: Processor, max_length: int, default_tokens: int | None
    ) -> None:
        self._settings = settings
        self._processor = processor
        self._own = self._read(settings.mm_processor_kwargs, settings.media_io_kwargs)
        tokens = self._image_tokens(default_tokens)
        clip_tokens = max_length * 7 // 8
        if default_tokens:
            clip_tokens = min(clip_tokens, CLIP_IMAGES * max(default_tokens, tokens or 0))
        prunes_frames = settings.video_pruning_method == "frames"
        self._base = Sizing(
            max_tokens=tokens,
            max_frames=min(settings.limits.frames, self._own.get("num_frames", UNLIMITED)),
            clip_tokens=clip_tokens,
            frame_pruning=settings.video_pruning_rate if prunes_frames else 0,
        )

    def _image_tokens(self, default_tokens: int | None) -> int | None:
        """Returns the limit on an image's tokens, if there is one."""
        least = self._processor.least_tokens
        if tokens := self._settings.max_image_tokens:
            if tokens < least:
                raise InputError(f"max_image_tokens must be at least {least} for this model")
            return tokens
        if not default_tokens or self._own.keys() & {"max_pixels", "longest_edge"}:
            return None
        tokens = max(default_tokens, least)
        if self._processor.default_tokens > tokens:
            log.info(
                "Images are limited to %d tokens, where the model's own limit is %d; "
                "--max-image-tokens changes that.",
                tokens,
                self._processor.default_tokens,
            )
        return tokens

    def resolve(self, processor_kwargs: object, io_kwargs: object) -> MediaOptions:
        """Lays a request's options over the server's."""
        asked = self._read(processor_kwargs, io_kwargs)
        chosen = dict(self._own)
        if asked.keys() & RATE:  # A request's rate replaces the server's, of either kind.
            chosen = {key: value for key, value in chosen.items() if key not in RATE}
        chosen |= asked
        for key in CEILINGS & self._own.keys():
            chosen[key] = min(self._own[key], chosen[key])
        if "num_frames" in chosen:
            chosen["num_frames"] = min(chosen["num_frames"], self._base.max_frames)
        background = chosen.pop("background", WHITE)
        pages = chosen.pop("pages", None)
        return MediaOptions(replace(self._base, **chosen), background, pages)

    def at_low_detail(self, options: MediaOptions) -> MediaOptions:
        tokens = min(self._processor.low_detail_tokens, options.sizing.max_tokens or UNLIMITED)
        return replace(options, sizing=replace(options.sizing, max_tokens=tokens))

    def _read(self, processor_kwargs: object, io_kwargs: object) -> dict[str, Any]:
        """Checks the options, and returns them as fields of `Sizing` and of `MediaOptions`."""
        values: dict[str, Any] = {}
        for key, value in _entries(processor_kwargs, "mm_processor_kwargs"):
            name = f"mm_processor_kwargs.{key}"
            if key == "size" and self._processor.size_keys:
                for edge, size in _entries(value, name):
                    field = self._processor.size_keys.get(edge)
                    values[field or ""] = self._checked(f"{name}.{edge}", field, size)
            else:
                known = key in self._processor.options | RATE
                values[key] = self._checked(name, key if known else None, value)
        for kind, options in _entries(io_kwargs, "media_io_kwargs"):
            for key, value in _entries(options, f"media_io_kwargs.{kind}"):
                name = f"media_io_kwargs.{kind}.{key}"
                is_rate = kind == "video" and key in RATE
                if (kind, key) == ("image", "rgba_background_color"):
                    values["background"] = _colour(name, value)
                elif (kind, key) == ("image", "pages"):
                    values["pages"] = PageRanges.parse(value)
                elif not (is_rate and value == -1):  # That is vLLM's "no limit".
                    values[key] = self._checked(name, key if is_rate else None, value)
        return values

    def _checked(self, name: str, field: str | None, value: Any) -> Any:
        if field is None:
            raise InputError(f"{name} is not supported for this model")
        if field in SWITCHES:
            if not isinstance(value, bool):
                raise InputError(f"{name} must be true or false")
        elif field == "fps":
            require_between(name, value, 1e-6, 1000)
        else:
            require_whole(name, value, 1, 2**40)
        if field == "num_frames" and value > self._settings.limits.frames:
            raise LimitError(f"{name} is over the limit of {self._settings.limits.frames} frames")
        return value


def _entries(value: object, name: str) -> list[tuple[str, Any]]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{name} must be an object")
    return [(key, entry) for key, entry in (value or {}).items() if entry is not None]


def _colour(name: str, value: object) -> Colour:
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise InputError(f"{name} must be [red, green, blue]")
    for channel in value:
        require_whole(name, channel, 0, 255)
    return value[0], value[1], value[2]
