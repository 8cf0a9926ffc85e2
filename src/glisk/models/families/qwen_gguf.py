"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL in GGUF files.

The files have neither pixel limits nor the rate of video positions, so these are as published.
"""

import numpy as np

from glisk.checkpoint.folder import Json
from glisk.checkpoint.gguf.support import (
    Architecture,
    GgufSupport,
    Projector,
    ProjectorType,
    Vision,
    block_names,
    rename_modules,
)
from glisk.checkpoint.stored import StoredTensor

ATTENTION = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
MODULES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}


def _qwen2_vl(projector: Projector) -> Vision:
    vision = _vision_config(projector)
    vision["embed_dim"] = vision["hidden_size"]
    vision["mlp_ratio"] = vision["intermediate_size"] / vision["hidden_size"]
    pixels = _pixel_settings(projector, 3136, 12_845_056)
    tensors = _tensors(projector, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}, {})
    config = {"model_type": "qwen2_vl", "vision_config": vision}
    return Vision(config, pixels, pixels, tensors, text_prefix="model")


def _qwen2_5_vl(projector: Projector) -> Vision:
    vision = _vision_config(projector)
    period = projector.settings["n_wa_pattern"]
    vision["fullatt_block_indexes"] = list(range(period - 1, vision["depth"], period))
    vision["window_size"] = projector.settings.get("window_size", 112)
    vision["tokens_per_second"] = 2
    pixels = _pixel_settings(projector, 3136, 12_845_056)
    mlp = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
    config = {"model_type": "qwen2_5_vl", "vision_config": vision}
    return Vision(config, pixels, pixels, _tensors(projector, mlp, {}), text_prefix="model")


def _qwen3_vl(projector: Projector) -> Vision:
    flags = projector.settings.get("is_deepstack_layers", ())
    layers = [index for index, is_deepstack in enumerate(flags) if is_deepstack]
    vision = _vision_config(projector)
    vision["deepstack_visual_indexes"] = layers
    vision["num_position_embeddings"] = projector.tensors["v.position_embd.weight"].shape[0]
    mergers = {
        f"v.deepstack.{layer}.{theirs}": f"visual.deepstack_merger_list.{number}.{ours}"
        for number, layer in enumerate(layers)
        for theirs, ours in DEEPSTACK.items()
    }
    mlp = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    return Vision(
        config={"model_type": "qwen3_vl", "vision_config": vision},
        image_processor=_pixel_settings(projector, 65_536, 16_777_216),
        video_processor=projector.normalization | {"min_pixels": 4096, "max_pixels": 25_165_824},
        tensors=_tensors(projector, mlp, mergers),
        text_prefix="model",
    )


def _vision_config(projector: Projector) -> Json:
    return projector.vision_config | {
        "depth": projector.settings["block_count"],
        "num_heads": projector.settings["attention.head_count"],
    }


def _pixel_settings(projector: Projector, least: int, most: int) -> Json:
    return projector.normalization | {
        "min_pixels": projector.settings.get("image_min_pixels", least),
        "max_pixels": projector.settings.get("image_max_pixels", most),
    }


def _tensors(
    projector: Projector, mlp_names: dict[str, str], other_modules: dict[str, str]
) -> dict[str, StoredTensor]:
    """Joins what the converter split, the patch embedding and each block's qkv, and renames."""
    tensors = dict(projector.tensors)
    size = projector.vision_config["hidden_size"]
    frames = [tensors.pop("v.patch_embd.weight"), tensors.pop("v.patch_embd.weight.1")]
    tensors["v.patch_embd.weight"] = _stacked(frames, (size, 3, 2, *frames[0].shape[2:]), axis=2)
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        shape = (3 * size, *parts[0].shape[1:])
        tensors[name.replace("attn_q", "attn_qkv")] = _stacked(parts, shape, axis=0)
    blocks = block_names(ATTENTION | mlp_names, projector.settings["block_count"], "visual.blocks")
    return rename_modules(tensors, blocks | MODULES | other_modules)


def _stacked(parts: list[StoredTensor], shape: tuple[int, ...], axis: int) -> StoredTensor:
    return parts[0].derived(shape, lambda: np.stack([part.floats() for part in parts], axis))


SUPPORT = GgufSupport(
    # Without a projector, the decoder is the text model: all three position axes are equal.
    architectures={"qwen2vl": Architecture("qwen2"), "qwen3vl": Architecture("qwen3")},
    projectors={
        "qwen2vl_merger": ProjectorType("qwen2vl", _qwen2_vl),
        "qwen2.5vl_merger": ProjectorType("qwen2vl", _qwen2_5_vl),
        "qwen3vl_merger": ProjectorType("qwen3vl", _qwen3_vl),
    },
)
