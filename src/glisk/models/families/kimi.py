"""Kimi-VL: a native-resolution tower before DeepSeek-V3. Images are padded to whole cells."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from glisk.backends.ops import Rotary
from glisk.checkpoint.folder import Checkpoint
from glisk.errors import ModelError
from glisk.media.appearance import Size
from glisk.models.config import DecoderConfig
from glisk.models.families import deepseek
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.rotary import tower_rotary
from glisk.models.loader import WeightLoader
from glisk.models.processor import WHOLE, ProcessedMedia, Processor, SizeOptions, as_pixels
from glisk.models.vision import siglip
from glisk.models.vision.blocks import BlockNames, load_blocks
from glisk.models.vision.grids import CLIP_NORMALIZATION
from glisk.models.vision.resampling import cubic
from glisk.models.vision.vit import Vit, load_merger
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

VISION_DEFAULTS: Json = siglip.SO400M | {
    "patch_size": 14,
    "init_pos_emb_height": 64,
    "merge_kernel_size": [2, 2],
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-5,
}
BLOCK_NAMES = BlockNames("norm0", "norm1", ("wqkv",), "wo", ("mlp.fc0",), "mlp.fc1")
IMAGE = "<|media_pad|>"
MARKER = f"<|media_start|>image<|media_content|>{IMAGE}<|media_end|>"


class KimiProcessor(Processor):
    control_tokens = (IMAGE,)
    low_detail_tokens = 256

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        pixels = checkpoint.processor("image")
        if not pixels.get("pad_input"):
            raise ModelError("Kimi-VL without pad_input, which crops pictures, is not supported")
        self._patch: int = vision["patch_size"]
        self._cell: int = self._patch * vision["merge_kernel_size"][0]
        self._max_patches: int = pixels.get("in_token_limit", 4096)
        self.default_tokens = self._max_patches * self._patch**2 // self._cell**2
        self.placeholders = {"image": IMAGE}
        self.markers = {"image": MARKER}

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        size = self._size(image.size, options)
        columns, rows = self._grid(size)
        padded = Image.new("RGB", (columns * self._cell, rows * self._cell))
        padded.paste(image.resize(size, Image.Resampling.BICUBIC))
        return ProcessedMedia((Placeholder(rows, columns, IMAGE),), [as_pixels(padded)], [WHOLE])

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        return math.prod(self._grid(self._size(size, options))) * self._cell**2

    def _grid(self, size: Size) -> Size:
        return math.ceil(size[0] / self._cell), math.ceil(size[1] / self._cell)

    def _size(self, size: Size, options: SizeOptions) -> Size:
        """Returns the size before the padding."""
        width, height = size
        patches = (width // self._patch) * (height // self._patch)
        scale = math.sqrt(self._max_patches / max(patches, self._max_patches))
        while True:
            scaled = max(1, int(width * scale)), max(1, int(height * scale))
            if math.prod(self._grid(scaled)) <= (options.max_tokens or math.inf):
                return scaled
            scale *= 0.98


def _rotary(head_size: int) -> Rotary:
    """Returns the tower's rotary, whose adjacent pairs take the column and the row in turn."""
    half = tower_rotary(head_size).frequencies[: head_size // 4]
    return Rotary(half.repeat(2), np.tile(np.array([1, 0], np.int32), len(half)), adjacent=True)


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
    pixels = CLIP_NORMALIZATION | checkpoint.processor("image")
    config = siglip.tower_config(vision, pixels, vision["merge_kernel_size"][0])
    config = replace(config, rotary=_rotary(config.head_size), resampling=cubic)
    tower = load.under("vision_tower")
    side = vision["init_pos_emb_height"]
    table = tower.take("patch_embed.pos_emb.weight", side, side, config.hidden_size).floats()
    projector = load.under("multi_modal_projector")
    norm = projector.layer_norm("pre_norm", config.hidden_size, 1e-5)
    patches = tower.under("patch_embed.proj")
    blocks = load_blocks(tower.under("encoder.blocks"), BLOCK_NAMES, config)
    merger = load_merger(projector, config, decoder.hidden_size, norm)
    positions = config.position_embedding(table, side)
    final = config.load_norm(tower, "encoder.final_layernorm")
    return Vit(config, patches, blocks, merger, decoder.hidden_size, positions, final_norm=final)


FAMILY = Family(
    KimiProcessor,
    lambda config: deepseek.text_config(llama.text_section(config)),
    encoders={VISION: _load_tower},
)
