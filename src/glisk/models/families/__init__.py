"""Each family's differences from the shared decoder and ViT, by the `model_type` in its config."""

from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf.support import combined
from glisk.checkpoint.safetensors import require_readable
from glisk.errors import ModelError
from glisk.models.families import (
    ernie,
    gemma3,
    glm,
    hunyuan,
    llama,
    paddle,
    qwen3_5,
    qwen_moe,
    qwen_vl,
    smolvlm,
)
from glisk.models.family import Family

FAMILIES: dict[str, Family] = {
    "ernie4_5_vl_moe": ernie.FAMILY,
    "gemma3": gemma3.FAMILY,
    "gemma3_text": gemma3.TEXT_FAMILY,
    "glm4v": glm.FAMILY,
    "hunyuan_vl": hunyuan.FAMILY,
    "idefics3": smolvlm.FAMILY,
    "llama": llama.FAMILY,
    "mistral": llama.FAMILY,
    "paddleocr_vl": paddle.FAMILY,
    "qwen2": llama.FAMILY,
    "qwen2_5_vl": qwen_vl.FAMILY,
    "qwen2_vl": qwen_vl.FAMILY,
    "qwen3": llama.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "qwen3_vl": qwen_vl.FAMILY,
    "qwen3_vl_moe": qwen_moe.FAMILY,
    "smolvlm": smolvlm.FAMILY,
}
GGUF_SUPPORT = combined(family.gguf for family in FAMILIES.values())


def family_of(checkpoint: Checkpoint) -> Family:
    name = str(checkpoint.config.get("model_type"))
    if name not in FAMILIES:
        raise ModelError(
            f"the model type {name!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    require_readable(checkpoint.config)
    return FAMILIES[name]
