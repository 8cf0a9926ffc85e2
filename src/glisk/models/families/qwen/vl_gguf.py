"""Qwen2-VL to Qwen3-VL in GGUF files.

The files have neither pixel limits nor the rate of video positions, so these are as published.
"""

from glisk.checkpoint.gguf import support
from glisk.models.vision import rotary_tower

MODULES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
THIRD_GENERATION = {  # By the architecture of the language model.
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
QWEN2_PIXEL_BOUNDS = 3136, 12_845_056
DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}


def _qwen2_vl(projector: support.ProjectorFile) -> support.ConvertedProjector:
    vision = rotary_tower.gguf_config(projector)
    vision["embed_dim"] = vision["hidden_size"]
    vision["mlp_ratio"] = vision["intermediate_size"] / vision["hidden_size"]
    modules = _prepare_modules(projector, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}, {})
    config = {"model_type": "qwen2_vl", "vision_config": vision}
    return projector.converted(config, modules, projector.pixel_settings(*QWEN2_PIXEL_BOUNDS))


def _qwen2_5_vl(projector: support.ProjectorFile) -> support.ConvertedProjector:
    vision = rotary_tower.gguf_config(projector)
    period = projector.settings["n_wa_pattern"]
    vision["fullatt_block_indexes"] = list(range(period - 1, vision["depth"], period))
    vision["window_size"] = projector.settings.get("window_size", 112)
    vision["tokens_per_second"] = 2
    mlp = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
    config = {"model_type": "qwen2_5_vl", "vision_config": vision}
    modules = _prepare_modules(projector, mlp, {})
    return projector.converted(config, modules, projector.pixel_settings(*QWEN2_PIXEL_BOUNDS))


def _qwen3_vl(projector: support.ProjectorFile) -> support.ConvertedProjector:
    flags = projector.settings.get("is_deepstack_layers", ())
    layers = [index for index, is_deepstack in enumerate(flags) if is_deepstack]
    vision = rotary_tower.gguf_config(projector)
    vision["deepstack_visual_indexes"] = layers
    vision["num_position_embeddings"] = projector.tensors["v.position_embd.weight"].shape[0]
    mergers = {
        f"v.deepstack.{layer}.{theirs}": f"visual.deepstack_merger_list.{number}.{ours}"
        for number, layer in enumerate(layers)
        for theirs, ours in DEEPSTACK.items()
    }
    mlp = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    modules = _prepare_modules(projector, mlp, mergers | {"v.position_embd": "visual.pos_embed"})
    config = {"model_type": THIRD_GENERATION[projector.architecture], "vision_config": vision}
    pixels = projector.pixel_settings(65_536, 16_777_216)
    video_pixels = projector.normalization | {"min_pixels": 4096, "max_pixels": 25_165_824}
    return projector.converted(config, modules, pixels, video_pixels=video_pixels)


def _prepare_modules(
    projector: support.ProjectorFile, mlp_names: dict[str, str], other_modules: dict[str, str]
) -> dict[str, str]:
    """Rejoins the split patch embedding and qkv. Returns transformers' name for each module."""
    tensors = projector.tensors
    size = projector.vision_config["hidden_size"]
    projector.join_frames()
    if "v.position_embd" not in other_modules:  # Early converters wrote a dummy.
        tensors.pop("v.position_embd.weight", None)
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        shape = (3 * size, *parts[0].shape[1:])
        tensors[name.replace("attn_q", "attn_qkv")] = support.stacked(parts, shape, axis=0)
    blocks = projector.block_names(rotary_tower.GGUF_BLOCK_NAMES | mlp_names, "visual.blocks")
    return blocks | MODULES | other_modules


SUPPORT = support.GgufSupport(
    # Without a projector, the decoder is the text model: all three position axes are equal.
    architectures={
        "qwen2vl": support.GgufArchitecture("qwen2"),
        "qwen3vl": support.GgufArchitecture("qwen3"),
    },
    projectors={
        "qwen2vl_merger": support.ProjectorType(("qwen2vl",), _qwen2_vl),
        "qwen2.5vl_merger": support.ProjectorType(("qwen2vl",), _qwen2_5_vl),
        "qwen3vl_merger": support.ProjectorType(tuple(THIRD_GENERATION), _qwen3_vl),
    },
)
