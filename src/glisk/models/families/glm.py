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
from glisk.models.family import Family, Network
from glisk.models.loader import Loader
from glisk.models.processor import Group, Sizing
from glisk.models.rotary import chunked, rope_settings
from glisk.models.vision import rotary_tower
from glisk.models.vision.grids import GridProcessor, bounds
from glisk.models.vision.resampling import cubic
from glisk.models.vision.vit import Block, BlockNames, Head, Vit, VitConfig
from glisk.prompt.layout import Placeholder

TEXT: Json = {"rms_norm_eps": 1e-5, "max_position_embeddings": 32_768}
VISION: Json = {"depth": 24, "hidden_size": 1536, "intermediate_size": 13_696, "num_heads": 12}
VISION |= {"patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2, "image_size": 336}
VISION |= {"hidden_act": "silu", "rms_norm_eps": 1e-5, "attention_bias": False}
START, IMAGE, END, VIDEO = "<|begin_of_image|>", "<|image|>", "<|end_of_image|>", "<|video|>"
MLP = "mlp.gate_proj", "mlp.up_proj"
NAMES = BlockNames(("norm1", "norm2"), ("attn.qkv",), "attn.proj", MLP, "mlp.down_proj")
NORMS = NormNames(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")


class GlmProcessor(GridProcessor):
    video_token, bounds_whole_clip = IMAGE, True

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision, self._video = (
            VISION | checkpoint.config["vision_config"],
            checkpoint.processor("video"),
        )
        self.frames = vision["temporal_patch_size"]
        least, most = bounds(checkpoint.processor("image"), 112 * 112, 15_000 * 28 * 28)
        limits = least / self.frames, most / self.frames  # They count every copy of a still.
        super().__init__(vision["patch_size"] * vision["spatial_merge_size"], IMAGE, limits)
        self.video_bounds = bounds(self._video, 112 * 112, 60_000 * 28 * 28)
        self.placeholders = {"image": IMAGE, "video": VIDEO}
        self.markers = {
            "image": START + IMAGE + END,
            "video": f"<|begin_of_video|>{VIDEO}<|end_of_video|>",
        }

    def enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = max(1, self.cell / min(size))
        return int(size[0] * scale), int(size[1] * scale)

    def sample_indices(self, clip: Clip, sizing: Sizing, most: int) -> list[int]:
        fps, total = sizing.fps or self._video.get("fps", 2), len(clip)
        count = max(1, int(clip.duration * fps + 1e-6))
        most = max(1, min(most, int(self._video.get("max_duration", 300) * fps)))
        if count > most or sizing.num_frames:
            if (count := sizing.num_frames or most) >= total:
                return list(range(total))
            moments = np.linspace(0, total, count)
        else:
            moments = np.arange(count, dtype=np.float64) * (total / clip.duration / fps)
        return sorted({min(total - 1, math.ceil(moment - 1e-4)) for moment in moments})

    def timed(
        self, slot: Placeholder, groups: Sequence[Group], fps: float
    ) -> list[str | Placeholder]:
        return [part for g in groups for part in (START, slot, f"{END}{int(g.seconds[0] + 1e-6)}")]


def _decoder(config: Json) -> DecoderConfig:
    text = TEXT | llama.text_section(config) | {"rope_interleave": True}
    axes = chunked(rope_settings(text, 0).get("mrope_section") or [8, 12, 12])
    return replace(llama.decoder_config(text, "qwen2", axes), norms=NORMS)


def _merger(load: Loader, c: VitConfig, width: int, hidden: int) -> Head:
    ops, merger = load.ops, load.under("merger")
    last_norm = load.norm("post_layernorm", c.width, c.eps, layer_norm=False)
    downsample = load.convolution("downsample", width, c.width, c.merge, c.merge)
    project = merger.linear({"proj": width}, width, bias=False)
    norm = merger.norm("post_projection_norm", width, 1e-5, layer_norm=True)
    up = merger.linear({"gate_proj": hidden, "up_proj": hidden}, width, bias=False, gated=True)
    down = merger.linear({"down_proj": width}, hidden, bias=False)

    def apply(x: Tensor) -> Tensor:
        x = ops.linear(ops.join_rows(ops.norm(x, last_norm), c.merge**2), downsample)
        x = ops.activate(ops.norm(ops.linear(x, project), norm), Activation.GELU)
        return ops.linear(ops.linear(x, up, activation=c.activation), down)

    return Head(c.layers - 1, apply)


def _network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    vision, pixels = VISION | checkpoint.config["vision_config"], checkpoint.processor("image")
    width, eps = vision["hidden_size"], vision["rms_norm_eps"]
    c = replace(
        rotary_tower.tower_config(vision, pixels, width=width, mlp_width=config.width, eps=eps),
        frames=vision["temporal_patch_size"],
        layer_norm=False,
        qkv_bias=vision["attention_bias"],
        other_biases=False,
        resampling=cubic,
    )
    visual, side = (
        load.wherever("downsample.weight", "model.visual", "visual"),
        vision["image_size"] // c.patch,
    )
    blocks = [Block(visual.under(f"blocks.{i}"), NAMES, c) for i in range(c.layers)]
    table = visual.take("embeddings.position_embedding.weight", side * side, c.width).floats()
    heads = [_merger(visual, c, config.width, vision["intermediate_size"])]
    norm = visual.norm("post_conv_layernorm", c.width, c.eps, layer_norm=False)
    patches, table = visual.under("patch_embed.proj"), table.reshape(side, side, -1)
    tower = Vit(c, patches, blocks, table, heads, config.width, norm)
    text = load.wherever("norm.weight", "model.language_model", "model")
    return Network(Decoder(text, load.under("lm_head"), config), tower)


FAMILY = Family(GlmProcessor, _decoder, _network)
