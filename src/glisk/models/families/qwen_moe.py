"""Qwen3-VL-MoE: Qwen3-VL with experts in place of most MLPs."""

from dataclasses import replace
from functools import partial

from glisk.backends.ops import ActivationBits
from glisk.checkpoint.folder import Json
from glisk.models.config import DecoderConfig
from glisk.models.experts import MoE, Pool, load_experts
from glisk.models.families import llama, qwen_vl
from glisk.models.families.qwen_media import QwenProcessor
from glisk.models.family import Family
from glisk.models.loader import Loader


def _mixture(text: Json, load: Loader, c: DecoderConfig, layer: int) -> MoE | None:
    if layer in (text.get("mlp_only_layers") or ()) or (layer + 1) % text.get(
        "decoder_sparse_step", 1
    ):
        return None
    count, width = (
        text.get("num_local_experts") or text["num_experts"],
        text["moe_intermediate_size"],
    )
    router = load.linear({"gate": count}, c.width, bias=False, activation_bits=ActivationBits.EXACT)
    experts = load_experts(load, c, width, range(count))
    return MoE(load.ops, c.activation, text["num_experts_per_tok"], [Pool(router, experts)])


def _decoder(config: Json) -> DecoderConfig:
    text = llama.text_section(config)
    text["head_dim"] = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    dense = qwen_vl.decoder_config(config | {"text_config": text})
    return replace(dense, mixture=partial(_mixture, text))


FAMILY = Family(QwenProcessor, _decoder, qwen_vl.network)
