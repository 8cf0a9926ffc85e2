"""A family's rules for turning images, video and audio into pieces and prompt layouts."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import numpy as np
from PIL import Image

from glisk.checkpoint.folder import Checkpoint
from glisk.errors import InputError
from glisk.media.appearance import Size
from glisk.media.audio import Samples
from glisk.media.video import Frame, Video
from glisk.models.prompts import DEFAULT_OCR_PROMPT, AsrPrompt, FieldPrompts
from glisk.prompt.layout import Layout, Placeholder, PositionRule
from glisk.prompt.positions import sequential
from glisk.prompt.prompt import AUDIO, Pixels
from glisk.prompt.pruning import select_frame_groups
from glisk.utils.types import Floats

Box: TypeAlias = tuple[float, float, float, float]  # Left, top, right, bottom, from 0 to 1.
WHOLE: Box = (0, 0, 1, 1)


@dataclass(frozen=True)
class SizeOptions:
    """What a request may choose about its media. None leaves the choice to the checkpoint."""

    max_tokens: int | None = None  # For an image, or for one group of a video's frames.
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None  # Of a video, counting one frame of each group.
    resized_width: int | None = None
    resized_height: int | None = None
    longest_edge: int | None = None
    max_patches: int | None = None  # The maximum number of tiles.
    max_soft_tokens: int | None = None
    crop_to_patches: bool | None = None
    do_image_splitting: bool | None = None
    do_pan_and_scan: bool | None = None
    fps: float | None = None
    num_frames: int | None = None
    min_frames: int | None = None
    max_frames: int = 768
    video_tokens: int = 1 << 30  # What a video should fit in, unless num_frames says otherwise.
    video_and_audio_tokens: int = 1 << 30  # The same, with its audio.
    frame_pruning: float = 0  # The share of frame groups to drop.


@dataclass(frozen=True)
class FrameGroup:
    """Consecutive sampled frames that make one piece."""

    number: int  # Its index among all the groups that were sampled.
    seconds: Sequence[float]
    pixels: Pixels
    kept: bool  # Whether it survived frame pruning.


@dataclass(frozen=True)
class ProcessedMedia:
    """One media item's layout in the prompt, and the pixels or features of each of its pieces."""

    layout: Layout
    pixels: Sequence[Pixels] = ()
    boxes: Sequence[Box] = ()  # Of an image: where each piece comes from.
    groups: Sequence[FrameGroup] = ()  # Of a video: all that were sampled.
    tiled_size: Size | None = None  # Of an image, if it was cut into tiles.
    features: Sequence[Floats] = ()  # Of audio: [frames, bands].

    @property
    def size(self) -> Size:
        """The width and height to which the image, or each frame, was resized."""
        if not self.pixels:
            return 0, 0
        _, height, width, _ = self.pixels[0].shape
        return self.tiled_size or (width, height)


class Processor:
    """Prepares a family's media for its towers, and says how they appear in a prompt. This base is
    the processor of a text model. Families that take media override it.
    """

    placeholders: Mapping[str, str] = {}  # By kind of media: the text that a layout replaces.
    control_tokens: Collection[str] = ()  # Texts in its layouts that must each be one token.
    markup_tokens: Collection[str] = ()  # To be hidden like special tokens, though not flagged.
    extra_tokens: Mapping[int, str] = {}  # Control tokens past the end of its tokenizer, by id.
    option_names: ClassVar[frozenset[str]] = frozenset()  # The media options that it alone has.
    size_keys: ClassVar[Mapping[str, str]] = {}  # The field that each key of `size` means.
    position_rule: PositionRule = staticmethod(sequential)
    position_unit = 1  # What that rule adds for a token of text.
    template: str | None = None  # A chat template to use in place of the checkpoint's.
    writes_times = False  # Whether a video's layout, or its pixels, tell each frame's time.
    boxes_in_pixels = False  # It gives boxes in the resized image's pixels, not in fractions.
    takes_typed_markers = False  # Its own client writes each image's marker in the user's text.
    ocr_prompt = DEFAULT_OCR_PROMPT
    field_prompts = FieldPrompts()
    asr_prompt: AsrPrompt | None = None  # Set if it takes audio.
    min_image_tokens = 1  # The fewest tokens that an image can be fitted in.
    low_detail_tokens = 1  # An image's limit under OpenAI's "detail": "low".
    default_tokens = 1  # The most that an image takes by the checkpoint's own settings.
    enough_side: int | None = None  # A larger JPEG may be decoded smaller, down to this.
    token_pixels = 1 << 40  # Pixels per token, if `min_pixels` can enlarge an image.

    def __init__(self, checkpoint: Checkpoint) -> None:
        """A text model reads no settings."""

    @functools.cached_property
    def markers(self) -> Mapping[str, str]:
        """The placeholders, with whatever the chat template writes around them."""
        return self.placeholders

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        raise InputError("this model takes no images")

    def video(self, video: Video, options: SizeOptions) -> ProcessedMedia:
        raise InputError("this model takes no video")

    def audio(self, samples: Samples) -> ProcessedMedia:
        raise InputError("this model cannot hear")

    def video_with_audio(
        self, video: Video, options: SizeOptions, audio: ProcessedMedia
    ) -> ProcessedMedia:
        """Lays out a video with its processed `audio`, which by default follows the frames."""
        visual = self.video(video, options)
        return replace(visual, layout=visual.layout + audio.layout, features=audio.features)

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        """Returns about how many pixels `image` makes of an image of this size, at most."""
        return 0

    def video_pixels(self, video: Video, options: SizeOptions) -> int:
        """Returns about how many pixels `video` keeps, at most. It decodes no frame."""
        return 0


def audio_layout(
    pieces: Sequence[Floats], count: Callable[[int], int], token: str, between: str = ""
) -> ProcessedMedia:
    """Lays out an audio item's pieces. `count` gives a piece's tokens from its number of frames."""
    layout: list[str | Placeholder] = []
    for features in pieces:
        layout += [between, Placeholder(1, count(len(features)), token, encoder=AUDIO)]
    return ProcessedMedia(tuple(layout[1:]), features=pieces)


def as_pixels(image: Image.Image) -> Pixels:
    """Returns a still image as a piece of one frame."""
    return np.asarray(image)[None]


def spread_frames(
    video: Video, options: SizeOptions, default: int, frame_tokens: int, phase: float = 0
) -> list[int]:
    """Divides a video into equal intervals, `default` many unless the request chooses, and returns
    the index of the frame that is `phase` of the way through each.
    """
    count = int(video.duration * options.fps + 1e-6) if options.fps else default
    count = min(count, options.max_frames, options.video_tokens // frame_tokens)
    count = max(1, min(options.num_frames or count, len(video)))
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
        pending.append(np.asarray(resize(frame.image)))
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
