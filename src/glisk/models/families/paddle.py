"""PaddleOCR-VL: SigLIP at a picture's own size, with a 2-D rotary, before a small decoder."""

from dataclasses import replace

from glisk.backends.ops import Activation, Tensor
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.families import llama
from glisk.models.family import Family, Network
from glisk.models.loader import Loader
from glisk.models.rotary import chunked, rope_settings, tower_rotary
from glisk.models.vision import siglip
from glisk.models.vision.grids import CLIP_MEAN, CLIP_STD, GridProcessor, bounds
from glisk.models.vision.resampling import centres

TEXT: Json = {"head_dim": 128, "rope_theta": 500_000, "rms_norm_eps": 1e-5}
TEXT |= {"tie_word_embeddings": True, "max_position_embeddings": 131_072}
VISION: Json = siglip.DEFAULTS | {"hidden_size": 1152, "intermediate_size": 4304, "image_size": 384}
VISION |= {"num_hidden_layers": 27, "num_attention_heads": 16, "patch_size": 14}
VISION |= {"spatial_merge_size": 2}
TOKENS = {"vision_start": 101_305, "image": 100_295, "vision_end": 101_306}
# From the names of transformers' own modules, which it can also save, to the published ones.
RENAMES = {
    r"^model\.language_model": "model",
    r"^model\.visual": "visual",
    r"^model\.projector": "mlp_AR",
}


class PaddleProcessor(GridProcessor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, vision = checkpoint.config, VISION | checkpoint.config["vision_config"]
        tokens = checkpoint.spelled([config.get(f"{k}_token_id", v) for k, v in TOKENS.items()])
        limits = bounds(checkpoint.processor("image"), 384 * 384, 1536 * 1536)
        super().__init__(vision["patch_size"] * vision["spatial_merge_size"], tokens[1], limits)
        self.placeholders, self.markers = {"image": tokens[1]}, {"image": "".join(tokens)}

    def enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = size
        if height < self.cell:
            width, height = round(width * self.cell / height), self.cell
        if width < self.cell:
            width, height = self.cell, round(height * self.cell / width)
        return width, height


def _decoder(config: Json) -> DecoderConfig:
    text = TEXT | llama.text_section(config)
    text["attention_bias"] = text["mlp_bias"] = text.get("use_bias")
    axes = chunked(rope_settings(text, 0).get("mrope_section") or [16, 24, 24])
    return llama.decoder_config(text, "llama", axes)


def _network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    load.tensors.rename(RENAMES)
    ops, vision = load.ops, VISION | checkpoint.config["vision_config"]
    pixels = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD} | checkpoint.processor("image")
    c = siglip.tower_config(vision, pixels, vision["spatial_merge_size"])
    c = replace(c, rotary=tower_rotary(c.width // c.heads), resampling=centres)
    projector, joined = load.under("mlp_AR"), c.width * c.merge**2
    norm = projector.norm("pre_norm", c.width, 1e-5, layer_norm=True)
    up = projector.linear({"linear_1": joined}, joined, bias=True)
    down = projector.linear({"linear_2": config.width}, joined, bias=True)

    def project(x: Tensor) -> Tensor:
        x = ops.join_rows(ops.norm(x, norm), c.merge**2)
        return ops.linear(ops.linear(x, up, activation=Activation.GELU), down)

    for unused in ("head.", "embeddings.packing_position_embedding."):  # Left from pretraining.
        load.tensors.skip(f"visual.vision_model.{unused}")
    tower = siglip.load_siglip(load.under("visual.vision_model"), c, vision, project, config.width)
    return Network(Decoder(load.under("model"), load.under("lm_head"), config), tower)


FAMILY = Family(PaddleProcessor, _decoder, _network)
