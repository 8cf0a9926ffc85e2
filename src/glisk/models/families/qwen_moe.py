"""Qwen3-VL-MoE: Qwen3-VL with experts in place of most MLPs."""

from dataclasses import replace
from functools import partial

from glisk.backends.ops import ActivationBits
from glisk.checkpoint.folder import Json
from glisk.checkpoint.gguf.support import GgufSupport
from glisk.models.config import DecoderConfig
from glisk.models.experts import ExpertPool, MoE, load_experts
from glisk.models.families import llama, qwen_vl
from glisk.models.loader import Loader


def _load_moe(text: Json, load: Loader, config: DecoderConfig, layer: int) -> MoE | None:
    listed_as_dense = layer in (text.get("mlp_only_layers") or ())
    if listed_as_dense or (layer + 1) % text.get("decoder_sparse_step", 1) != 0:
        return None
    count = text.get("num_local_experts") or text["num_experts"]
    router = load.linear(
        {"gate": count}, config.hidden_size, bias=False, activation_bits=ActivationBits.EXACT
    )
    experts = load_experts(load, config, text["moe_intermediate_size"], range(count))
    pool = ExpertPool(router, experts)
    return MoE(load.ops, config.activation, text["num_experts_per_tok"], [pool])


def _config(config: Json) -> DecoderConfig:
    text = llama.text_section(config)
    text["head_dim"] = llama.head_size(
        text, "llama"
    )  # Unlike Qwen3-VL's, it has no default of 128.
    dense = qwen_vl.decoder_config(config | {"text_config": text})
    return replace(dense, load_moe=partial(_load_moe, text))


FAMILY = replace(qwen_vl.FAMILY, config=_config, gguf=GgufSupport())
