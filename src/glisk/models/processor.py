"""A family's rules for turning pictures, clips and sound into pieces and prompt layouts."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import numpy as np
from PIL import Image

from glisk.backends.ops import Floats
from glisk.checkpoint.folder import Checkpoint
from glisk.errors import InputError
from glisk.media.appearance import Size
from glisk.media.audio import Samples
from glisk.media.video import Frame, Video
from glisk.models.prompts import DEFAULT_OCR_PROMPT, AsrPrompt
from glisk.prompt.layout import Layout, Placeholder, PositionRule
from glisk.prompt.positions import sequential
from glisk.prompt.prompt import AUDIO, Pixels
from glisk.prompt.pruning import select_frame_groups

Box: TypeAlias = tuple[float, float, float, float]  # Left, top, right, bottom, from 0 to 1.
WHOLE: Box = (0, 0, 1, 1)


@dataclass(frozen=True)
class SizeOptions:
    """What a request may choose about its media. None leaves the choice to the checkpoint."""

    max_tokens: int | None = None  # For an image, or for one group of a clip's frames.
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None  # Of a clip, counting one frame of each group.
    resized_width: int | None = None
    resized_height: int | None = None
    longest_edge: int | None = None
    max_patches: int | None = None  # Tiles.
    max_soft_tokens: int | None = None
    crop_to_patches: bool | None = None
    do_image_splitting: bool | None = None
    do_pan_and_scan: bool | None = None
    fps: float | None = None
    num_frames: int | None = None
    min_frames: int | None = None
    max_frames: int = 768
    video_tokens: int = 1 << 30  # What a clip should fit in, unless num_frames says otherwise.
    video_and_audio_tokens: int = 1 << 30  # The same, with its sound.
    frame_pruning: float = 0  # The share of frame groups to drop.


@dataclass(frozen=True)
class FrameGroup:
    """Consecutive sampled frames that make one piece."""

    number: int  # Among those sampled.
    seconds: Sequence[float]
    pixels: Pixels
    kept: bool


@dataclass(frozen=True)
class ProcessedMedia:
    """A layout, and the pixels or the features of each of its pieces."""

    layout: Layout
    pixels: Sequence[Pixels] = ()
    boxes: Sequence[Box] = ()  # Of an image: where each piece comes from.
    groups: Sequence[FrameGroup] = ()  # Of a clip: all that were sampled.
    tiled_size: Size | None = None  # Of an image, if it was cut into tiles.
    features: Sequence[Floats] = ()  # Of sound: [frames, bands].

    @property
    def size(self) -> Size:
        """The width and height to which the picture, or each frame, was resized."""
        if not self.pixels:
            return 0, 0
        _, height, width, _ = self.pixels[0].shape
        return self.tiled_size or (width, height)


class Processor:
    """The rules of a text model. A family that sees or hears overrides them."""

    placeholders: Mapping[str, str] = {}  # By kind of media: what a layout replaces.
    control_tokens: Collection[str] = ()  # What its layouts write that must be one token each.
    markup_tokens: Collection[str] = ()  # To be hidden like special tokens, though not flagged.
    extra_tokens: Mapping[int, str] = {}  # Control tokens past the end of its tokenizer, by id.
    options: ClassVar[frozenset[str]] = frozenset()  # The media options that it alone has.
    size_keys: ClassVar[Mapping[str, str]] = {}  # The field that each key of `size` means.
    position_rule: PositionRule = staticmethod(sequential)
    position_unit = 1  # What that rule adds for a token of text.
    template: str | None = None  # A chat template to use in place of the checkpoint's.
    writes_times = False  # Whether a clip's layout, or its pixels, tell each frame's time.
    boxes_in_pixels = False  # Its answers count the resized picture's pixels, not fractions of it.
    takes_typed_markers = False  # Its makers' client types each picture's marker into the text.
    ocr_prompt = DEFAULT_OCR_PROMPT
    asr_prompt: AsrPrompt | None = None  # If it hears.
    min_image_tokens = 1  # That an image can be fitted in.
    low_detail_tokens = 1
    default_tokens = 1  # The most that an image takes by the checkpoint's own settings.
    token_pixels = 1 << 40  # In one token's part of a picture, if `min_pixels` can enlarge that.

    def __init__(self, checkpoint: Checkpoint) -> None:
        """A text model reads no settings."""

    @functools.cached_property
    def markers(self) -> Mapping[str, str]:
        """The placeholders, with whatever the chat template writes around them."""
        return self.placeholders

    def image(self, image: Image.Image, sizing: SizeOptions) -> ProcessedMedia:
        raise InputError("this model takes no images")

    def video(self, video: Video, sizing: SizeOptions) -> ProcessedMedia:
        raise InputError("this model takes no video")

    def audio(self, samples: Samples) -> ProcessedMedia:
        raise InputError("this model cannot hear")

    def video_with_audio(
        self, video: Video, sizing: SizeOptions, audio: ProcessedMedia
    ) -> ProcessedMedia:
        """`audio` is what `audio` made of the clip's. By default it follows the frames."""
        seen = self.video(video, sizing)
        return replace(seen, layout=seen.layout + audio.layout, features=audio.features)

    def image_pixels(self, size: Size, sizing: SizeOptions) -> int:
        """Returns about how many pixels `image` makes of a picture of this size, at most."""
        return 0

    def video_pixels(self, video: Video, sizing: SizeOptions) -> int:
        """Returns about how many pixels `video` keeps, at most. It decodes no frame."""
        return 0


def audio_layout(
    pieces: Sequence[Floats], count: Callable[[int], int], token: str, between: str = ""
) -> ProcessedMedia:
    """Lays out a sound's pieces. `count` gives a piece's tokens from its frames."""
    layout: list[str | Placeholder] = []
    for features in pieces:
        layout += [between, Placeholder(1, count(len(features)), token, encoder=AUDIO)]
    return ProcessedMedia(tuple(layout[1:]), features=pieces)


def as_pixels(image: Image.Image) -> Pixels:
    """Returns a still picture as a piece of one frame."""
    return np.asarray(image)[None]


def spread_frames(
    video: Video, sizing: SizeOptions, usual: int, frame_tokens: int, phase: float = 0
) -> list[int]:
    """Cuts a clip into equal stretches, `usual` many unless a request chooses, and returns the
    frame that is `phase` of the way through each.
    """
    count = int(video.duration * sizing.fps + 1e-6) if sizing.fps else usual
    count = min(count, sizing.max_frames, sizing.video_tokens // frame_tokens)
    count = max(1, min(sizing.num_frames or count, len(video)))
    return [int((number + phase) * len(video) / count) for number in range(count)]


def group_frames(
    frames: Iterable[Frame], size: int, resize: Callable[[Image.Image], Image.Image], pruning: float
) -> list[FrameGroup]:
    """Makes groups of `size` frames, and fills the last by repeating its last frame. Frames are
    resized as they are decoded, so memory is bounded by what is kept.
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
        missing = size - len(pending)
        seconds += [seconds[-1]] * missing
        stacks.append(np.stack(pending + [pending[-1]] * missing))
    kept = set(select_frame_groups(stacks, pruning))
    return [
        FrameGroup(number, seconds[number * size : (number + 1) * size], stack, number in kept)
        for number, stack in enumerate(stacks)
    ]
