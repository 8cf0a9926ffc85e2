"""Qwen3.5: Qwen3-VL's tower, and a decoder in which three layers of four are gated DeltaNet."""

from dataclasses import replace

from glisk.backends.sources import DeltaShape
from glisk.models.config import DecoderConfig, LayerSpec
from glisk.models.families.llama import llama
from glisk.models.families.qwen import qwen2_vl, qwen3_5_gguf, qwen3_moe
from glisk.models.family import Family
from glisk.models.layers.delta import DeltaSpec
from glisk.models.layers.rotary import interleaved, mrope_sections
from glisk.models.processor import Processor
from glisk.utils.types import Ints, Json

DEFAULTS: Json = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32_768,
    "full_attention_interval": 4,
}


def _layer_specs(text: Json, axes: Ints | None) -> list[LayerSpec]:
    rotary = llama.rotary(text, "qwen3", axes)
    attention = replace(llama.attention_spec(text, "qwen3", rotary), output_gate=True)
    shape = DeltaShape(
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_size=text["linear_key_head_dim"],
        value_size=text["linear_value_head_dim"],
        kernel_size=text["linear_conv_kernel_dim"],
    )
    return llama.hybrid_specs(text, attention, DeltaSpec(shape), text["full_attention_interval"])


def _config(config: Json) -> DecoderConfig:
    text = DEFAULTS | llama.text_section(config)
    axes = interleaved(mrope_sections(text, [11, 11, 10])) if "vision_config" in config else None
    dense = replace(llama.decoder_config(text, "qwen3", _layer_specs(text, axes)), norm_offset=1)
    return qwen3_moe.with_experts(dense, text) if "moe" in config["model_type"] else dense


MTP_HEAD = ("mtp.",)  # It is loaded only for speculation with the method "mtp".
FAMILY = replace(qwen2_vl.FAMILY, config=_config, unused_prefixes=MTP_HEAD)
TEXT_FAMILY = Family(Processor, _config, unused_prefixes=MTP_HEAD, gguf=qwen3_5_gguf.SUPPORT)
