"""Gemma 3: sliding and full layers, and bidirectional attention within each image."""

import math
from dataclasses import replace

from PIL import Image

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf import support
from glisk.errors import ModelError
from glisk.media.appearance import Size
from glisk.models.config import DecoderConfig, NormNames
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.attention import AttentionSpec
from glisk.models.layers.rotary import decoder_rotary, rope_settings
from glisk.models.loader import WeightLoader, activation_named
from glisk.models.processor import WHOLE, ProcessedMedia, Processor, SizeOptions, as_pixels
from glisk.models.vision import siglip
from glisk.models.vision.tiles import TileProcessor
from glisk.models.vision.vit import Vit
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

# Published configs omit whatever equals these.
TEXT_DEFAULTS: Json = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_local_base_freq": 10_000,
    "tie_word_embeddings": True,
}
VISION_DEFAULTS = siglip.DEFAULTS | {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "patch_size": 16,
}
NORMS = NormNames(
    before_mlp="pre_feedforward_layernorm",
    after_attention="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
    query="q_norm",
    key="k_norm",
)
START = "<start_of_image>"
END = "<end_of_image>"
IMAGE = "<image_soft_token>"
TOWER_PREFIXES = (
    "vision_tower.vision_model",
    "vision_tower",
    "model.vision_tower.vision_model",
    "model.vision_tower",
)
PROJECTION = "mm_input_projection_weight"
LAYERS_OF_27B = 62


def _layer_specs(text: Json) -> list[AttentionSpec]:
    saved = text.get("rope_parameters") or {}  # As transformers saves them: by kind of layer.
    published = rope_settings(text | {"rope_parameters": None}, theta=1_000_000)
    full_rope = published | saved.get("full_attention", {})
    sliding_rope = {"rope_theta": text["rope_local_base_freq"]} | saved.get("sliding_attention", {})
    full = llama.attention_spec(text, "llama", decoder_rotary(full_rope, text["head_dim"]))
    full = replace(full, scale=text["query_pre_attn_scalar"] ** -0.5)
    sliding_rotary = decoder_rotary(sliding_rope, text["head_dim"])
    sliding = replace(full, rotary=sliding_rotary, window=text["sliding_window"])
    return llama.hybrid_specs(text, full, sliding, text["sliding_window_pattern"])


def _config(config: Json) -> DecoderConfig:
    text = TEXT_DEFAULTS | llama.text_section(config)
    for name in ("final_logit_softcapping", "use_bidirectional_attention"):
        if text.get(name):
            raise ModelError(f"Gemma 3 with {name} is not supported")
    return replace(
        llama.decoder_config(text, "llama", _layer_specs(text)),
        activation=activation_named(text["hidden_activation"]),
        embedding_scale=text["hidden_size"] ** 0.5,
        norms=NORMS,
        norm_offset=1,
        exceeds_float16=True,
    )


def _tokens_per_side(config: Json) -> int:
    return math.isqrt(config.get("mm_tokens_per_image", 256))


class Gemma3Processor(TileProcessor):
    option_names = frozenset({"do_pan_and_scan"})

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._pixels = checkpoint.processor("image")
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        side = _tokens_per_side(checkpoint.config)
        # Many GGUF files end before this token. Embeddings replace it, so any other will do.
        token = IMAGE if IMAGE in checkpoint.added_tokens.values() else END
        self.control_tokens = START, END
        super().__init__(vision["image_size"], Placeholder(side, side, token, bidirectional=True))
        self.resampling = Image.Resampling(self._pixels.get("resample", Image.Resampling.BILINEAR))
        self.default_tokens = self._placeholder.tokens
        self.placeholders = {"image": START}

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        pans_and_scans = options.do_pan_and_scan
        if pans_and_scans is None:
            pans_and_scans = self._pixels.get("do_pan_and_scan")
        width, height = image.size
        crops = self._crops(image.size, options.max_tokens) if pans_and_scans else []
        block = (f"\n\n{START}", self._placeholder, f"{END}\n\n")
        layout: list[str | Placeholder] = [*block]
        if crops:
            layout = ["Here is the original image ", *block]
            layout += [" and here are some crops to help you see better ", *block]
            layout += [" ", *block] * (len(crops) - 1)
        pixels = [as_pixels(self._as_tile(view)) for view in (image, *map(image.crop, crops))]
        boxes = [
            (left / width, top / height, right / width, bottom / height)
            for left, top, right, bottom in crops
        ]
        return ProcessedMedia(tuple(layout), pixels, [WHOLE, *boxes])

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        return int((1 + len(self._crops(size, options.max_tokens))) * self._tile**2)

    def _crops(self, size: Size, tokens: int | None) -> list[tuple[int, int, int, int]]:
        """Returns pan-and-scan's near-square strips along the longer side, if they are large."""
        smallest = self._pixels.get("pan_and_scan_min_crop_size", 256)
        limit = self._pixels.get("pan_and_scan_max_num_crops", 4)
        if tokens:
            limit = min(limit, tokens // self._placeholder.tokens - 1)
        width, height = size
        short, long = sorted(size)
        if limit < 2 or long / short < self._pixels.get("pan_and_scan_min_ratio_to_activate", 1.2):
            return []
        count = min(int(long / short + 0.5), long // smallest)
        count = min(max(count, 2), limit)
        step = math.ceil(long / count)
        if min(step, short) < smallest:
            return []
        runs = [(i * step, min(long, (i + 1) * step)) for i in range(count)]
        if width >= height:
            return [(start, 0, stop, height) for start, stop in runs]
        return [(0, start, width, stop) for start, stop in runs]


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    ops = load.ops
    vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
    merge_size = vision["image_size"] // vision["patch_size"] // _tokens_per_side(checkpoint.config)
    config = siglip.tower_config(vision, checkpoint.processor("image"), merge_size)
    prefixes = "multi_modal_projector", "model.multi_modal_projector"
    projector = load.under_any(*prefixes, having=PROJECTION)
    norm = projector.rms_norm("mm_soft_emb_norm", config.hidden_size, config.eps, offset=1)
    matrix = projector.take(PROJECTION, config.hidden_size, decoder.hidden_size)
    projection = projector.layer(PROJECTION, [matrix.transposed()])

    def project(x: Tensor) -> Tensor:
        pooled = ops.join_rows(x, config.patches_per_token, average=True)
        return ops.linear(pooled, projection, norm=norm)

    tower = load.under_any(*TOWER_PREFIXES, having="post_layernorm.weight")
    return siglip.load_siglip(tower, config, vision["image_size"], project, decoder.hidden_size)


def _gguf_text_config(text: Json, _: support.LanguageModelFile) -> Json:
    """Returns the settings that a GGUF file leaves out."""
    extra = {"query_pre_attn_scalar": text["head_dim"]}
    if text["num_hidden_layers"] == LAYERS_OF_27B:
        extra["query_pre_attn_scalar"] = text["hidden_size"] // text["num_attention_heads"]
    if "sliding_window" not in text:
        extra["sliding_window_pattern"] = 1
    return extra


def _from_gguf(projector: support.ProjectorFile) -> support.ConvertedProjector:
    vision = siglip.gguf_config(projector)
    merge_size = projector.settings.get("projector.scale_factor", 4)
    config = {
        "model_type": "gemma3",
        "vision_config": vision,
        "scale_factor": merge_size,
        "mm_tokens_per_image": (vision["image_size"] // vision["patch_size"] // merge_size) ** 2,
    }
    tensors = projector.tensors
    norm = support.less_one(tensors.pop("mm.soft_emb_norm.weight"))
    tensors["multi_modal_projector.mm_soft_emb_norm.weight"] = norm
    tensors[f"multi_modal_projector.{PROJECTION}"] = tensors.pop("mm.input_projection.weight")
    modules = siglip.gguf_modules(projector, "vision_tower")
    return projector.converted(config, modules, text_prefix="language_model.model")


GGUF_ARCHITECTURE = support.GgufArchitecture(
    "gemma3_text",
    _gguf_text_config,
    names={"ffn_norm": "pre_feedforward_layernorm"},
    norms_include_one=True,
    control_tokens=("<start_of_turn>", START, END, IMAGE),
)
TEXT_FAMILY = Family(Processor, _config, gguf=support.GgufSupport({"gemma3": GGUF_ARCHITECTURE}))
FAMILY = Family(
    Gemma3Processor,
    _config,
    encoders={VISION: _load_tower},
    gguf=support.GgufSupport(projectors={"gemma3": support.ProjectorType(("gemma3",), _from_gguf)}),
)
