"""The processor and the vision tower of Qwen2-VL to Qwen3-VL, Qwen3.5 and the Omni models."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from glisk.checkpoint.folder import Checkpoint
from glisk.media.video import Video
from glisk.models.config import DecoderConfig
from glisk.models.loader import WeightLoader
from glisk.models.processor import FrameGroup, SizeOptions
from glisk.models.vision import rotary_tower
from glisk.models.vision.blocks import VitConfig, load_blocks
from glisk.models.vision.grids import GridProcessor, pixel_bounds
from glisk.models.vision.vit import Projector, Vit, load_merger
from glisk.prompt.layout import Layout, Placeholder
from glisk.utils.types import Json

START = "<|vision_start|>"
END = "<|vision_end|>"
IMAGE = "<|image_pad|>"
VIDEO = "<|video_pad|>"
FPS = 2
MIN_FRAMES = 4
THIRD_GENERATION = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")  # They share a tower.
OMNI_TOWERS = {"qwen2_5_omni": "qwen2_5_vl", "qwen3_omni_moe": "qwen3_vl"}

# Published configs omit much that equals these.
SHARED_VISION_DEFAULTS: Json = {
    "depth": 32,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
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
BLOCK_NAMES = {
    "qwen2_vl": rotary_tower.block_names(("mlp.fc1",), "mlp.fc2"),
    "qwen2_5_vl": rotary_tower.block_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
    "qwen3_vl": rotary_tower.block_names(("mlp.linear_fc1",), "mlp.linear_fc2"),
}


def tower_kind(config: Json) -> str:
    """Returns the generation whose vision tower a model has: qwen2_vl, qwen2_5_vl or qwen3_vl."""
    name = str(config["model_type"]).removesuffix("_thinker")
    return "qwen3_vl" if name in THIRD_GENERATION else OMNI_TOWERS.get(name, name)


def thinker_section(config: Json) -> Json:
    """Returns the settings of the part that writes text, which in most models is the whole."""
    return dict(config.get("thinker_config") or config)


def vision_section(config: Json) -> Json:
    defaults = SHARED_VISION_DEFAULTS | VISION_DEFAULTS[tower_kind(config)]
    if config["model_type"].startswith("qwen3_5"):
        defaults["deepstack_visual_indexes"] = []
    return defaults | dict(thinker_section(config)["vision_config"])


class QwenProcessor(GridProcessor):
    option_names = GridProcessor.option_names | {"min_frames"}
    video_token = VIDEO

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._kind = tower_kind(checkpoint.config)
        self.writes_times = checkpoint.config["model_type"] in THIRD_GENERATION
        self.boxes_in_pixels = self._kind == "qwen2_5_vl"
        self._vision = vision_section(checkpoint.config)
        bounds = pixel_bounds(checkpoint.processor("image"), 56 * 56, 1280 * 28 * 28)
        super().__init__(self._vision, IMAGE, bounds)
        self._video = checkpoint.processor("video")
        self.group_size = self._vision["temporal_patch_size"]
        self.video_bounds = pixel_bounds(self._video, 128 * self.cell**2, 768 * self.cell**2)
        self.bounds_whole_video = self.writes_times
        self.control_tokens = START, END, IMAGE, VIDEO
        self.markers = {"image": START + IMAGE + END, "video": START + VIDEO + END}
        # Qwen3-VL puts the markers around each pair of frames, not around the whole video.
        video = self.markers["video"] if self.writes_times else VIDEO
        self.placeholders = {"image": IMAGE, "video": video}

    def sample_indices(self, video: Video, options: SizeOptions, limit: int) -> list[int]:
        total = len(video)
        fps = options.fps or self._video.get("fps", FPS)
        count = int(video.duration * fps + 1e-6)
        count = max(count, options.min_frames or self._video.get("min_frames", MIN_FRAMES))
        count = min(count, self._video.get("max_frames", 768), limit)
        if not self.writes_times:
            count = max(count - count % self.group_size, 1)
        count = min(options.num_frames or count, total)
        if self.writes_times:
            return [round(index) for index in np.linspace(0, total - 1, count)]
        return [i * total // count for i in range(count)]

    def video_layout(self, grid: Placeholder, groups: Sequence[FrameGroup], fps: float) -> Layout:
        """Writes Qwen3-VL's times as text. The others make one grid with a time axis."""
        if self._kind == "qwen2_vl":
            return super().video_layout(grid, groups, fps)
        if self.writes_times:
            layout: list[str | Placeholder] = []
            for group in groups:
                middle = (group.seconds[0] + group.seconds[-1]) / 2
                layout += [f"<{middle:.1f} seconds>{START}", grid, END]
            return tuple(layout)
        # In float32, as the model was trained: float64 moves some floors.
        step = np.float32(self.group_size / fps) * np.float32(self._vision["tokens_per_second"])
        times = (int(np.float32(group.number) * step) for group in groups[1:])
        return (grid, *(replace(grid, time=time) for time in times))


def tower_config(config: Json, pixels: Json) -> VitConfig:
    kind = tower_kind(config)
    vision = vision_section(config)
    if kind == "qwen2_vl":
        vision["hidden_size"] = vision["embed_dim"]
        vision["intermediate_size"] = int(vision["embed_dim"] * vision["mlp_ratio"])
    tower = rotary_tower.tower_config(vision | {"rms_norm_eps": 1e-6}, pixels)
    tower = replace(tower, frames=vision["temporal_patch_size"])
    if kind != "qwen2_5_vl":
        return tower
    return replace(
        tower,
        layer_norm=False,
        window=vision["window_size"] // (tower.patch_size * tower.merge_size),
        windowed_layers=frozenset(range(tower.layers)) - set(vision["fullatt_block_indexes"]),
    )


def _load_merger(
    load: WeightLoader, config: VitConfig, out_size: int, *, is_deepstack: bool = False
) -> Projector:
    norm_name, names = "ln_q", ("mlp.0", "mlp.2")
    if load.has("norm.weight"):
        norm_name, names = "norm", ("linear_fc1", "linear_fc2")
    norm = config.load_norm(load, norm_name, config.merged_size if is_deepstack else None)
    return load_merger(load, config, out_size, norm, names, postshuffle_norm=is_deepstack)


def load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    load = load.under_any("visual", "model.visual", having="patch_embed.proj.weight")
    vision = vision_section(checkpoint.config)
    config = tower_config(checkpoint.config, checkpoint.processor("image"))
    out_size = decoder.hidden_size
    names = BLOCK_NAMES[tower_kind(checkpoint.config)]
    if load.has("blocks.0.attn.q.weight"):  # As in Qwen2.5-Omni.
        names = replace(names, qkv=("attn.q", "attn.k", "attn.v"))
    blocks = load_blocks(load.under("blocks"), names, config)
    merger = _load_merger(load.under("merger"), config, out_size)
    deepstack = []
    for number, layer in enumerate(vision.get("deepstack_visual_indexes", ())):
        module = load.under(f"deepstack_merger_list.{number}")
        deepstack.append((layer, _load_merger(module, config, out_size, is_deepstack=True)))
    positions = None
    if cells := vision.get("num_position_embeddings"):
        table = load.take("pos_embed.weight", cells, config.hidden_size).floats()
        positions = config.position_embedding(table, math.isqrt(cells))
    patches = load.under("patch_embed.proj")
    return Vit(config, patches, blocks, merger, out_size, positions, deepstack=deepstack)
