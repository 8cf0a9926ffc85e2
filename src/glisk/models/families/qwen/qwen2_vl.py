"""Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE. They differ only in their towers."""

from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.families.qwen import vl_gguf
from glisk.models.families.qwen.vision import QwenProcessor, load_tower
from glisk.models.family import Family
from glisk.models.layers.rotary import chunked, mrope_sections
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

TEXT_DEFAULTS: Json = {
    "max_position_embeddings": 32_768,
    "rope_theta": 1_000_000,
    "rms_norm_eps": 1e-5,
}


def _config(config: Json) -> DecoderConfig:
    text = TEXT_DEFAULTS | llama.text_section(config)
    return llama.plain_config(text, "qwen2", chunked(mrope_sections(text, [16, 24, 24])))


FAMILY = Family(QwenProcessor, _config, encoders={VISION: load_tower}, gguf=vl_gguf.SUPPORT)
