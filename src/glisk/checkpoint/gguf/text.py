"""A GGUF language model's settings and tensors, under transformers' names."""

import re

from glisk.checkpoint.folder import Json
from glisk.checkpoint.gguf.file import GgufFile
from glisk.checkpoint.stored import StoredTensor
from glisk.errors import ModelError

# Without a projector, a Qwen-VL decoder is the text model: all three position axes are equal.
MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2vl": "qwen2",
    "qwen3": "qwen3",
    "qwen3vl": "qwen3",
    "gemma3": "gemma3_text",
}
KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
}
ROPE_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def under(metadata: Json, prefix: str) -> Json:
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def architecture(file: GgufFile) -> str:
    name = str(file.metadata.get("general.architecture"))
    if name == "clip":
        raise ModelError(f"{file.paths[0]} is a projector; give the language model's file")
    if file.metadata.get(f"{name}.expert_count"):
        name += " with experts"
    if name not in MODEL_TYPES:
        raise ModelError(
            f"{file.paths[0]} has the architecture {name}, which is not supported in GGUF; these "
            f"are: {', '.join(MODEL_TYPES)}"
        )
    return name


def settings(file: GgufFile) -> Json:
    name = architecture(file)
    own, tensors = under(file.metadata, f"{name}."), file.tensors
    text: Json = {ours: own[key] for key, ours in KEYS.items() if key in own}
    rope = {ROPE_KEYS[k]: v for k, v in under(own, "rope.scaling.").items() if k in ROPE_KEYS}
    if rope.get("rope_type", "none") == "none":
        rope = {}
    if "rope.dimension_sections" in own:
        rope["mrope_section"] = own["rope.dimension_sections"][:3]
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, already worked out for each band.
        rope["divisors"] = tensors["rope_freqs.weight"].floats().tolist()
    if name == "gemma3":  # The file does not say, and only the 27B model differs.
        plain = text["hidden_size"] // text["num_attention_heads"]
        text["query_pre_attn_scalar"] = plain if own["block_count"] == 62 else text["head_dim"]
        if "sliding_window" not in text:
            text["sliding_window_pattern"] = 1
    return text | {
        "model_type": MODEL_TYPES[name],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_scaling": rope,
        # The converter reorders Llama's query and key rows so that neighbours turn together.
        "rope_interleave": name == "llama",
    }


def less_one(norm: StoredTensor) -> StoredTensor:
    """Gemma's norms scale by 1 + weight, and the converter has added the 1."""
    return norm.derived(norm.shape, lambda: norm.floats() - 1)


def tensors(file: GgufFile, prefix: str) -> dict[str, StoredTensor]:
    """A name that is not known stays as it is, and is reported as left over."""
    gemma = architecture(file) == "gemma3"
    names = NAMES | ({"ffn_norm": "pre_feedforward_layernorm"} if gemma else {})
    found = {}
    for name, tensor in file.tensors.items():
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if match and match[2] in names:
            layer = f"layers.{match[1]}." if match[1] else ""
            shifted = gemma and match[2].endswith("norm")
            ours = f"{prefix}.{layer}{names[match[2]]}.{match[3]}"
            found[ours] = less_one(tensor) if shifted else tensor
        elif name != "rope_freqs.weight":
            found["lm_head.weight" if name == "output.weight" else name] = tensor
    return found
