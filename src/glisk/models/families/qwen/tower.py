"""The vision tower of Qwen2-VL to Qwen3-VL, which Qwen3.5 and the Omni models share."""

import math
from dataclasses import replace

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.models.config import DecoderConfig
from glisk.models.families.qwen.processor import tower_kind, vision_section
from glisk.models.loader import WeightLoader
from glisk.models.vision import rotary_tower
from glisk.models.vision.blocks import VitConfig, load_blocks
from glisk.models.vision.vit import Vit, VitHead

BLOCK_NAMES = {
    "qwen2_vl": rotary_tower.block_names(("mlp.fc1",), "mlp.fc2"),
    "qwen2_5_vl": rotary_tower.block_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
    "qwen3_vl": rotary_tower.block_names(("mlp.linear_fc1",), "mlp.linear_fc2"),
}


def tower_config(config: Json, pixels: Json) -> VitConfig:
    kind = tower_kind(config)
    vision = vision_section(config)
    if kind == "qwen2_vl":
        hidden_size = vision["embed_dim"]
        intermediate_size = int(hidden_size * vision["mlp_ratio"])
    else:
        hidden_size = vision["hidden_size"]
        intermediate_size = vision["intermediate_size"]
    tower = rotary_tower.tower_config(
        vision, pixels, hidden_size=hidden_size, intermediate_size=intermediate_size, eps=1e-6
    )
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
    load: WeightLoader, config: VitConfig, out_size: int, after_layer: int, *, norm_merged: bool
) -> VitHead:
    """Loads an MLP over a token's patches. Its norm is on them all together, or else on each."""
    ops = load.ops
    size = config.merged_size
    norm_name, up_name, down_name = "ln_q", "mlp.0", "mlp.2"
    if load.has("norm.weight"):
        norm_name, up_name, down_name = "norm", "linear_fc1", "linear_fc2"
    norm = config.load_norm(load, norm_name, size if norm_merged else config.hidden_size)
    up = load.linear({up_name: size}, size, bias=True)
    down = load.linear({down_name: out_size}, size, bias=True)

    def merge(x: Tensor) -> Tensor:
        if not norm_merged:
            x = ops.norm(x, norm)
        x = ops.join_rows(x, config.patches_per_token)
        x = ops.linear(x, up, norm=norm if norm_merged else None, activation=Activation.GELU)
        return ops.linear(x, down)

    return VitHead(after_layer, merge)


def load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    load = load.under_any("visual", "model.visual", having="patch_embed.proj.weight")
    vision = vision_section(checkpoint.config)
    config = tower_config(checkpoint.config, checkpoint.processor("image"))
    out_size = decoder.hidden_size
    names = BLOCK_NAMES[tower_kind(checkpoint.config)]
    if load.has("blocks.0.attn.q.weight"):  # As in Qwen2.5-Omni.
        names = replace(names, qkv=("attn.q", "attn.k", "attn.v"))
    blocks = load_blocks(load.under("blocks"), names, config)
    last_layer = config.layers - 1
    heads = [_load_merger(load.under("merger"), config, out_size, last_layer, norm_merged=False)]
    for number, layer in enumerate(vision.get("deepstack_visual_indexes", ())):
        merger = load.under(f"deepstack_merger_list.{number}")
        heads.append(_load_merger(merger, config, out_size, layer, norm_merged=True))
    positions = None
    if cells := vision.get("num_position_embeddings"):
        table = load.take("pos_embed.weight", cells, config.hidden_size).floats()
        positions = config.stretched(table, math.isqrt(cells))
    return Vit(config, load.under("patch_embed.proj"), blocks, heads, out_size, positions)
