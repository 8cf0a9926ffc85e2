"""SigLIP and SigLIP 2, which embed texts and pictures. The type `siglip2` is NaFlex."""

import math
from bisect import bisect_right
from dataclasses import replace

from PIL import Image

from glisk.checkpoint.folder import Checkpoint
from glisk.models import dual_encoder
from glisk.models.config import DecoderConfig
from glisk.models.family import Family
from glisk.models.layers.attention import BidirectionalSpec
from glisk.models.loader import WeightLoader
from glisk.models.prompts import RetrievalPrompts
from glisk.models.vision import siglip
from glisk.models.vision.pooled import AttentionPooledVit, AttentionPooling, PooledProcessor
from glisk.models.vision.resampling import antialiased
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

BASE = siglip.DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
TEXT_DEFAULTS = BASE | {"vocab_size": 32000, "max_position_embeddings": 64}
NAFLEX_PATCHES = 256
MAX_ENLARGEMENT = 100


def _vision(checkpoint: Checkpoint) -> Json:
    return BASE | (checkpoint.config.get("vision_config") or {})


class SquareProcessor(PooledProcessor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, _vision(checkpoint)["image_size"])

    def _resized(self, image: Image.Image) -> Image.Image:
        return image.resize((self._side, self._side), self._resampling)


class NaFlexProcessor(PooledProcessor):
    """Keeps a picture's proportions, at the largest scale that gives no more than its patches."""

    default_resampling = Image.Resampling.BILINEAR

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._patch = _vision(checkpoint)["patch_size"]
        self._patches = checkpoint.processor("image").get("max_num_patches", NAFLEX_PATCHES)
        super().__init__(checkpoint, math.ceil(self._patches**0.5) * self._patch)

    def _resized(self, image: Image.Image) -> Image.Image:
        def grid(millionths: int) -> list[int]:
            return [math.ceil(side * millionths / 1e6 / self._patch) for side in image.size]

        scales = range(1, MAX_ENLARGEMENT * 10**6)
        fitting = bisect_right(scales, self._patches, key=lambda scale: math.prod(grid(scale)))
        across, down = grid(max(1, fitting))
        return image.resize((across * self._patch, down * self._patch), self._resampling)


def decoder_config(config: Json) -> DecoderConfig:
    text = TEXT_DEFAULTS | (config.get("text_config") or {})
    return dual_encoder.text_config(text, BidirectionalSpec)


def load_tower(checkpoint: Checkpoint, _: DecoderConfig, load: WeightLoader) -> AttentionPooledVit:
    vision = _vision(checkpoint)
    load = load.unadapted().under("vision_model")
    config = siglip.tower_config(vision, checkpoint.processor("image"), merge_size=1)
    config = replace(config, flat_patches=True, resampling=antialiased)
    side = math.isqrt(load.shape("embeddings.position_embedding.weight")[0]) * config.patch_size
    head = AttentionPooling(load.under("head"), config)
    tower = siglip.load_siglip(load, config, side, head.keys_and_values, 2 * config.hidden_size)
    return AttentionPooledVit(load, tower, head)


FAMILY = Family(
    SquareProcessor,
    decoder_config,
    dual_encoder.DualEncoder,
    encoders={VISION: load_tower},
    renames=lambda _: dual_encoder.TEXT_RENAMES,
    unused_prefixes=dual_encoder.UNUSED,
    retrieval=RetrievalPrompts(pads_texts=True),
)
NAFLEX_FAMILY = replace(
    FAMILY, processor=NaFlexProcessor, retrieval=RetrievalPrompts(lower_case=True, pads_texts=True)
)
