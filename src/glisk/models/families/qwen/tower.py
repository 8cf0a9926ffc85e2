"""The vision tower of Qwen2-VL to Qwen3-VL, which Qwen3.5 and the Omni models share."""

import math
from dataclasses import replace

from glisk.checkpoint.folder import Checkpoint
from glisk.models.config import DecoderConfig
from glisk.models.families.qwen.processor import tower_kind, vision_section
from glisk.models.loader import WeightLoader
from glisk.models.vision import rotary_tower
from glisk.models.vision.blocks import VitConfig, load_blocks
from glisk.models.vision.mergers import load_merger
from glisk.models.vision.vit import Projector, Vit
from glisk.utils.types import Json

BLOCK_NAMES = {
    "qwen2_vl": rotary_tower.block_names(("mlp.fc1",), "mlp.fc2"),
    "qwen2_5_vl": rotary_tower.block_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
    "qwen3_vl": rotary_tower.block_names(("mlp.linear_fc1",), "mlp.linear_fc2"),
}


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
