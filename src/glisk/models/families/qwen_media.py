"""How the Qwen families size pictures, sample clips and tell the model the time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from PIL import Image

from glisk.checkpoint.folder import Checkpoint, Json
from glisk.errors import InputError
from glisk.media.clip import Clip
from glisk.models.processor import WHOLE, Draft, Group, Processor, Sizing, grouped, still
from glisk.prompt.layout import Slot
from glisk.prompt.positions import grids

START, END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
MAX_ASPECT = 200
FPS, MIN_FRAMES = 2, 4
GROUP_TOKENS = 64  # A long clip loses resolution down to this, and after that frames.
STAMP_TOKENS = 10

# Published configs omit much that equals these.
VISION_DEFAULTS: dict[str, Json] = {
    "qwen2_vl": {"embed_dim": 1280, "mlp_ratio": 4, "hidden_act": "quick_gelu"},
    "qwen2_5_vl": {
        "hidden_act": "silu",
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
        "tokens_per_second": 4,
    },
    "qwen3_vl": {
        "depth": 27,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    },
}


def vision_section(config: Json) -> Json:
    shared = {"depth": 32, "num_heads": 16, "patch_size": 14}
    shared |= {"spatial_merge_size": 2, "temporal_patch_size": 2}
    return shared | VISION_DEFAULTS[config["model_type"]] | dict(config["vision_config"])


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


def _bounds(settings: Json, least: int, most: int) -> tuple[int, int]:
    size = settings.get("size", {})
    return (
        settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels", least),
        settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels", most),
    )


class QwenProcessor(Processor):
    options = frozenset({"min_pixels", "max_pixels"})
    size_keys: ClassVar = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    position_rule = staticmethod(grids)
    low_detail_tokens = 256

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._kind = checkpoint.config["model_type"]
        self._vision = vision = vision_section(checkpoint.config)
        self._cell = cell = vision["patch_size"] * vision["spatial_merge_size"]
        self._frames: int = vision["temporal_patch_size"]
        self._image_bounds = _bounds(checkpoint.processor("image"), 56 * 56, 1280 * 28 * 28)
        self._video = checkpoint.processor("video")
        self._video_bounds = _bounds(self._video, 128 * cell**2, 768 * cell**2)
        self.default_tokens = self._image_bounds[1] // cell**2
        self.markers = {"image": START + IMAGE + END, "video": START + VIDEO + END}
        # Qwen3-VL fences each pair of frames, in place of the whole clip.
        video = self.markers["video"] if self._kind == "qwen3_vl" else VIDEO
        self.placeholders = {"image": IMAGE, "video": video}

    def _grid(
        self, size: tuple[int, int], least: float, most: float, tokens: int | None
    ) -> tuple[int, int]:
        most = min(most, tokens * self._cell**2) if tokens else most
        columns, rows = fit_grid(size, self._cell, min(least, most), most)
        while tokens and columns * rows > tokens:  # Rounding up, or a very narrow picture.
            columns, rows = (columns - 1, rows) if columns > rows else (columns, rows - 1)
        return columns, rows

    def _resize(self, image: Image.Image, grid: tuple[int, int]) -> Image.Image:
        return image.resize((grid[0] * self._cell, grid[1] * self._cell), Image.Resampling.BICUBIC)

    def image(self, image: Image.Image, sizing: Sizing) -> Draft:
        least, most = self._image_bounds
        least, most = sizing.min_pixels or least, sizing.max_pixels or most
        columns, rows = grid = self._grid(image.size, least, most, sizing.max_tokens)
        return Draft((Slot(rows, columns, IMAGE),), [still(self._resize(image, grid))], [WHOLE])

    def video(self, clip: Clip, sizing: Sizing) -> Draft:
        ticks = self._ticks(clip, sizing)
        count = math.ceil(len(ticks) / self._frames)
        # Qwen3-VL's bounds are on the whole clip; a request's are always on one frame.
        share = count * self._frames if self._kind == "qwen3_vl" else 1
        least = sizing.min_pixels or self._video_bounds[0] / share
        most = sizing.max_pixels or self._video_bounds[1] / share
        tokens = max(1, sizing.clip_tokens // count - STAMP_TOKENS)
        tokens = min(tokens, sizing.max_tokens or tokens)
        grid: list[tuple[int, int]] = []  # Set by the first frame, in case the size changes.

        def resize(frame: Image.Image) -> Image.Image:
            grid[:] = grid or [self._grid(frame.size, least, most, tokens)]
            return self._resize(frame, grid[0])

        groups = grouped(clip.sample(ticks), self._frames, resize, sizing.frame_pruning)
        kept = [group for group in groups if group.kept]
        slot = Slot(grid[0][1], grid[0][0], VIDEO)
        layout = self._timed(slot, kept, len(ticks) / clip.duration)
        return Draft(tuple(layout), [group.pixels for group in kept], groups=groups)

    def _ticks(self, clip: Clip, sizing: Sizing) -> list[int]:
        total, pair = len(clip), self._frames
        fitting = max(1, sizing.clip_tokens // (GROUP_TOKENS + STAMP_TOKENS)) * pair
        most = min(self._video.get("max_frames", 768), sizing.max_frames, fitting)
        count = int(clip.duration * (sizing.fps or self._video.get("fps", FPS)) + 1e-6)
        count = min(max(count, self._video.get("min_frames", MIN_FRAMES)), most, total)
        if self._kind != "qwen3_vl":
            count = max(count - count % pair, 1)
        count = min(sizing.num_frames or count, total)
        if self._kind == "qwen3_vl":
            return [round(tick) for tick in np.linspace(0, total - 1, count)]
        return [i * total // count for i in range(count)]

    def _timed(self, slot: Slot, groups: Sequence[Group], fps: float) -> list[str | Slot]:
        """Qwen3-VL writes the time as text. The others make one grid with a time axis."""
        if self._kind == "qwen3_vl":
            stamps = [(group.seconds[0] + group.seconds[-1]) / 2 for group in groups]
            return [part for at in stamps for part in (f"<{at:.1f} seconds>{START}", slot, END)]
        step = np.float32(1)  # In float32, as the model was trained: float64 moves some floors.
        if self._kind == "qwen2_5_vl":
            step = np.float32(self._frames / fps) * np.float32(self._vision["tokens_per_second"])
        return [slot, *(replace(slot, time=int(np.float32(g.number) * step)) for g in groups[1:])]
