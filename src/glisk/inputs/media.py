"""A request's reference to an image, a document, a video or audio, before anything is decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from glisk.media.audio import Audio
from glisk.media.blob import Blob
from glisk.media.urls import RemoteUrl

# A list is a video's frames.
MediaSource: TypeAlias = (
    "Blob | RemoteUrl | Image.Image | NDArray[np.uint8] | Waveform | Audio | list[Media]"
)


@dataclass(frozen=True)
class Waveform:
    """Audio that a program holds as an array."""

    samples: Any
    rate: float


@dataclass
class Media:
    """One file or array of a request. `where` names it in errors."""

    where: str
    source: MediaSource
    stated_kind: str | None = None  # A file's content may overrule it.
    detail: str = "auto"
    page: int | None = None  # Of a document, if not all are wanted.
    keys: Mapping[str, Any] = field(default_factory=dict)  # Its part's options, or its metadata.
    needs_boxes: bool = True  # False if the answer's coordinates will not be used.

    @property
    def files(self) -> "list[Media]":
        """Its frames, or else itself."""
        return self.source if isinstance(self.source, list) else [self]


def range_keys(start: float | str | None, end: float | str | None) -> dict[str, float | str]:
    """Returns the keys of a message part that choose a range of its time."""
    keys = {"video_start": start, "video_end": end}
    return {key: time for key, time in keys.items() if time is not None}
