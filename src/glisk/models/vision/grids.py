"""Media for the families that resize to whole cells, and keep a picture's own proportions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from PIL import Image

from glisk.checkpoint.folder import Json
from glisk.errors import InputError
from glisk.media.clip import Clip, Frame
from glisk.models.processor import WHOLE, Group, ProcessedMedia, Processor, Sizing, grouped, still
from glisk.prompt.layout import Placeholder
from glisk.prompt.positions import grids

CLIP_MEAN = 0.48145466, 0.4578275, 0.40821073
CLIP_STD = 0.26862954, 0.26130258, 0.27577711
MAX_ASPECT = 200
GROUP_TOKENS = 64  # A long clip loses resolution down to this, and after that frames.
STAMP_TOKENS = 10


def fit_grid(size: tuple[int, int], cell: int, least: float, most: float) -> tuple[int, int]:
    """Columns and rows of cells whose area is near the picture's, and within these pixel counts."""
    width, height = size
    if max(size) > MAX_ASPECT * min(size):
        raise InputError(f"{width}x{height} is more than {MAX_ASPECT} times as long as it is wide")
    grid = [round(side / cell) for side in size]
    if math.prod(grid) * cell**2 > most:
        shrink = math.sqrt(height * width / most)
        grid = [math.floor(side / shrink / cell) for side in size]
    elif math.prod(grid) * cell**2 < least:
        grow = math.sqrt(least / (height * width))
        grid = [math.ceil(side * grow / cell) for side in size]
    return max(1, grid[0]), max(1, grid[1])


def bounds(settings: Json, least: int, most: int) -> tuple[int, int]:
    size = settings.get("size", {})
    return (
        settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels", least),
        settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels", most),
    )


class GridProcessor(Processor):
    """Bounds are the least and most pixels. A family with video sets the rest in its own init."""

    options = frozenset({"min_pixels", "max_pixels"})
    size_keys: ClassVar = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    position_rule = staticmethod(grids)
    low_detail_tokens = 256

    frames = 2  # In a group.
    video_token: str
    video_bounds: tuple[float, float]
    bounds_whole_clip = False  # Or else each frame. A request's bounds are always on one frame.

    def __init__(self, cell: int, image_token: str, image_bounds: tuple[float, float]) -> None:
        self.cell, self.image_token, self.image_bounds = cell, image_token, image_bounds
        self.default_tokens = int(image_bounds[1]) // cell**2

    def slot(self, columns: int, rows: int) -> Placeholder:
        return Placeholder(rows, columns, self.image_token)

    def enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size from which the grid is worked out."""
        return size

    def sample_indices(self, clip: Clip, sizing: Sizing, most: int) -> list[int]:
        """The frames to sample: no more than `most`, unless the request gives a number."""
        raise InputError("this model takes no video")

    def painted(self, frame: Frame) -> Frame:
        return frame

    def timed(
        self, slot: Placeholder, groups: Sequence[Group], fps: float
    ) -> list[str | Placeholder]:
        """As it stands, one grid whose time axis counts the groups."""
        return [slot, *(replace(slot, time=group.number) for group in groups[1:])]

    def _grid(
        self, size: tuple[int, int], least: float, most: float, tokens: int | None
    ) -> tuple[int, int]:
        most = min(most, tokens * self.cell**2) if tokens else most
        columns, rows = fit_grid(self.enlarged(size), self.cell, min(least, most), most)
        # Rounding up, a very narrow picture, or a family's own extra embeddings.
        while tokens and self.slot(columns, rows).tokens > tokens:
            columns, rows = (columns - 1, rows) if columns > rows else (columns, rows - 1)
        return columns, rows

    def _resize(self, image: Image.Image, grid: tuple[int, int]) -> Image.Image:
        return image.resize((grid[0] * self.cell, grid[1] * self.cell), Image.Resampling.BICUBIC)

    def image(self, image: Image.Image, sizing: Sizing) -> ProcessedMedia:
        least, most = self.image_bounds
        least, most = sizing.min_pixels or least, sizing.max_pixels or most
        grid = self._grid(image.size, least, most, sizing.max_tokens)
        return ProcessedMedia((self.slot(*grid),), [still(self._resize(image, grid))], [WHOLE])

    def video(self, clip: Clip, sizing: Sizing) -> ProcessedMedia:
        fitting = max(1, sizing.clip_tokens // (GROUP_TOKENS + STAMP_TOKENS)) * self.frames
        sample_indices = self.sample_indices(
            clip, sizing, min(sizing.max_frames, fitting, len(clip))
        )
        count = math.ceil(len(sample_indices) / self.frames)
        share = count * self.frames if self.bounds_whole_clip else 1
        least = sizing.min_pixels or self.video_bounds[0] / share
        most = sizing.max_pixels or self.video_bounds[1] / share
        tokens = max(1, sizing.clip_tokens // count - STAMP_TOKENS)
        tokens = min(tokens, sizing.max_tokens or tokens)
        grid: list[tuple[int, int]] = []  # Set by the first frame, in case the size changes.

        def resize(frame: Image.Image) -> Image.Image:
            grid[:] = grid or [self._grid(frame.size, least, most, tokens)]
            return self._resize(frame, grid[0])

        frames = map(self.painted, clip.sample(sample_indices))
        groups = grouped(frames, self.frames, resize, sizing.frame_pruning)
        kept = [group for group in groups if group.kept]
        slot = Placeholder(grid[0][1], grid[0][0], self.video_token)
        layout = self.timed(slot, kept, len(sample_indices) / clip.duration)
        return ProcessedMedia(tuple(layout), [group.pixels for group in kept], groups=groups)
