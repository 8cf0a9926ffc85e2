"""CLIP, which embeds texts and pictures."""

from PIL import Image

from glisk.checkpoint.folder import Checkpoint
from glisk.models import dual_encoder
from glisk.models.config import DecoderConfig
from glisk.models.family import Family
from glisk.models.layers.attention import AttentionSpec
from glisk.models.loader import WeightLoader
from glisk.models.vision import siglip
from glisk.models.vision.blocks import load_blocks
from glisk.models.vision.pooled import ClassTokenVit, PooledProcessor
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

DEFAULTS = {"num_hidden_layers": 12, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
TEXT_DEFAULTS = DEFAULTS | {
    "vocab_size": 49408,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "max_position_embeddings": 77,
}
VISION_DEFAULTS = DEFAULTS | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 32,
}
PIXEL_DEFAULTS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def _section(config: Json, name: str, defaults: Json) -> Json:
    """Returns a tower's settings. In early checkpoints a second section replaces the first."""
    return defaults | (config.get(f"{name}_config_dict") or config.get(f"{name}_config") or {})


class ClipProcessor(PooledProcessor):
    """Scales a picture's shorter side, and takes the square in its middle."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        side = _section(checkpoint.config, "vision", VISION_DEFAULTS)["image_size"]
        super().__init__(checkpoint, side)
        size = ({"size": side} | checkpoint.processor("image"))["size"]
        shorter: int = size["shortest_edge"] if isinstance(size, dict) else size
        self._shorter = max(side, shorter)

    def _resized(self, image: Image.Image) -> Image.Image:
        def middle(length: int) -> tuple[float, float]:
            scaled = self._shorter * length // min(image.size)
            start = (scaled - self._side) // 2
            return start * length / scaled, (start + self._side) * length / scaled

        (left, right), (top, bottom) = map(middle, image.size)
        return image.resize((self._side, self._side), self._resampling, (left, top, right, bottom))


def decoder_config(config: Json) -> DecoderConfig:
    return dual_encoder.text_config(_section(config, "text", TEXT_DEFAULTS), AttentionSpec)


def load_tower(checkpoint: Checkpoint, _: DecoderConfig, load: WeightLoader) -> ClassTokenVit:
    ops = load.ops
    load = load.unadapted()
    vision = _section(checkpoint.config, "vision", VISION_DEFAULTS)
    config = siglip.tower_config(vision, PIXEL_DEFAULTS | checkpoint.processor("image"), 1)
    size = config.hidden_size
    side = vision["image_size"] // config.patch_size
    out_size = load.shape("visual_projection.weight")[0]
    projection = load.linear({"visual_projection": out_size}, size, bias=False)
    tower = load.under("vision_model")
    table = tower.take("embeddings.position_embedding.weight", side * side + 1, size).floats()
    first_norm = config.load_norm(tower, "pre_layrnorm")
    class_token = tower.take("embeddings.class_embedding", size).floats() + table[:1]
    return ClassTokenVit(
        config,
        tower.under("embeddings.patch_embedding"),
        load_blocks(tower.under("encoder.layers"), siglip.NAMES, config),
        lambda x: ops.linear(x, projection),
        out_size,
        config.position_embedding(table[1:], side),
        final_norm=config.load_norm(tower, "post_layernorm"),
        first_norm=first_norm,
        class_token=ops.numpy(ops.norm(ops.tensor(class_token), first_norm)),
    )


FAMILY = Family(
    ClipProcessor,
    decoder_config,
    dual_encoder.DualEncoder,
    encoders={VISION: load_tower},
    renames=lambda _: dual_encoder.TEXT_RENAMES,
    unused_prefixes=dual_encoder.UNUSED,
)
