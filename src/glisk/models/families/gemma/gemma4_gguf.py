"""Gemma 4 in GGUF files.

The files do not say whether attention within an image is bidirectional. As published, it is in the
models that have no per-layer embeddings.
"""

import math

from glisk.checkpoint.gguf import support
from glisk.checkpoint.stored import StoredTensor
from glisk.models.families.gemma import gemma4_audio, gemma4_vision
from glisk.models.vision import siglip
from glisk.utils.types import Json

TEXT_NAMES = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in support.EXPERT_PARTS},
}
BLOCK_LAYERS = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "attn_out": "self_attn.o_proj",
}
BLOCK_NORMS = {
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
TOWER = "model.vision_tower"
MODULES = {
    "v": TOWER,
    "v.patch_embd": f"{TOWER}.patch_embedder.input_proj",
    "mm.input_projection": "model.embed_vision.embedding_projection",
}
EMBEDDER = "model.vision_embedder"
UNIFIED_MODULES = {
    "v.patch_embd": f"{EMBEDDER}.patch_dense",
    "v.patch_norm.1": f"{EMBEDDER}.patch_ln1",
    "v.patch_norm.2": f"{EMBEDDER}.patch_ln2",
    "v.patch_norm.3": f"{EMBEDDER}.pos_norm",
    "mm.input_projection": "model.embed_vision.embedding_projection",
    "mm.a.input_projection": "model.embed_audio.embedding_projection",
}


def _text_config(text: Json, file: support.LanguageModelFile) -> Json:
    settings = file.settings
    is_sliding = text["sliding_window_pattern"]
    full = is_sliding.index(False)

    def by_layer(key: str) -> list[int]:
        return text[key] if isinstance(text[key], list) else [text[key]] * len(is_sliding)

    kv_heads = by_layer("num_key_value_heads")
    widths = by_layer("intermediate_size")
    full_layer = {"head_dim": text["head_dim"], "num_key_value_heads": kv_heads[full]}
    embedding_size = settings.get("embedding_length_per_layer_input", 0)
    return {
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in is_sliding],
        "head_dim": settings["attention.key_length_swa"],
        "num_key_value_heads": kv_heads[is_sliding.index(True)],
        "per_layer_config": {full: full_layer},
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "rope_parameters": {
            "sliding_attention": {"rope_theta": text.get("rope_local_base_freq", 10_000)},
            "full_attention": {"rope_theta": text["rope_theta"]} | text["rope_scaling"],
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": bool(text.get("num_experts")),
        "top_k_experts": text.get("num_experts_per_tok"),
        "hidden_size_per_layer_input": embedding_size,
        "vocab_size_per_layer_input": text["vocab_size"],
        "pad_token_id": file.vocabulary.get("padding_token_id", 0),
        "use_bidirectional_attention": None if embedding_size else "vision",
    }


def _from_gguf(projector: support.ProjectorFile) -> support.ConvertedProjector:
    vision = siglip.gguf_config(projector)
    layers = projector.block_names(BLOCK_LAYERS, f"{TOWER}.encoder.layers")
    norms = projector.block_names(BLOCK_NORMS, f"{TOWER}.encoder.layers")
    tensors = projector.tensors
    for name in [name for name in tensors if name.startswith(("a.", "mm.a."))]:
        del tensors[name]
    table = tensors.pop("v.position_embd.weight")
    tensors[f"{TOWER}.patch_embedder.position_embedding_table"] = table
    for theirs, ours in layers.items():
        tensors[f"{ours}.linear.weight"] = tensors.pop(f"{theirs}.weight")
    vision["position_embedding_size"] = table.shape[1]
    config = {"model_type": "gemma4", "vision_config": vision}
    return projector.converted(config, layers | norms | MODULES)


def _channels_last(tensor: StoredTensor) -> StoredTensor:
    """Undoes the converter's sorting of a patch's values by channel."""
    planes = (*tensor.shape[:-1], 3, -1)
    return tensor.derived(tensor.shape, lambda: tensor.floats().reshape(planes).swapaxes(-1, -2))


def _unified_from_gguf(projector: support.ProjectorFile) -> support.ConvertedProjector:
    tensors = projector.tensors
    table = tensors.pop("v.position_embd.weight")
    _, positions, size = table.shape
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        tensors[name] = _channels_last(tensors[name])
    side = math.isqrt(tensors["v.patch_embd.weight"].shape[1] // 3)
    vision = {"patch_size": side, "pooling_kernel_size": 1}
    vision |= {"mm_embed_dim": size, "mm_posemb_size": positions}
    config: Json = {"model_type": "gemma4_unified", "vision_config": vision}
    if audio := tensors.get("mm.a.input_projection.weight"):
        config["audio_config"] = {"audio_embed_dim": audio.shape[1]}
    by_position = table.derived((positions, 2, size), lambda: table.floats().swapaxes(0, 1))
    tensors[f"{EMBEDDER}.pos_embedding"] = by_position
    return projector.converted(config, UNIFIED_MODULES)


ARCHITECTURE = support.GgufArchitecture(
    "gemma4_text",
    _text_config,
    TEXT_NAMES,
    has_experts=True,
    end_tokens=("<turn|>", "<|tool_response>"),
    control_tokens=(
        "<|turn>",
        *(gemma4_vision.START, gemma4_vision.IMAGE, gemma4_vision.END, gemma4_vision.VIDEO),
        *(gemma4_audio.START, gemma4_audio.AUDIO_TOKEN, gemma4_audio.END),
    ),
)
PROJECTORS = {
    "gemma4v": support.ProjectorType(("gemma4",), _from_gguf),
    "gemma4uv": support.ProjectorType(("gemma4",), _unified_from_gguf),
}
SUPPORT = support.GgufSupport({"gemma4": ARCHITECTURE}, PROJECTORS)
