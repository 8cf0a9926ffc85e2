"""The processor of families with dynamic resolution, which keep an image's aspect ratio."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from PIL import Image

from glisk.errors import InputError
from glisk.media.appearance import Size
from glisk.media.video import Frame, Video
from glisk.models.processor import (
    WHOLE,
    FrameGroup,
    ProcessedMedia,
    Processor,
    SizeOptions,
    as_pixels,
    group_frames,
)
from glisk.prompt.layout import Layout, Placeholder
from glisk.prompt.positions import grids
from glisk.utils.types import Json

CLIP_NORMALIZATION: Json = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
MAX_ASPECT = 200
GROUP_TOKENS = 64  # A long video loses resolution down to this, and after that frames.
TIMESTAMP_TOKENS = 10


class PixelBounds(NamedTuple):
    min_pixels: float
    max_pixels: float


class VideoPlan(NamedTuple):
    indices: list[int]
    bounds: PixelBounds  # For each frame.
    tokens: int  # The limit for each group of frames.


def pixel_bounds(settings: Json, min_pixels: int, max_pixels: int) -> PixelBounds:
    """Reads a processor's bounds, under any of their names. The arguments are the defaults."""
    size = settings.get("size", {})
    low = size.get("shortest_edge") or size.get("min_pixels", min_pixels)
    high = size.get("longest_edge") or size.get("max_pixels", max_pixels)
    return PixelBounds(settings.get("min_pixels") or low, settings.get("max_pixels") or high)


def fit_grid(size: Size, cell: int, min_pixels: float, max_pixels: float) -> tuple[int, int]:
    """Returns the columns and rows of cells that Qwen's `smart_resize` gives for these bounds."""
    width, height = size
    if max(size) > MAX_ASPECT * min(size):
        raise InputError(f"{width}x{height} is more than {MAX_ASPECT} times as long as it is wide")
    columns, rows = (round(side / cell) for side in size)
    if columns * rows * cell**2 > max_pixels:
        shrink = math.sqrt(height * width / max_pixels)
        columns, rows = (math.floor(side / shrink / cell) for side in size)
    elif columns * rows * cell**2 < min_pixels:
        grow = math.sqrt(min_pixels / (height * width))
        columns, rows = (math.ceil(side * grow / cell) for side in size)
    return max(1, columns), max(1, rows)


def _bounds(defaults: PixelBounds, options: SizeOptions) -> PixelBounds:
    """Overrides the checkpoint's bounds by a request's. An explicit size is not enlarged."""
    min_pixels = 1 if options.resized_width else defaults.min_pixels
    return PixelBounds(options.min_pixels or min_pixels, options.max_pixels or defaults.max_pixels)


def _wanted_size(size: Size, options: SizeOptions) -> Size:
    return options.resized_width or size[0], options.resized_height or size[1]


class GridProcessor(Processor):
    """Resizes an image to a grid of cells, each the square of pixels that becomes one token. A
    family that takes video sets the video attributes, and overrides `sample_indices`.
    """

    option_names = frozenset(
        {"min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"}
    )
    size_keys: ClassVar = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    position_rule = staticmethod(grids)
    low_detail_tokens = 256
    resampling = Image.Resampling.BICUBIC
    enlarges_thin = False  # An image is first enlarged to be at least one cell across.

    group_size = 2  # Frames in a piece.
    video_token: str
    video_bounds: PixelBounds
    bounds_whole_video = False  # Or else each frame, as a request's bounds always do.

    def __init__(self, vision: Json, image_token: str, image_bounds: PixelBounds) -> None:
        self.cell: int = vision["patch_size"] * vision["spatial_merge_size"]
        self.token_pixels = self.cell**2
        self.image_token = image_token
        self.placeholders = {"image": image_token}
        self.image_bounds = image_bounds
        self.default_tokens = int(image_bounds.max_pixels) // self.cell**2

    def image_placeholder(self, columns: int, rows: int) -> Placeholder:
        return Placeholder(rows, columns, self.image_token)

    def enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        """Returns the size from which the grid is worked out."""
        width, height = size
        if self.enlarges_thin and height < self.cell:
            width, height = round(width * self.cell / height), self.cell
        if self.enlarges_thin and width < self.cell:
            width, height = self.cell, round(height * self.cell / width)
        return width, height

    def sample_indices(self, video: Video, options: SizeOptions, limit: int) -> list[int]:
        """Chooses frames: no more than `limit`, unless the request gives a number."""
        raise InputError("this model takes no video")

    def annotated(self, frame: Frame) -> Frame:
        """Returns the frame with whatever the family draws on it."""
        return frame

    def video_layout(self, grid: Placeholder, groups: Sequence[FrameGroup], fps: float) -> Layout:
        """Lays a video out. By default it is one grid, whose time axis counts the groups."""
        return (grid, *(replace(grid, time=group.number) for group in groups[1:]))

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        grid = self._image_grid(image.size, options)
        pixels = as_pixels(self._resize(image, grid))
        return ProcessedMedia((self.image_placeholder(*grid),), [pixels], [WHOLE])

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        return math.prod(self._image_grid(size, options)) * self.cell**2

    def video_pixels(self, video: Video, options: SizeOptions) -> int:
        plan = self._plan(video, options)
        grid = self._grid(_wanted_size(video.size, options), plan.bounds, plan.tokens)
        return (len(plan.indices) + 2 * self.group_size) * math.prod(grid) * self.cell**2

    def video(self, video: Video, options: SizeOptions) -> ProcessedMedia:
        indices, bounds, tokens = self._plan(video, options)
        grid = None

        def resize(image: Image.Image) -> Image.Image:
            nonlocal grid  # The first frame sets it, in case the size changes.
            grid = grid or self._grid(_wanted_size(image.size, options), bounds, tokens)
            return self._resize(image, grid)

        frames = map(self.annotated, video.sample(indices))
        groups = group_frames(frames, self.group_size, resize, options.frame_pruning)
        kept = [group for group in groups if group.kept]
        _, height, width, _ = kept[0].pixels.shape
        placeholder = Placeholder(height // self.cell, width // self.cell, self.video_token)
        layout = self.video_layout(placeholder, kept, len(indices) / video.duration)
        return ProcessedMedia(layout, [group.pixels for group in kept], groups=groups)

    def _plan(self, video: Video, options: SizeOptions) -> VideoPlan:
        fitting_groups = max(1, options.video_tokens // (GROUP_TOKENS + TIMESTAMP_TOKENS))
        max_frames = min(options.max_frames, fitting_groups * self.group_size, len(video))
        indices = self.sample_indices(video, options, max_frames)
        group_count = math.ceil(len(indices) / self.group_size)
        sharing = group_count * self.group_size if self.bounds_whole_video else 1
        defaults = PixelBounds(*(bound / sharing for bound in self.video_bounds))
        min_pixels, max_pixels = _bounds(defaults, options)
        if options.total_pixels:
            max_pixels = min(max_pixels, options.total_pixels / group_count)
        tokens = max(1, options.video_tokens // group_count - TIMESTAMP_TOKENS)
        tokens = min(tokens, options.max_tokens or tokens)
        return VideoPlan(indices, PixelBounds(min_pixels, max_pixels), tokens)

    def _image_grid(self, size: Size, options: SizeOptions) -> tuple[int, int]:
        bounds = _bounds(self.image_bounds, options)
        return self._grid(_wanted_size(size, options), bounds, options.max_tokens)

    def _grid(self, size: Size, bounds: PixelBounds, tokens: int | None) -> tuple[int, int]:
        """Returns the columns and rows for an image of this size, within any limit on tokens."""
        max_pixels = min(bounds.max_pixels, tokens * self.cell**2) if tokens else bounds.max_pixels
        min_pixels = min(bounds.min_pixels, max_pixels)
        columns, rows = fit_grid(self.enlarged(size), self.cell, min_pixels, max_pixels)
        # Rounding up, a very narrow image or a family's extra embeddings may exceed the limit.
        while tokens and self.image_placeholder(columns, rows).tokens > tokens:
            if columns > rows:
                columns -= 1
            else:
                rows -= 1
        return columns, rows

    def _resize(self, image: Image.Image, grid: tuple[int, int]) -> Image.Image:
        columns, rows = grid
        return image.resize((columns * self.cell, rows * self.cell), self.resampling)
