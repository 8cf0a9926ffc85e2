"""A GGUF language model's settings and tensors, under transformers' names."""

import re
from collections.abc import Mapping

import numpy as np

from glisk.checkpoint.gguf.file import GgufFile
from glisk.checkpoint.gguf.support import (
    EXPERT_PARTS,
    GgufArchitecture,
    LanguageModelFile,
    less_one,
)
from glisk.checkpoint.stored import StoredTensor
from glisk.errors import ModelError
from glisk.utils.types import Json

TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<name>.+)")
MTP_LAYERS = "nextn_predict_layers"
CLASSIFIER = "cls.output.weight"
KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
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
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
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
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in EXPERT_PARTS},
}
MTP_NAMES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


def architecture_of(file: GgufFile, known: Mapping[str, GgufArchitecture]) -> GgufArchitecture:
    name = file.architecture
    if name == "clip":
        raise ModelError(f"{file.path} is a projector; give the language model's file")
    require_architecture(file.path, name, known)
    if file.metadata.get(f"{name}.expert_count") and not known[name].has_experts:
        require_architecture(file.path, f"{name} with experts", known)
    return known[name]


def require_architecture(model: object, name: str, known: Mapping[str, GgufArchitecture]) -> None:
    if name not in known:
        raise ModelError(
            f"{model} has the architecture {name}, which is not supported in GGUF; these "
            f"are: {', '.join(known)}"
        )


def is_reranker(file: GgufFile) -> bool:
    """Returns whether the file has the head's rows for yes and no, as Qwen's rerankers do."""
    labels = file.metadata.get(f"{file.architecture}.classifier.output_labels")
    return CLASSIFIER in file.tensors and labels == ["yes", "no"]


def _score(rows: StoredTensor) -> StoredTensor:
    """Returns the one row whose product is the logit of yes less that of no."""
    return rows.derived((1, rows.shape[1]), lambda: np.subtract(*rows.floats()))


def _text_file(file: GgufFile) -> LanguageModelFile:
    settings = file.section(file.architecture)
    return LanguageModelFile(settings, file.section("tokenizer.ggml"), dict(file.tensors))


def _layers(settings: Json) -> int:
    return int(settings["block_count"] - settings.get(MTP_LAYERS, 0))


def config(file: GgufFile, architecture: GgufArchitecture) -> Json:
    """Returns the config.json of the text model that the file was converted from."""
    settings = file.section(file.architecture)
    text: Json = {ours: settings[key] for key, ours in KEYS.items() if key in settings}
    text |= {
        "model_type": architecture.model_type,
        "num_hidden_layers": _layers(settings),
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        # A reranker's head is cut down to two rows, whether or not it was tied.
        "tie_word_embeddings": "output.weight" not in file.tensors and not is_reranker(file),
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        "rope_scaling": _rope_scaling(file),
        "rope_interleave": False,
    }
    return text | architecture.extra_config(text, _text_file(file))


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


def tensors(file: GgufFile, architecture: GgufArchitecture, prefix: str) -> dict[str, StoredTensor]:
    """Renames the decoder's tensors. An unknown name is kept, and so is reported as left over."""
    names = NAMES | dict(architecture.names)
    text = _text_file(file)
    layers = _layers(text.settings)
    renamed = {}
    for full_name, tensor in architecture.restore(text).items():
        match = TENSOR_NAME.fullmatch(full_name)
        layer, name = (match["layer"], match["name"]) if match else (None, full_name)
        module, _, leaf = name.rpartition(".")
        if architecture.norms_include_one and module.endswith("norm") and module != "ssm_norm":
            tensor = less_one(tensor)
        own = names.get(name) or (f"{names[module]}.{leaf}" if module in names else None)
        if layer and int(layer) >= layers and module in MTP_NAMES:
            renamed[f"mtp.{MTP_NAMES[module]}.{leaf}"] = tensor
        elif layer and int(layer) >= layers:
            renamed[f"mtp.layers.{int(layer) - layers}.{own or name}"] = tensor
        elif own:
            renamed[f"{prefix}.layers.{layer}.{own}" if layer else f"{prefix}.{own}"] = tensor
        elif full_name == "output.weight":
            renamed["lm_head.weight"] = tensor
        elif full_name == CLASSIFIER and is_reranker(file):
            renamed["score.weight"] = _score(tensor)
        elif full_name != "rope_freqs.weight":
            renamed[full_name] = tensor
    return renamed
