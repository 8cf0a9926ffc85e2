"""Each family's differences from the shared decoder and ViT, by the `model_type` in its config."""

from glisk.checkpoint.folder import Checkpoint
from glisk.errors import ModelError
from glisk.models.families import gemma3, llama, qwen_vl, smolvlm
from glisk.models.family import Family

FAMILIES: dict[str, Family] = {
    "gemma3": gemma3.VISION,
    "gemma3_text": gemma3.TEXT,
    "idefics3": smolvlm.FAMILY,
    "llama": llama.FAMILY,
    "mistral": llama.FAMILY,
    "qwen2": llama.FAMILY,
    "qwen2_5_vl": qwen_vl.FAMILY,
    "qwen2_vl": qwen_vl.FAMILY,
    "qwen3": llama.FAMILY,
    "qwen3_vl": qwen_vl.FAMILY,
    "smolvlm": smolvlm.FAMILY,
}


def family_of(checkpoint: Checkpoint) -> Family:
    name = str(checkpoint.config.get("model_type"))
    if name not in FAMILIES:
        raise ModelError(
            f"the model type {name!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    if quantised := checkpoint.config.get("quantization_config"):
        raise ModelError(
            f"weights quantised with {quantised.get('quant_method')} are not supported; use the "
            "model's original weights, which Glisk quantises as it loads them"
        )
    return FAMILIES[name]
