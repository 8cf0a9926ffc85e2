"""PaddleOCR-VL: SigLIP at native resolution, with a 2-D rotary, before a small decoder."""

import math
from dataclasses import replace

from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf import support
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.rotary import chunked, mrope_sections, tower_rotary
from glisk.models.loader import WeightLoader
from glisk.models.prompts import Markup, OcrPrompt
from glisk.models.vision import siglip
from glisk.models.vision.grids import CLIP_NORMALIZATION, GridProcessor, pixel_bounds
from glisk.models.vision.resampling import centres
from glisk.models.vision.vit import Vit, load_merger
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

TEXT_DEFAULTS: Json = {
    "head_dim": 128,
    "rope_theta": 500_000,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131_072,
}
VISION_DEFAULTS = siglip.SO400M | {"image_size": 384, "patch_size": 14, "spatial_merge_size": 2}
PIXEL_BOUNDS = 384 * 384, 1536 * 1536
GGUF_TOKENS = {
    "vision_start_token_id": "<|IMAGE_START|>",
    "image_token_id": "<|IMAGE_PLACEHOLDER|>",
    "vision_end_token_id": "<|IMAGE_END|>",
}
TOKEN_IDS = dict(zip(GGUF_TOKENS, (101_305, 100_295, 101_306), strict=True))
GGUF_MODULES = {
    "mm.input_norm": "mlp_AR.pre_norm",
    "mm.1": "mlp_AR.linear_1",
    "mm.2": "mlp_AR.linear_2",
}
RENAMES = {
    r"^model\.language_model": "model",
    r"^model\.visual": "visual",
    r"^model\.projector": "mlp_AR",
}
LEFT_FROM_PRETRAINING = (
    "visual.vision_model.head.",
    "visual.vision_model.embeddings.packing_position_embedding.",
)


class PaddleProcessor(GridProcessor):
    ocr_prompt = OcrPrompt(
        "OCR:", Markup.LINES, table="Table Recognition:", formula="Formula Recognition:"
    )
    enlarges_thin = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        start, image, end = checkpoint.token_texts(TOKEN_IDS)
        bounds = pixel_bounds(checkpoint.processor("image"), *PIXEL_BOUNDS)
        super().__init__(vision, image, bounds)
        self.markers = {"image": start + image + end}


def _config(config: Json) -> DecoderConfig:
    text = TEXT_DEFAULTS | llama.text_section(config)
    text["attention_bias"] = text["mlp_bias"] = text.get("use_bias")
    return llama.plain_config(text, "llama", chunked(mrope_sections(text, [16, 24, 24])))


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
    pixels = CLIP_NORMALIZATION | checkpoint.processor("image")
    config = siglip.tower_config(vision, pixels, vision["spatial_merge_size"])
    config = replace(config, rotary=tower_rotary(config.head_size), resampling=centres)
    norm = load.layer_norm("mlp_AR.pre_norm", config.hidden_size, 1e-5)
    merger = load_merger(load.under("mlp_AR"), config, decoder.hidden_size, norm)
    tower = load.under("visual.vision_model")
    return siglip.load_siglip(tower, config, vision["image_size"], merger, decoder.hidden_size)


def _from_gguf(projector: support.ProjectorFile) -> support.ConvertedProjector:
    vision = siglip.gguf_config(projector)
    side = math.isqrt(projector.tensors["v.position_embd.weight"].shape[0])
    vision["image_size"] = side * vision["patch_size"]  # The file's is that of the largest image.
    config = {"model_type": "paddleocr_vl", "vision_config": vision}
    config |= projector.token_ids(GGUF_TOKENS)
    modules = siglip.gguf_modules(projector, "visual.vision_model") | GGUF_MODULES
    return projector.converted(config, modules, projector.pixel_settings(*PIXEL_BOUNDS))


GGUF_ARCHITECTURE = support.GgufArchitecture(
    "llama", control_tokens=("<|begin_of_sentence|>", *GGUF_TOKENS.values())
)
FAMILY = Family(
    PaddleProcessor,
    _config,
    encoders={VISION: _load_tower},
    renames=lambda _: RENAMES,
    unused_prefixes=LEFT_FROM_PRETRAINING,
    gguf=support.GgufSupport(
        {"paddleocr": GGUF_ARCHITECTURE},
        {"paddleocr": support.ProjectorType(("paddleocr",), _from_gguf)},
    ),
)
