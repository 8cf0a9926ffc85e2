"""Qwen3-VL and its MoE: Qwen3 with interleaved M-RoPE, and the prompts of its retrieval models."""

from dataclasses import replace

from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.families.qwen import qwen2_vl, qwen3_moe
from glisk.models.families.qwen.qwen3 import ANSWER, RERANK_SYSTEM
from glisk.models.layers.rotary import interleaved, mrope_sections
from glisk.models.prompts import RetrievalPrompts
from glisk.utils.types import Json

TEXT_DEFAULTS: Json = {"max_position_embeddings": 32_768, "rope_theta": 500_000}
RETRIEVAL = RetrievalPrompts(
    pair=RERANK_SYSTEM + "<Query>:{query}\n<Document>:{document}" + ANSWER,
    pair_instruction="Given a search query, retrieve relevant candidates that answer the query.",
    instruction="Represent the user's input.",
    mm_processor_kwargs={"min_pixels": 4 * 32**2, "max_pixels": 1800 * 32**2},
)


def decoder_config(config: Json) -> DecoderConfig:
    text = TEXT_DEFAULTS | llama.text_section(config)
    return llama.plain_config(text, "qwen3", interleaved(mrope_sections(text, [24, 20, 20])))


def _moe_config(config: Json) -> DecoderConfig:
    text = qwen3_moe.with_head_dim(llama.text_section(config))
    return qwen3_moe.with_experts(decoder_config(text), text)


FAMILY = replace(qwen2_vl.FAMILY, config=decoder_config, retrieval=RETRIEVAL)
MOE_FAMILY = replace(qwen2_vl.FAMILY, config=_moe_config)
