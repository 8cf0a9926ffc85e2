"""A GGUF language model's settings and tensors, under transformers' names."""

import re
from collections.abc import Mapping

from glisk.checkpoint.folder import Json
from glisk.checkpoint.gguf.file import GgufFile
from glisk.checkpoint.gguf.support import Architecture, less_one
from glisk.checkpoint.stored import StoredTensor
from glisk.errors import ModelError

TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<leaf>weight|bias)")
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


def architecture_of(file: GgufFile, known: Mapping[str, Architecture]) -> Architecture:
    name = file.architecture
    if name == "clip":
        raise ModelError(f"{file.path} is a projector; give the language model's file")
    if file.metadata.get(f"{name}.expert_count"):
        name += " with experts"
    if name not in known:
        raise ModelError(
            f"{file.path} has the architecture {name}, which is not supported in GGUF; these "
            f"are: {', '.join(known)}"
        )
    return known[name]


def config(file: GgufFile, architecture: Architecture) -> Json:
    settings = file.section(file.architecture)
    text: Json = {ours: settings[key] for key, ours in KEYS.items() if key in settings}
    text |= {
        "model_type": architecture.model_type,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        "rope_scaling": _rope_scaling(file),
        "rope_interleave": False,
    }
    return text | architecture.extra_config(text)


def _rope_scaling(file: GgufFile) -> Json:
    scaling = file.section(f"{file.architecture}.rope.scaling")
    rope = {ours: scaling[key] for key, ours in ROPE_KEYS.items() if key in scaling}
    if rope.get("rope_type", "none") == "none":
        rope = {}
    if sections := file.metadata.get(f"{file.architecture}.rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
    if "rope_freqs.weight" in file.tensors:  # Llama 3's scaling, already worked out for each band.
        rope["divisors"] = file.tensors["rope_freqs.weight"].floats().tolist()
    return rope


def tensors(file: GgufFile, architecture: Architecture, prefix: str) -> dict[str, StoredTensor]:
    """Renames the decoder's tensors. An unknown name is kept, and so is reported as left over."""
    modules = NAMES | dict(architecture.module_names)
    renamed = {}
    for name, tensor in file.tensors.items():
        match = TENSOR_NAME.fullmatch(name)
        if match and match["module"] in modules:
            if architecture.norms_include_one and match["module"].endswith("norm"):
                tensor = less_one(tensor)
            parent = f"{prefix}.layers.{match['layer']}" if match["layer"] else prefix
            renamed[f"{parent}.{modules[match['module']]}.{match['leaf']}"] = tensor
        elif name == "output.weight":
            renamed["lm_head.weight"] = tensor
        elif name != "rope_freqs.weight":
            renamed[name] = tensor
    return renamed
