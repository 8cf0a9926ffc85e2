"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: the networks. Their media rules are in `qwen_media`."""

import math
from dataclasses import replace

from glisk.backends.ops import Activation, Tensor
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.families import llama
from glisk.models.families.qwen_media import QwenProcessor, tower_kind, vision_section
from glisk.models.family import Family, Network
from glisk.models.loader import Loader
from glisk.models.rotary import chunked, interleaved, rope_settings
from glisk.models.vision import rotary_tower
from glisk.models.vision.vit import Block, BlockNames, Head, Vit, VitConfig

MLP_NAMES = {
    "qwen2_vl": (("mlp.fc1",), "mlp.fc2"),
    "qwen2_5_vl": (("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
    "qwen3_vl": (("mlp.linear_fc1",), "mlp.linear_fc2"),
}


def decoder_config(config: Json) -> DecoderConfig:
    third = tower_kind(config) == "qwen3_vl"
    defaults = {"rope_theta": 500_000} if third else {"rope_theta": 1_000_000, "rms_norm_eps": 1e-5}
    text = {"max_position_embeddings": 32_768} | defaults | llama.text_section(config)
    sections = rope_settings(text, 0).get("mrope_section")
    if third:
        return llama.decoder_config(text, "qwen3", interleaved(sections or [24, 20, 20]))
    return llama.decoder_config(text, "qwen2", chunked(sections or [16, 24, 24]))


def tower_config(config: Json, pixels: Json) -> VitConfig:
    kind, vision = tower_kind(config), vision_section(config)
    width = vision["embed_dim" if kind == "qwen2_vl" else "hidden_size"]
    patch, merge, depth = vision["patch_size"], vision["spatial_merge_size"], vision["depth"]
    full = vision["fullatt_block_indexes"] if kind == "qwen2_5_vl" else range(depth)
    hidden = int(width * vision["mlp_ratio"]) if kind == "qwen2_vl" else vision["intermediate_size"]
    return replace(
        rotary_tower.tower_config(vision, pixels, width=width, mlp_width=hidden, eps=1e-6),
        frames=vision["temporal_patch_size"],
        layer_norm=kind != "qwen2_5_vl",
        window=vision.get("window_size", 0) // (patch * merge),
        windowed_layers=frozenset(range(depth)) - frozenset(full),
    )


def _merger(load: Loader, c: VitConfig, out_width: int, layer: int, *, norm_joined: bool) -> Head:
    ops, joined = load.ops, c.width * c.merge**2
    names = (
        ("norm", "linear_fc1", "linear_fc2")
        if load.has("norm.weight")
        else ("ln_q", "mlp.0", "mlp.2")
    )
    norm = load.norm(names[0], joined if norm_joined else c.width, c.eps, layer_norm=c.layer_norm)
    up = load.linear({names[1]: joined}, joined, bias=True)
    down = load.linear({names[2]: out_width}, joined, bias=True)

    def apply(x: Tensor) -> Tensor:
        x = ops.join_rows(x if norm_joined else ops.norm(x, norm), c.merge**2)
        x = ops.linear(x, up, norm=norm if norm_joined else None, activation=Activation.GELU)
        return ops.linear(x, down)

    return Head(layer, apply)


def _tower(checkpoint: Checkpoint, load: Loader, out_width: int) -> Vit:
    vision = vision_section(checkpoint.config)
    c = tower_config(checkpoint.config, checkpoint.processor("image"))
    names = BlockNames(
        ("norm1", "norm2"), ("attn.qkv",), "attn.proj", *MLP_NAMES[tower_kind(checkpoint.config)]
    )
    blocks = [Block(load.under(f"blocks.{i}"), names, c) for i in range(c.layers)]
    heads = [_merger(load.under("merger"), c, out_width, c.layers - 1, norm_joined=False)]
    heads += [
        _merger(load.under(f"deepstack_merger_list.{i}"), c, out_width, layer, norm_joined=True)
        for i, layer in enumerate(vision.get("deepstack_visual_indexes", ()))
    ]
    table = None
    if cells := vision.get("num_position_embeddings"):
        table = load.take("pos_embed.weight", cells, c.width).floats()
        table = table.reshape(math.isqrt(cells), -1, c.width)
    return Vit(c, load.under("patch_embed.proj"), blocks, table, heads, out_width)


def network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    visual = load.wherever("patch_embed.proj.weight", "visual", "model.visual")
    tower = _tower(checkpoint, visual, config.width)
    text = load.wherever("norm.weight", "model", "model.language_model")
    return Network(Decoder(text, load.under("lm_head"), config), tower)


FAMILY = Family(QwenProcessor, decoder_config, network)
