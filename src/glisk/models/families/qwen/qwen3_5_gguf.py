"""Qwen3.5's decoder in GGUF files. Its projector is Qwen3-VL's."""

from dataclasses import replace

import numpy as np

from glisk.checkpoint.gguf.support import GgufArchitecture, GgufSupport, LanguageModelFile
from glisk.checkpoint.stored import Indices, StoredTensor
from glisk.utils.types import Json

NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}


def _text_config(text: Json, file: LanguageModelFile) -> Json:
    settings = file.settings
    heads = settings["ssm.time_step_rank"]
    recurrent = [f"blk.{i}.ssm_a" in file.tensors for i in range(text["num_hidden_layers"])]
    return {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "linear_num_key_heads": settings["ssm.group_count"],
        "linear_num_value_heads": heads,
        "linear_key_head_dim": settings["ssm.state_size"],
        "linear_value_head_dim": settings["ssm.inner_size"] // heads,
        "linear_conv_kernel_dim": settings["ssm.conv_kernel"],
        "partial_rotary_factor": settings["rope.dimension_count"] / text["head_dim"],
    }


def _restore(file: LanguageModelFile) -> dict[str, StoredTensor]:
    """Undoes the converter's changes to the DeltaNet layers and the shared expert's gate."""
    tensors = file.tensors
    for name in list(tensors):
        if name.endswith(".ssm_a"):
            _restore_delta_layer(tensors, name.removesuffix("ssm_a"), file.settings)
        elif name.endswith("ffn_gate_inp_shexp.weight"):
            tensors[name] = tensors[name].reshaped(1, tensors[name].shape[-1])
    return tensors


def _restore_delta_layer(tensors: dict[str, StoredTensor], prefix: str, settings: Json) -> None:
    """Puts the value heads back in order. With K key heads of r value heads each, the converter
    stores head k * r + j at j * K + k. Some converters also join the layers that share an input.
    """
    key_heads = settings["ssm.group_count"]
    heads = np.arange(settings["ssm.time_step_rank"]).reshape(-1, key_heads).T.ravel()
    values = np.arange(settings["ssm.inner_size"]).reshape(len(heads), -1)[heads].ravel()
    key_channels = 2 * key_heads * settings["ssm.state_size"]
    channels = np.concatenate([np.arange(key_channels), key_channels + values])

    def restore(joined: str, parts: dict[str, Indices]) -> None:
        whole = tensors.pop(prefix + joined, None)
        start = 0
        for name, rows in parts.items():
            key = prefix + name
            tensors[key] = whole.select(start + rows) if whole else tensors[key].select(rows)
            start += len(rows)

    restore("attn_qkv_gate.weight", {"attn_qkv.weight": channels, "attn_gate.weight": values})
    restore("ssm_beta_alpha.weight", {"ssm_beta.weight": heads, "ssm_alpha.weight": heads})
    bias, rates, kernel, out = (
        prefix + name for name in ("ssm_dt.bias", "ssm_a", "ssm_conv1d.weight", "ssm_out.weight")
    )
    negated = tensors[rates].select(heads)
    tensors[rates] = negated.derived(negated.shape, lambda: np.log(-negated.floats()))
    tensors[bias] = tensors[bias].select(heads)
    taps = settings["ssm.conv_kernel"]
    tensors[kernel] = tensors[kernel].select(channels).reshaped(len(channels), 1, taps)
    tensors[out] = tensors[out].reorder_columns(values)


DENSE = GgufArchitecture("qwen3_5_text", _text_config, NAMES, _restore, norms_include_one=True)
MOE = replace(DENSE, model_type="qwen3_5_moe_text", has_experts=True)
SUPPORT = GgufSupport({"qwen35": DENSE, "qwen35moe": MOE})
