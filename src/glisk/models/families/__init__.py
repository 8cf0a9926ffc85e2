"""Each family's differences from the shared decoder and ViT, by the `model_type` in its config."""

from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf.support import GgufSupport
from glisk.checkpoint.safetensors import require_readable
from glisk.errors import ModelError
from glisk.models.families import (
    bert,
    bloom,
    clip,
    deepseek,
    dots,
    ernie,
    granite,
    hunyuan,
    internvl,
    keye,
    kimi,
    ovis,
    paddle,
    parakeet,
    siglip,
    smolvlm,
    ultravox,
    whisper,
)
from glisk.models.families.gemma import gemma3, gemma4, gemma4_unified
from glisk.models.families.glm import glm4
from glisk.models.families.llama import llama, llama4
from glisk.models.families.qwen import (
    qwen2_5_omni,
    qwen2_audio,
    qwen2_vl,
    qwen3,
    qwen3_5,
    qwen3_asr,
    qwen3_moe,
    qwen3_omni,
    qwen3_vl,
)
from glisk.models.family import Family

FAMILIES: dict[str, Family] = {
    "Keye": keye.FAMILY,
    "KeyeVL": keye.FAMILY,
    "bert": bert.FAMILY,
    "bloom": bloom.FAMILY,
    "clip": clip.FAMILY,
    "deepseek_v3": deepseek.FAMILY,
    "dots_ocr": dots.FAMILY,
    "ernie4_5_moe_vl": ernie.FAMILY,
    "ernie4_5_vl_moe": ernie.FAMILY,
    "gemma3": gemma3.FAMILY,
    "gemma3_text": gemma3.TEXT_FAMILY,
    "gemma4": gemma4.FAMILY,
    "gemma4_text": gemma4.TEXT_FAMILY,
    "gemma4_unified": gemma4_unified.FAMILY,
    "gemma4_unified_text": gemma4_unified.TEXT_FAMILY,
    "glm4": glm4.TEXT_FAMILY,
    "glm4v": glm4.FAMILY,
    "glm_ocr": glm4.OCR_FAMILY,
    "granite_swa": granite.FAMILY,
    "hunyuan_vl": hunyuan.FAMILY,
    "hunyuan_vl_text": hunyuan.TEXT_FAMILY,
    "idefics3": smolvlm.FAMILY,
    "internvl": internvl.FAMILY,
    "kimi_k2": deepseek.FAMILY,
    "kimi_vl": kimi.FAMILY,
    "llama": llama.FAMILY,
    "llama4": llama4.FAMILY,
    "llama4_text": llama4.TEXT_FAMILY,
    "mistral": llama.FAMILY,
    "ovis2_5": ovis.FAMILY,
    "paddleocr_vl": paddle.FAMILY,
    "parakeet_tdt": parakeet.FAMILY,
    "qwen2": llama.FAMILY,
    "qwen2_5_omni": qwen2_5_omni.FAMILY,
    "qwen2_5_omni_thinker": qwen2_5_omni.FAMILY,
    "qwen2_5_vl": qwen2_vl.FAMILY,
    "qwen2_audio": qwen2_audio.FAMILY,
    "qwen2_vl": qwen2_vl.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "qwen3_5_moe": qwen3_5.FAMILY,
    "qwen3_5_moe_text": qwen3_5.TEXT_FAMILY,
    "qwen3_5_text": qwen3_5.TEXT_FAMILY,
    "qwen3_asr": qwen3_asr.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_omni_moe": qwen3_omni.FAMILY,
    "qwen3_omni_moe_thinker": qwen3_omni.FAMILY,
    "qwen3_vl": qwen3_vl.FAMILY,
    "qwen3_vl_moe": qwen3_vl.MOE_FAMILY,
    "roberta": bert.FAMILY,
    "siglip": siglip.FAMILY,
    "siglip2": siglip.NAFLEX_FAMILY,
    "smolvlm": smolvlm.FAMILY,
    "ultravox": ultravox.FAMILY,
    "whisper": whisper.FAMILY,
    "xlm-roberta": bert.FAMILY,
}
GGUF_SUPPORT = GgufSupport(
    {name: kind for each in FAMILIES.values() for name, kind in each.gguf.architectures.items()},
    {name: kind for each in FAMILIES.values() for name, kind in each.gguf.projectors.items()},
)


def family_of(checkpoint: Checkpoint) -> Family:
    """Returns a checkpoint's family. Raises if its type or its quantisation is not supported."""
    name = str(checkpoint.config.get("model_type"))
    if name == "internvl_chat":
        raise ModelError(
            "this is InternVL in its makers' own layout; use the repository whose name ends in -HF"
        )
    if name not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise ModelError(f"the model type {name!r} is not supported; these are: {known}")
    require_readable(checkpoint.config)
    return FAMILIES[name]
