"""How the Qwen families size pictures, sample clips and tell the model the time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from glisk.checkpoint.folder import Checkpoint, Json
from glisk.media.clip import Clip
from glisk.models.processor import Group, Sizing
from glisk.models.vision.grids import GridProcessor, bounds
from glisk.prompt.layout import Placeholder

START, END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
FPS, MIN_FRAMES = 2, 4
THIRD_GENERATION = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5")  # They share a tower.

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


def tower_kind(config: Json) -> str:
    return "qwen3_vl" if config["model_type"] in THIRD_GENERATION else str(config["model_type"])


def vision_section(config: Json) -> Json:
    shared = {"depth": 32, "num_heads": 16, "patch_size": 14}
    shared |= {"spatial_merge_size": 2, "temporal_patch_size": 2}
    none: Json = {"deepstack_visual_indexes": []} if config["model_type"] == "qwen3_5" else {}
    return shared | VISION_DEFAULTS[tower_kind(config)] | none | dict(config["vision_config"])


class QwenProcessor(GridProcessor):
    video_token = VIDEO

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._kind, self._vision = tower_kind(checkpoint.config), vision_section(checkpoint.config)
        cell = self._vision["patch_size"] * self._vision["spatial_merge_size"]
        super().__init__(
            cell, IMAGE, bounds(checkpoint.processor("image"), 56 * 56, 1280 * 28 * 28)
        )
        self.frames, self._video = (
            self._vision["temporal_patch_size"],
            checkpoint.processor("video"),
        )
        self.video_bounds = bounds(self._video, 128 * cell**2, 768 * cell**2)
        self.bounds_whole_clip = self._kind == "qwen3_vl"
        self.markers = {"image": START + IMAGE + END, "video": START + VIDEO + END}
        # Qwen3-VL fences each pair of frames, in place of the whole clip.
        video = self.markers["video"] if self._kind == "qwen3_vl" else VIDEO
        self.placeholders = {"image": IMAGE, "video": video}

    def sample_indices(self, clip: Clip, sizing: Sizing, most: int) -> list[int]:
        total, most = len(clip), min(self._video.get("max_frames", 768), most)
        count = int(clip.duration * (sizing.fps or self._video.get("fps", FPS)) + 1e-6)
        count = min(max(count, self._video.get("min_frames", MIN_FRAMES)), most)
        if self._kind != "qwen3_vl":
            count = max(count - count % self.frames, 1)
        count = min(sizing.num_frames or count, total)
        if self._kind == "qwen3_vl":
            return [round(tick) for tick in np.linspace(0, total - 1, count)]
        return [i * total // count for i in range(count)]

    def timed(
        self, slot: Placeholder, groups: Sequence[Group], fps: float
    ) -> list[str | Placeholder]:
        """Qwen3-VL writes the time as text. The others make one grid with a time axis."""
        if self._kind == "qwen3_vl":
            stamps = [(group.seconds[0] + group.seconds[-1]) / 2 for group in groups]
            return [part for at in stamps for part in (f"<{at:.1f} seconds>{START}", slot, END)]
        if self._kind == "qwen2_vl":
            return super().timed(slot, groups, fps)
        # In float32, as the model was trained: float64 moves some floors.
        step = np.float32(self.frames / fps) * np.float32(self._vision["tokens_per_second"])
        return [slot, *(replace(slot, time=int(np.float32(g.number) * step)) for g in groups[1:])]
