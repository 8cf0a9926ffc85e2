"""Qwen3-VL-MoE: Qwen3-VL with Qwen3-MoE's experts."""

from dataclasses import replace

from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.families.qwen import qwen2_vl, qwen3_moe, qwen3_vl
from glisk.utils.types import Json


def _config(config: Json) -> DecoderConfig:
    text = qwen3_moe.with_head_dim(llama.text_section(config))
    return qwen3_moe.with_experts(qwen3_vl.decoder_config(text), text)


FAMILY = replace(qwen2_vl.FAMILY, config=_config)
