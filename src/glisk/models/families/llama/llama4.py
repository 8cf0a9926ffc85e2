"""Llama 4's decoder. Most layers have a rotary and chunked attention. The rest see all keys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from glisk.backends.ops import Ops
from glisk.backends.sources import Routing
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.families.llama.llama4_vision import Llama4Processor, load_tower
from glisk.models.family import Family
from glisk.models.layers.attention import AttentionSpec, PagedPlan, positions_of
from glisk.models.layers.experts import MoE, MoENames, load_moe
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor
from glisk.prompt.prompt import VISION
from glisk.step import Chunk
from glisk.utils.types import Json

DEFAULTS: Json = {
    "head_dim": 128,
    "rope_theta": 500_000,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "use_qk_norm": True,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
    "attn_scale": 0.1,
}
ROUTING = Routing(sigmoid=True, normalises=False, scales_input=True)
RENAMES = {r"\.feed_forward\.": ".mlp."}


@dataclass(frozen=True, kw_only=True)
class TemperatureTuningSpec(AttentionSpec):
    """Attention that scales the n-th query by 1 + attn_scale * log(1 + n // floor_scale)."""

    floor_scale: int
    attn_scale: float

    def plan(self, ops: Ops, chunks: Sequence[Chunk]) -> PagedPlan:
        gains = 1 + self.attn_scale * np.log1p((positions_of(chunks).T + 1) // self.floor_scale)
        return super().plan(ops, chunks)._replace(query_gains=ops.tensor(gains.astype(np.float32)))


def _layers(text: Json) -> list[AttentionSpec]:
    plain = llama.attention_spec(text, "llama", llama.rotary(text, "llama"))
    chunk = text["attention_chunk_size"]
    local = replace(plain, window=chunk, chunked=bool(chunk), bare_qk_norm=text["use_qk_norm"])
    whole = replace(plain, rotary=None)
    if text["attn_temperature_tuning"]:
        whole = TemperatureTuningSpec(
            **vars(whole), floor_scale=text["floor_scale"], attn_scale=text["attn_scale"]
        )
    interval = text["no_rope_layer_interval"]
    numbers = range(1, text["num_hidden_layers"] + 1)
    # Despite its name, the list has 1 where there is a rotary.
    rotary_flags = text.get("no_rope_layers") or [n % interval for n in numbers]
    return [local if has_rotary else whole for has_rotary in rotary_flags]


def _load_moe(text: Json, layer: WeightLoader, config: DecoderConfig, index: int) -> MoE | None:
    listed = text.get("moe_layers")
    step = text["interleave_moe_layer_step"]
    is_dense = (index + 1) % step != 0 if listed is None else index not in listed
    if is_dense:
        return None
    return load_moe(
        layer,
        config,
        MoENames(router="router"),
        count=text["num_local_experts"],
        size=text["intermediate_size"],
        top_k=text["num_experts_per_tok"],
        shared_size=text["intermediate_size"],
        routing=ROUTING,
    )


def _config(config: Json) -> DecoderConfig:
    text = DEFAULTS | llama.text_section(config) | {"rope_interleave": True}
    return replace(
        llama.decoder_config(text, "llama", _layers(text)),
        intermediate_size=text["intermediate_size_mlp"],
        load_feed_forward=partial(_load_moe, text),
    )


TEXT_FAMILY = Family(Processor, _config, renames=lambda _: RENAMES)
FAMILY = replace(TEXT_FAMILY, processor=Llama4Processor, encoders={VISION: load_tower})
