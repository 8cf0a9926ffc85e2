"""GLM-4, GLM-4.1V and GLM-OCR in GGUF files, which lack the published pixel limits."""

import numpy as np

from glisk.checkpoint.gguf import support
from glisk.checkpoint.stored import Indices
from glisk.models.families.glm import glm4_processor
from glisk.models.families.llama import llama
from glisk.models.vision import rotary_tower
from glisk.utils.types import Json

TEXT_NAMES = {
    "ffn_up": "mlp.gate_up_proj",
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}
BLOCKS = rotary_tower.GGUF_BLOCK_NAMES | {
    **{f"attn_{part}_norm": f"attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
MODULES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.norm_embd": "visual.post_conv_layernorm",
    "v.position_embd": "visual.embeddings.position_embedding",
    "v.post_ln": "visual.post_layernorm",
    "mm.patch_merger": "visual.downsample",
    "mm.model.fc": "visual.merger.proj",
    "mm.post_norm": "visual.merger.post_projection_norm",
    **{f"mm.{part}": f"visual.merger.{part}_proj" for part in ("gate", "up", "down")},
}


def _text_config(text: Json, file: support.LanguageModelFile) -> Json:
    head_size = llama.head_size(text, "llama")
    return {
        "head_dim": head_size,
        "partial_rotary_factor": file.settings["rope.dimension_count"] / head_size,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        # Under M-RoPE the converter moves each pair's channels apart.
        "rope_interleave": "mrope_section" not in text["rope_scaling"],
    }


def _head_order(text: Json) -> Indices | None:
    if text["rope_interleave"]:
        return None
    rows = np.arange(text["head_dim"])
    rotary_size = int(len(rows) * text["partial_rotary_factor"])
    return np.concatenate([rows[:rotary_size:2], rows[1:rotary_size:2], rows[rotary_size:]])


def _from_gguf(projector: support.ProjectorFile) -> support.ConvertedProjector:
    tensors = projector.tensors
    projector.join_frames()
    vision = rotary_tower.gguf_config(projector) | {
        "image_size": projector.settings["image_size"],
        "attention_bias": "v.blk.0.attn_qkv.bias" in tensors,
        "rms_norm_eps": projector.settings["attention.layer_norm_epsilon"],
    }
    is_ocr = "v.blk.0.attn_q_norm.weight" in tensors
    if not is_ocr:
        vision["intermediate_size"] = tensors["mm.up.weight"].shape[0]
    config = {"model_type": "glm_ocr" if is_ocr else "glm4v", "vision_config": vision}
    modules = projector.block_names(BLOCKS, "visual.blocks") | MODULES
    pixels = projector.pixel_settings(12_544, 9_633_792)
    return projector.converted(config, modules, pixels, video_pixels=projector.normalization)


ARCHITECTURE = support.GgufArchitecture(
    "glm4",
    _text_config,
    TEXT_NAMES,
    head_order=_head_order,
    end_tokens=("<|user|>", "<|observation|>"),
    control_tokens=(glm4_processor.START, glm4_processor.IMAGE, glm4_processor.END),
)
PROJECTOR = support.ProjectorType(("glm4",), _from_gguf)
SUPPORT = support.GgufSupport({"glm4": ARCHITECTURE}, {"glm4v": PROJECTOR})
