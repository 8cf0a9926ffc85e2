"""DeepSeek-V3 and the models built like it: latent attention, and experts chosen by sigmoids."""

import math
from dataclasses import replace
from functools import partial

from glisk.backends.sources import Routing
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.experts import MoE, MoENames, load_moe
from glisk.models.layers.latent_attention import LatentSpec
from glisk.models.layers.rotary import decoder_rotary, rope_settings
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor
from glisk.utils.types import Json

DEFAULTS: Json = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
# Settings of DeepSeek's own code, and the only values that V3 has.
FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
MOE_NAMES = MoENames(router_bias="gate.e_score_correction_bias", shared="shared_experts")
UNUSED = "unused."


def _spec(text: Json) -> LatentSpec:
    rope = rope_settings(text, theta=10_000)
    rotary_size = text["qk_rope_head_dim"]
    mscale = 1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(max(rope.get("factor", 1), 1))
    return LatentSpec(
        heads=text["num_attention_heads"],
        kv_heads=1,
        head_size=rotary_size + text["kv_lora_rank"],
        scale=mscale**2 * (text["qk_nope_head_dim"] + rotary_size) ** -0.5,
        rotary=decoder_rotary(rope, rotary_size, adjacent=text["rope_interleave"]),
        latent_size=text["kv_lora_rank"],
        key_size=text["qk_nope_head_dim"],
        value_size=text["v_head_dim"],
        query_rank=text["q_lora_rank"],
    )


def _load_moe(text: Json, layer: WeightLoader, config: DecoderConfig, index: int) -> MoE | None:
    if index < text["first_k_dense_replace"]:
        return None
    routing = Routing(
        sigmoid=True,
        normalises=bool(text["norm_topk_prob"]),
        groups=text["n_group"] or 1,
        top_groups=text["topk_group"] or 1,
    )
    return load_moe(
        layer,
        config,
        MOE_NAMES,
        count=text["n_routed_experts"],
        size=text["moe_intermediate_size"],
        top_k=text["num_experts_per_tok"],
        shared_size=text["moe_intermediate_size"] * text["n_shared_experts"],
        routing=routing,
        gain=text["routed_scaling_factor"],
    )


def text_config(config: Json) -> DecoderConfig:
    text = DEFAULTS | config
    for name, value in (FIXED | {"attention_bias": False}).items():
        if text.get(name, value) != value:
            raise ModelError(f"DeepSeek's decoder with {name} {text[name]} is not supported")
    dense = llama.decoder_config(text, "llama", [_spec(text)] * text["num_hidden_layers"])
    return replace(dense, load_feed_forward=partial(_load_moe, text))


FAMILY = Family(
    Processor,
    text_config,
    # One more layer may follow, for multi-token prediction.
    renames=lambda config: {rf"^model\.layers\.{config['num_hidden_layers']}\.": UNUSED},
    unused_prefixes=(UNUSED,),
)
