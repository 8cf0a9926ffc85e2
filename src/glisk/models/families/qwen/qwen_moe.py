"""Qwen3-MoE and Qwen3-VL-MoE: Qwen3 and Qwen3-VL with experts in place of most MLPs."""

from dataclasses import replace
from functools import partial

from glisk.checkpoint.folder import Json
from glisk.checkpoint.gguf.support import GgufArchitecture, GgufSupport
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.families.qwen import qwen_vl
from glisk.models.family import Family
from glisk.models.layers.decoder_layer import load_mlp
from glisk.models.layers.experts import MoE, SharedExpert, load_experts, load_router
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor


def _load_moe(text: Json, layer: WeightLoader, config: DecoderConfig, index: int) -> MoE | None:
    listed_as_dense = index in (text.get("mlp_only_layers") or ())
    if listed_as_dense or (index + 1) % text.get("decoder_sparse_step", 1) != 0:
        return None
    load = config.after_norm(layer, config.norms.before_mlp).under("mlp")
    norm = config.load_norm(layer, config.norms.before_mlp)
    count = text.get("num_local_experts") or text["num_experts"]
    router = load_router(load, "gate", count, config)
    experts = load_experts(
        load, config, text["moe_intermediate_size"], range(count), text["num_experts_per_tok"]
    )
    shared = None
    if size := text.get("shared_expert_intermediate_size"):
        weights = load_mlp(load.under("shared_expert"), config, size)
        shared = SharedExpert(weights, load_router(load, "shared_expert_gate", 1, config))
    return MoE(load.ops, config, norm, router, experts, shared)


def with_experts(dense: DecoderConfig, text: Json) -> DecoderConfig:
    return replace(dense, load_feed_forward=partial(_load_moe, text))


def sized(text: Json) -> Json:
    """Gives the heads their size, which has no default of 128 as in the dense models."""
    return text | {"head_dim": llama.head_size(text, "llama")}


def text_config(text: Json) -> DecoderConfig:
    if not text.get("norm_topk_prob"):
        raise ModelError("Qwen3-MoE without norm_topk_prob is not supported")
    return with_experts(llama.plain_config(sized(text), "qwen3"), text)


def _config(config: Json) -> DecoderConfig:
    text = sized(llama.text_section(config))
    return with_experts(qwen_vl.decoder_config(config | {"text_config": text}), text)


GGUF_ARCHITECTURE = GgufArchitecture(
    "qwen3_moe", lambda *_: {"norm_topk_prob": True}, has_experts=True
)
TEXT_FAMILY = Family(
    lambda _: Processor(),
    text_config,
    gguf=GgufSupport(dict.fromkeys(["qwen3moe", "qwen3vlmoe"], GGUF_ARCHITECTURE)),
)
FAMILY = replace(qwen_vl.FAMILY, config=_config)
