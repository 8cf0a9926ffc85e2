"""Gemma 3: sliding and full layers, and images whose tokens see each other both ways."""

import math
from dataclasses import replace

from PIL import Image

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig, LayerKind, NormNames
from glisk.models.decoder import Decoder
from glisk.models.families.llama import decoder_config, text_network, text_section
from glisk.models.family import Family, Network
from glisk.models.loader import Loader, activation_named
from glisk.models.processor import WHOLE, ProcessedMedia, Processor, Sizing, still
from glisk.models.rotary import decoder_rotary, rope_settings
from glisk.models.vision import siglip
from glisk.prompt.layout import Placeholder

# Published configs omit whatever equals these.
DEFAULTS: Json = {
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
NORMS = NormNames(
    before_mlp="pre_feedforward_layernorm",
    after_attention="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
    heads=("q_norm", "k_norm"),
)
START, END = "<start_of_image>", "<end_of_image>"


def _decoder(config: Json) -> DecoderConfig:
    text = DEFAULTS | text_section(config)
    for name in ("final_logit_softcapping", "use_bidirectional_attention"):
        if text.get(name):
            raise ModelError(f"Gemma 3 with {name} is not supported")
    saved = text.pop("rope_parameters", None) or {}
    far = rope_settings(text, 1_000_000) | saved.get("full_attention", {})
    near = {"rope_theta": text["rope_local_base_freq"]} | saved.get("sliding_attention", {})
    full = LayerKind(decoder_rotary(far, text["head_dim"]))
    sliding = LayerKind(decoder_rotary(near, text["head_dim"]), text["sliding_window"])
    slides = [
        (i + 1) % text["sliding_window_pattern"] > 0 for i in range(text["num_hidden_layers"])
    ]
    if text.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in text["layer_types"]]
    return replace(
        decoder_config(text, "llama"),
        layers=[sliding if slide else full for slide in slides],
        activation=activation_named(text["hidden_activation"]),
        attention_scale=text["query_pre_attn_scalar"] ** -0.5,
        embedding_scale=text["hidden_size"] ** 0.5,
        norms=NORMS,
        norm_offset=1,
    )


def _vision(config: Json) -> Json:
    defaults = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    return siglip.DEFAULTS | defaults | dict(config["vision_config"])


def _tokens_a_side(config: Json) -> int:
    return math.isqrt(config.get("mm_tokens_per_image", 256))


class GemmaProcessor(Processor):
    options = frozenset({"do_pan_and_scan"})

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._pixels = checkpoint.processor("image")
        self._size = _vision(checkpoint.config)["image_size"]
        side = _tokens_a_side(checkpoint.config)
        self._slot = Placeholder(side, side, "<image_soft_token>", bidirectional=True)
        self.least_tokens = self.low_detail_tokens = self.default_tokens = self._slot.tokens
        self.placeholders = self.markers = {"image": START}

    def image(self, image: Image.Image, sizing: Sizing) -> ProcessedMedia:
        wanted = sizing.do_pan_and_scan
        scan = self._pixels.get("do_pan_and_scan") if wanted is None else wanted
        strips = self._strips(*image.size, sizing.max_tokens) if scan else []
        block = (f"\n\n{START}", self._slot, f"{END}\n\n")
        layout: list[str | Placeholder] = [*block]
        if strips:
            layout = ["Here is the original image ", *block]
            layout += [" and here are some crops to help you see better ", *block]
            layout += [" ", *block] * (len(strips) - 1)
        resample = Image.Resampling(self._pixels.get("resample", Image.Resampling.BILINEAR))
        views = [image, *map(image.crop, strips)]
        pixels = [still(view.resize((self._size, self._size), resample)) for view in views]
        w, h = image.size
        boxes = [(left / w, top / h, right / w, bottom / h) for left, top, right, bottom in strips]
        return ProcessedMedia(tuple(layout), pixels, [WHOLE, *boxes])

    def _strips(
        self, width: int, height: int, tokens: int | None
    ) -> list[tuple[int, int, int, int]]:
        """Pan-and-scan: near-square strips along the longer side, if they are big enough."""
        smallest = self._pixels.get("pan_and_scan_min_crop_size", 256)
        most = self._pixels.get("pan_and_scan_max_num_crops", 4)
        most = min(most, tokens // self._slot.tokens - 1) if tokens else most
        long, short = max(width, height), min(width, height)
        if most < 2 or long / short < self._pixels.get("pan_and_scan_min_ratio_to_activate", 1.2):
            return []
        count = min(max(2, min(int(long / short + 0.5), long // smallest)), most)
        step = math.ceil(long / count)
        if min(step, short) < smallest:
            return []
        runs = [(i * step, min(long, (i + 1) * step)) for i in range(count)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in runs]


def _network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    ops, vision = load.ops, _vision(checkpoint.config)
    width = vision["hidden_size"]
    merge = vision["image_size"] // vision["patch_size"] // _tokens_a_side(checkpoint.config)
    matrix = "mm_input_projection_weight"
    projector = load.wherever(matrix, "multi_modal_projector", "model.multi_modal_projector")
    norm = projector.norm(
        "mm_soft_emb_norm", width, vision["layer_norm_eps"], layer_norm=False, offset=1
    )
    weights = projector.layer(matrix, [projector.take(matrix, width, config.width).transposed()])

    def project(x: Tensor) -> Tensor:
        return ops.linear(ops.join_rows(x, merge**2, average=True), weights, norm=norm)

    towers = [f"{a}vision_tower{b}" for a in ("", "model.") for b in (".vision_model", "")]
    under, pixels = load.wherever("post_layernorm.weight", *towers), checkpoint.processor("image")
    c = siglip.tower_config(vision, pixels, merge)
    tower = siglip.load_siglip(under, c, vision, project, config.width)
    text = load.wherever("norm.weight", "language_model.model", "model.language_model")
    head = load.wherever("weight", "language_model.lm_head", "lm_head")
    return Network(Decoder(text, head, config), tower)


VISION = Family(GemmaProcessor, _decoder, _network)
TEXT = Family(lambda _: Processor(), _decoder, text_network)
