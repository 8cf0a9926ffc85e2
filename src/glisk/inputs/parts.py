"""Reads a message's parts, and the library's values, into text and references to media."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from glisk.errors import InputError, error_context
from glisk.inputs.media import Media, Waveform, range_keys
from glisk.inputs.modalities import MODALITIES
from glisk.media import arrays, urls
from glisk.media.audio import SAMPLE_RATE
from glisk.media.blob import Blob
from glisk.media.limits import require_at_most

# By a part's type: the kind of media, if the type says, and the keys that may hold it.
MEDIA_PARTS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    **{
        part: (kind, keys)
        for kind, modality in MODALITIES.items()
        for part, keys in modality.parts.items()
    },
    "file": (None, ("file_data",)),
}
URL_SCHEMES = ("data:", "http://", "https://", "file:")
BESIDE_TYPE = ("path", "url")  # Where transformers has a part's source.
# Keys that never change an answer.
IGNORED_KEYS = {
    *"type cache_control uuid id name filename format mime_type media_type".split(),
    *"video_backend width height".split(),
}


@dataclass(frozen=True)
class PartParser:
    """Parses parts. Only a `trusted` caller, which is the program itself, may name files."""

    local_folder: Path | None
    trusted: bool
    max_frames: int  # In a client's list.
    confines_paths: bool = False  # If there is a `local_folder`, paths too have to be within it.

    def part(self, part: object, where: str) -> str | Media:
        if isinstance(part, str):
            return part
        if not isinstance(part, Mapping):
            if self.trusted:
                return self.local(part, where)
            raise InputError(f"{where} must be an object with a type")
        implied = next((key for key in ("text", *MEDIA_PARTS) if key in part), None)
        name = str(part.get("type") or implied)
        if name in MEDIA_PARTS:
            return self._media_part(name, part, where)
        if name not in ("text", "refusal"):
            raise InputError(
                f"{where}: parts of type {name!r:.40} are not supported; these are: text, "
                + ", ".join(MEDIA_PARTS)
            )
        text = part.get(name)
        if not isinstance(text, str):
            raise InputError(f"{where}.{name} must be a string")
        return text

    def local(self, value: Any, where: str, kind: str | None = None) -> Media:
        """Reads a path, bytes, a URL, a PIL image, an array, a video's frames, or samples."""
        if isinstance(value, Media):
            return value
        if isinstance(value, str) and value.lower().startswith(URL_SCHEMES):
            return self._url(value, where, kind)
        if isinstance(value, str | os.PathLike):
            return self._file(os.fspath(value), kind)
        if isinstance(value, bytes | bytearray | memoryview):
            return Media(where, Blob(bytes(value)), kind)
        if kind == "audio" or (kind is None and _has_rate(value)):
            return Media(where, _waveform(value, where), "audio")
        if isinstance(value, Image.Image) and kind != "video":
            return Media(where, value, "image")
        if arrays.is_array(value):
            return _array(value, where, kind)
        if _has_metadata(value):
            frames, metadata = value
            media = self.local(frames, where, "video")
            media.keys = _metadata(metadata)
            return media
        if isinstance(value, list | tuple) and kind != "image":
            frames = [self.local(frame, f"{where}[{i}]", "image") for i, frame in enumerate(value)]
            return _video(frames, where)
        raise InputError(
            f"{where}: a {type(value).__name__} is not a path, bytes, an array, or "
            + ("a list of frames" if kind == "video" else "a PIL image")
        )

    def _file(self, name: str, kind: str | None) -> Media:
        path = Path(name)
        if self.confines_paths and self.local_folder:
            with error_context(name):
                path = urls.require_within(path, self.local_folder)
        return Media(name, Blob(path), kind)

    def _media_part(self, name: str, part: Mapping[str, Any], where: str) -> Media:
        kind, holders = MEDIA_PARTS[name]
        value = part.get(name)
        inner = value if isinstance(value, Mapping) else {holders[0]: value}
        keys = {key: entry for key, entry in {**part, **inner}.items() if entry is not None}
        places = (*holders, *BESIDE_TYPE)
        source = next((keys[key] for key in places if key in keys), None)
        detail = keys.pop("detail", None) or "auto"
        if detail not in ("auto", "low", "high", "original"):
            raise InputError(f"{where}.{name}.detail must be auto, low, high or original")
        if source is None or not (self.trusted or isinstance(source, str | list)):
            stored = "; file_id is not supported" if "file_id" in keys else ""
            raise InputError(f"{where}.{name} needs a string as its {holders[0]}{stored}")
        if isinstance(source, str) and not (self.trusted and holders[0] == name):
            media = self._url(source, where, kind)
        elif self.trusted:
            media = self.local(source, where, kind)
        else:
            media = self._frame_urls(source, f"{where}.{name}", kind)
        media.detail = detail
        unread = keys.keys() - {name, *places, *IGNORED_KEYS}
        media.keys = {**media.keys, **{key: keys[key] for key in keys if key in unread}}
        return media

    def _url(self, url: str, where: str, kind: str | None) -> Media:
        url, start, end = urls.split_times(url)
        with error_context(where):
            if frames := urls.inline_frames(url, self.max_frames):
                media = _video([Media(f"{where}[{i}]", f) for i, f in enumerate(frames)], where)
            else:
                media = Media(where, urls.resolve(url, self.local_folder), kind)
        media.keys = range_keys(start, end)
        return media

    def _frame_urls(self, given: Sequence[object], where: str, kind: str | None) -> Media:
        with error_context(where):
            require_at_most(len(given), self.max_frames, "frames")
            if kind != "video" or not all(isinstance(url, str) for url in given):
                raise InputError("it must be a URL, or for a video a list of its frames' URLs")
        frames = [self._url(str(url), f"{where}[{i}]", "image") for i, url in enumerate(given)]
        return _video(frames, where)


def each_item(kind: str, values: Any) -> Sequence[Any]:
    """Returns the images, videos or audio in a value of `multi_modal_data`."""
    if not isinstance(values, list | tuple) or _has_metadata(values) or _has_rate(values):
        return [values]
    is_one_video = kind == "video" and values and all(map(_is_frame, values))
    return [values] if is_one_video else values


def _is_frame(value: Any) -> bool:
    return isinstance(value, Image.Image) or (arrays.is_array(value) and np.ndim(value) < 4)


def _has_metadata(value: object) -> bool:
    """Returns whether this is vLLM's pair of frames and their metadata."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and isinstance(value[1], Mapping | None)  # type: ignore[index]


def _has_rate(value: object) -> bool:
    """Returns whether this is vLLM's pair of samples and their rate."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and isinstance(value[1], Real)  # type: ignore[index]


def _waveform(value: Any, where: str) -> Waveform:
    samples, rate = value if _has_rate(value) else (value, SAMPLE_RATE)
    if not (arrays.is_array(samples) or isinstance(samples, list)):
        raise InputError(
            f"{where}: a {type(samples).__name__} is not a path, bytes, or (samples, rate)"
        )
    return Waveform(samples, rate)


def _metadata(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns a video's metadata as a part's keys. There, `fps` is the original's."""
    return {
        "sample_fps" if key == "fps" else key: value.tolist() if arrays.is_array(value) else value
        for key, value in (given or {}).items()
        if value is not None and key not in IGNORED_KEYS
    }


def _array(value: Any, where: str, kind: str | None) -> Media:
    with error_context(where):
        array = arrays.as_bytes(value)
        if kind == "video" and array.ndim != 4:
            raise InputError(f"the shape {array.shape} is not [frames, height, width, channels]")
    if array.ndim != 4 or kind == "image":
        return Media(where, array, "image")
    return _video([Media(f"{where}[{i}]", frame) for i, frame in enumerate(array)], where)


def _video(frames: list[Media], where: str) -> Media:
    if not frames:
        raise InputError(f"{where}: the list of frames is empty")
    return Media(where, frames, "video")
