"""Qwen3-MoE: Qwen3 with experts in place of most MLPs."""

from dataclasses import replace
from functools import partial

from glisk.checkpoint.gguf.support import GgufArchitecture, GgufSupport
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.experts import MoE, MoENames, load_moe
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor
from glisk.utils.types import Json

MOE_NAMES = MoENames(shared_gate="shared_expert_gate")


def _load_moe(text: Json, layer: WeightLoader, config: DecoderConfig, index: int) -> MoE | None:
    listed_as_dense = index in (text.get("mlp_only_layers") or ())
    if listed_as_dense or (index + 1) % text.get("decoder_sparse_step", 1) != 0:
        return None
    return load_moe(
        layer,
        config,
        MOE_NAMES,
        count=text.get("num_local_experts") or text["num_experts"],
        size=text["moe_intermediate_size"],
        top_k=text["num_experts_per_tok"],
        shared_size=text.get("shared_expert_intermediate_size"),
    )


def with_experts(dense: DecoderConfig, text: Json) -> DecoderConfig:
    """Returns the config with Qwen's mixture of experts in place of the MLPs."""
    return replace(dense, load_feed_forward=partial(_load_moe, text))


def with_head_dim(text: Json) -> Json:
    """Returns the settings with `head_dim`, which has no default of 128 as in the dense models."""
    return text | {"head_dim": llama.head_size(text, "llama")}


def text_config(text: Json) -> DecoderConfig:
    if not text.get("norm_topk_prob"):
        raise ModelError("Qwen3-MoE without norm_topk_prob is not supported")
    return with_experts(llama.plain_config(with_head_dim(text), "qwen3"), text)


GGUF_ARCHITECTURE = GgufArchitecture(
    "qwen3_moe", lambda *_: {"norm_topk_prob": True}, has_experts=True
)
GGUF_SUPPORT = GgufSupport(dict.fromkeys(["qwen3moe", "qwen3vlmoe"], GGUF_ARCHITECTURE))
FAMILY = Family(Processor, text_config, gguf=GGUF_SUPPORT)
