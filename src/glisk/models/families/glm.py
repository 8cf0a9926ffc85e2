"""GLM-4.1V: a Qwen-like tower with a bicubic position table, and four norms in each layer."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from glisk.backends.ops import Activation, Tensor
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.media.clip import Clip
from glisk.models.config import DecoderConfig, NormNames
from glisk.models.decoder import Decoder
from glisk.models.families import llama
from glisk.models.family import Family
from glisk.models.loader import Loader
from glisk.models.processor import FrameGroup, Sizing
from glisk.models.rotary import chunked, mrope_sections
from glisk.models.vision import rotary_tower
from glisk.models.vision.grids import Bounds, GridProcessor, pixel_bounds
from glisk.models.vision.resampling import cubic
from glisk.models.vision.vit import Head, Vit, VitConfig, load_blocks
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import VISION

TEXT_DEFAULTS: Json = {"rms_norm_eps": 1e-5, "max_position_embeddings": 32_768}
VISION_DEFAULTS: Json = {
    "depth": 24,
    "hidden_size": 1536,
    "intermediate_size": 13_696,
    "num_heads": 12,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "image_size": 336,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
}
START = "<|begin_of_image|>"
IMAGE = "<|image|>"
END = "<|end_of_image|>"
VIDEO = "<|video|>"
BLOCK_NAMES = rotary_tower.block_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
NORMS = NormNames(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")


class GlmProcessor(GridProcessor):
    video_token = IMAGE
    bounds_whole_clip = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        self.group_size = vision["temporal_patch_size"]
        # The checkpoint's bounds count every copy of a still.
        least, most = pixel_bounds(checkpoint.processor("image"), 112 * 112, 15_000 * 28 * 28)
        super().__init__(vision, IMAGE, Bounds(least / self.group_size, most / self.group_size))
        self._video = checkpoint.processor("video")
        self.video_bounds = pixel_bounds(self._video, 112 * 112, 60_000 * 28 * 28)
        self.placeholders = {"image": IMAGE, "video": VIDEO}
        self.markers = {
            "image": START + IMAGE + END,
            "video": f"<|begin_of_video|>{VIDEO}<|end_of_video|>",
        }

    def enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = max(1, self.cell / min(size))
        return int(size[0] * scale), int(size[1] * scale)

    def sample_indices(self, clip: Clip, sizing: Sizing, most: int) -> list[int]:
        total = len(clip)
        fps = sizing.fps or self._video.get("fps", 2)
        count = max(1, int(clip.duration * fps + 1e-6))
        most = max(1, min(most, int(self._video.get("max_duration", 300) * fps)))
        if count > most or sizing.num_frames:
            count = sizing.num_frames or most
            if count >= total:
                return list(range(total))
            moments = np.linspace(0, total, count)
        else:
            moments = np.arange(count, dtype=np.float64) * (total / clip.duration / fps)
        return sorted({min(total - 1, math.ceil(moment - 1e-4)) for moment in moments})

    def video_layout(
        self, placeholder: Placeholder, groups: Sequence[FrameGroup], fps: float
    ) -> list[str | Placeholder]:
        """Lays each group out as a picture, followed by its time in whole seconds."""
        layout: list[str | Placeholder] = []
        for group in groups:
            layout += [START, placeholder, f"{END}{int(group.seconds[0] + 1e-6)}"]
        return layout


def _config(config: Json) -> DecoderConfig:
    text = TEXT_DEFAULTS | llama.text_section(config) | {"rope_interleave": True}
    axes = chunked(mrope_sections(text, [8, 12, 12]))
    return replace(llama.plain_config(text, "qwen2", axes), norms=NORMS)


def _load_merger(load: Loader, config: VitConfig, out_size: int, intermediate_size: int) -> Head:
    ops = load.ops
    merger = load.under("merger")
    tower_norm = config.load_norm(load, "post_layernorm")
    kernel = (config.merge_size, config.merge_size)
    downsample = load.under("downsample").convolution(out_size, config.hidden_size, *kernel)
    projection = merger.linear({"proj": out_size}, out_size, bias=False)
    norm = merger.layer_norm("post_projection_norm", out_size, 1e-5)
    parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
    gate_up = merger.linear(parts, out_size, bias=False, gated=True)
    down = merger.linear({"down_proj": out_size}, intermediate_size, bias=False)

    def merge(x: Tensor) -> Tensor:
        x = ops.join_rows(ops.norm(x, tower_norm), config.patches_per_token)
        x = ops.linear(x, downsample)
        x = ops.linear(x, projection)
        x = ops.activate(ops.norm(x, norm), Activation.GELU)
        x = ops.linear(x, gate_up, activation=config.activation)
        return ops.linear(x, down)

    return Head(config.layers - 1, merge)


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: Loader) -> Vit:
    load = load.under_any("model.visual", "visual", having="downsample.weight")
    vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
    config = rotary_tower.tower_config(
        vision,
        checkpoint.processor("image"),
        hidden_size=vision["hidden_size"],
        intermediate_size=decoder.hidden_size,  # Its own `intermediate_size` is the merger's.
        eps=vision["rms_norm_eps"],
    )
    config = replace(
        config,
        frames=vision["temporal_patch_size"],
        layer_norm=False,
        qkv_bias=vision["attention_bias"],
        other_biases=False,
        resampling=cubic,
    )
    side = vision["image_size"] // config.patch_size
    table = load.take("embeddings.position_embedding.weight", side * side, config.hidden_size)
    return Vit(
        config,
        load.under("patch_embed.proj"),
        load_blocks(load.under("blocks"), BLOCK_NAMES, config),
        [_load_merger(load, config, decoder.hidden_size, vision["intermediate_size"])],
        decoder.hidden_size,
        position_table=table.floats().reshape(side, side, -1),
        patch_norm=config.load_norm(load, "post_conv_layernorm"),
    )


def _load_decoder(config: DecoderConfig, load: Loader) -> Decoder:
    text = load.under_any("model.language_model", "model", having="norm.weight")
    return Decoder(text, load.under("lm_head"), config)


FAMILY = Family(GlmProcessor, _config, _load_decoder, encoders={VISION: _load_tower})
