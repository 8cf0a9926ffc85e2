"""A family's rules for turning pictures and clips into pieces and prompt layouts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import numpy as np
from PIL import Image

from glisk.errors import InputError
from glisk.media.clip import Clip, Frame
from glisk.prompt.layout import Layout, PositionRule
from glisk.prompt.positions import sequential
from glisk.prompt.prompt import Pixels
from glisk.prompt.pruning import liveliest

Box: TypeAlias = tuple[float, float, float, float]  # Left, top, right, bottom, from 0 to 1.
WHOLE: Box = (0, 0, 1, 1)


@dataclass(frozen=True)
class Sizing:
    """What a request may choose about its media. None leaves the choice to the checkpoint."""

    max_tokens: int | None = None  # For an image, or for one group of a clip's frames.
    min_pixels: int | None = None
    max_pixels: int | None = None
    longest_edge: int | None = None
    do_image_splitting: bool | None = None
    do_pan_and_scan: bool | None = None
    fps: float | None = None
    num_frames: int | None = None
    max_frames: int = 768
    clip_tokens: int = 1 << 30  # What a clip should fit in, unless num_frames says otherwise.
    frame_pruning: float = 0  # The share of frame groups to drop.


@dataclass(frozen=True)
class ProcessedMedia:
    """A layout, and the pixels of each of its slots."""

    layout: Layout
    pixels: Sequence[Pixels]
    boxes: Sequence[Box] = ()  # Of an image: where each piece comes from.
    groups: Sequence["Group"] = field(default=())  # Of a clip: all that were sampled.


@dataclass(frozen=True)
class Group:
    """Consecutive sampled frames that make one piece."""

    number: int  # Among those sampled.
    seconds: Sequence[float]
    pixels: Pixels
    kept: bool


class Processor:
    """As it stands, that of a text model."""

    placeholders: Mapping[str, str] = {}  # By kind of media: what a layout replaces.
    markers: Mapping[str, str] = {}  # The same with what the template writes around it.
    options: ClassVar[frozenset[str]] = frozenset()  # The fields of `Sizing` that it alone has.
    size_keys: ClassVar[Mapping[str, str]] = {}  # The field that each key of `size` means.
    position_rule: PositionRule = staticmethod(sequential)
    least_tokens = 1  # That an image can be fitted in.
    low_detail_tokens = 1
    default_tokens = 1  # The most that an image takes by the checkpoint's own settings.

    def image(self, image: Image.Image, sizing: Sizing) -> ProcessedMedia:
        raise InputError("this model takes no images")

    def video(self, clip: Clip, sizing: Sizing) -> ProcessedMedia:
        raise InputError("this model takes no video")


def still(image: Image.Image) -> Pixels:
    return np.asarray(image)[None]


def grouped(
    frames: Iterable[Frame], size: int, resize: Callable[[Image.Image], Image.Image], pruning: float
) -> list[Group]:
    """Resizes frames as they are decoded, so that memory is bounded by what is kept, and fills the
    last group by repeating the last frame.
    """
    seconds: list[float] = []
    pending: list[Pixels] = []
    stacks: list[Pixels] = []
    for frame in frames:
        seconds.append(frame.seconds)
        pending.append(np.asarray(resize(frame.picture)))
        if len(pending) == size:
            stacks.append(np.stack(pending))
            pending = []
    if pending:
        seconds += seconds[-1:] * (size - len(pending))
        stacks.append(np.stack(pending + pending[-1:] * (size - len(pending))))
    kept = set(liveliest(stacks, pruning))
    return [
        Group(i, seconds[i * size : (i + 1) * size], stack, i in kept)
        for i, stack in enumerate(stacks)
    ]
