"""GLM-4, GLM-4.1V and GLM-OCR: four norms in each layer, behind a Qwen-like tower."""

from dataclasses import replace

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation
from glisk.checkpoint.folder import Checkpoint
from glisk.models.config import DecoderConfig, NormNames
from glisk.models.families.glm import glm4_gguf
from glisk.models.families.glm.glm4_processor import GlmOcrProcessor, GlmProcessor, vision_section
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.rotary import chunked, mrope_sections
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor
from glisk.models.vision import rotary_tower
from glisk.models.vision.blocks import VitConfig, load_blocks
from glisk.models.vision.resampling import cubic
from glisk.models.vision.vit import Projector, Vit
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

SHARED_DEFAULTS: Json = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_interleave": True,
}
TEXT_DEFAULTS: dict[str, Json] = {
    "glm4": {
        "rms_norm_eps": 1.5625e-7,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
    },
    "glm4v": {"max_position_embeddings": 32_768, "attention_bias": True},
    "glm_ocr": {},
}
BLOCK_NAMES = rotary_tower.block_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
OCR_BLOCK_NAMES = replace(BLOCK_NAMES, head_norms=("attn.q_norm", "attn.k_norm"))
NORMS = NormNames(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
MTP_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head.norm": "norm",
}


def _config(config: Json) -> DecoderConfig:
    text = SHARED_DEFAULTS | TEXT_DEFAULTS[config["model_type"]] | llama.text_section(config)
    axes = chunked(mrope_sections(text, [8, 12, 12])) if "vision_config" in config else None
    decoder = llama.plain_config(text, "llama", axes)
    return replace(decoder, norms=NORMS, out_bias=False, exceeds_float16=True)


def _mtp_renames(config: Json) -> dict[str, str]:
    """Gives Qwen's names to the head for multi-token prediction, which follows the last layer."""
    layer = llama.text_section(config)["num_hidden_layers"]
    renames = {rf"^model\.(language_model\.)?layers\.{layer}\.": "mtp.layers.0."}
    return renames | {f"^mtp.layers.0.{own}": f"mtp.{name}" for own, name in MTP_NAMES.items()}


def _load_merger(
    load: WeightLoader, config: VitConfig, out_size: int, intermediate_size: int
) -> Projector:
    ops = load.ops
    merger = load.under("merger")
    kernel = (config.merge_size, config.merge_size)
    downsample = load.under("downsample").convolution(out_size, config.hidden_size, *kernel)
    projection = merger.linear({"proj": out_size}, out_size, bias=False)
    norm = merger.layer_norm("post_projection_norm", out_size, 1e-5)
    parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
    gate_up = merger.linear(parts, out_size, bias=False, gated=True)
    down = merger.linear({"down_proj": out_size}, intermediate_size, bias=False)

    def merge(x: Tensor) -> Tensor:
        x = ops.join_rows(x, config.patches_per_token)
        x = ops.linear(x, downsample)
        x = ops.linear(x, projection)
        x = ops.activate(ops.norm(x, norm), Activation.GELU)
        x = ops.linear(x, gate_up, activation=config.activation)
        return ops.linear(x, down)

    return merge


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    load = load.under_any("model.visual", "visual", having="downsample.weight")
    vision = vision_section(checkpoint.config)
    out_size = decoder.hidden_size
    config = rotary_tower.tower_config(vision, checkpoint.processor("image"))
    bias = vision["attention_bias"]
    config = replace(config, frames=vision["temporal_patch_size"], layer_norm=False, qkv_bias=bias)
    patches = load.under("patch_embed.proj")
    final_norm = config.load_norm(load, "post_layernorm")
    if checkpoint.config["model_type"] == "glm_ocr":
        config = replace(config, other_biases=bias)
        blocks = load_blocks(load.under("blocks"), OCR_BLOCK_NAMES, config)
        merger = _load_merger(load, config, out_size, 3 * out_size)
        return Vit(config, patches, blocks, merger, out_size, final_norm=final_norm)
    # In GLM-4.1V, the config's `intermediate_size` is the merger's.
    config = replace(config, intermediate_size=out_size, other_biases=False, resampling=cubic)
    side = vision["image_size"] // config.patch_size
    table = load.take("embeddings.position_embedding.weight", side * side, config.hidden_size)
    blocks = load_blocks(load.under("blocks"), BLOCK_NAMES, config)
    merger = _load_merger(load, config, out_size, vision["intermediate_size"])
    positions = config.position_embedding(table.floats(), side)
    norm = config.load_norm(load, "post_conv_layernorm")
    return Vit(
        config, patches, blocks, merger, out_size, positions, final_norm=final_norm, patch_norm=norm
    )


TEXT_FAMILY = Family(
    Processor, _config, renames=_mtp_renames, unused_prefixes=("mtp.",), gguf=glm4_gguf.SUPPORT
)
FAMILY = replace(TEXT_FAMILY, processor=GlmProcessor, encoders={VISION: _load_tower})
OCR_FAMILY = replace(FAMILY, processor=GlmOcrProcessor)
