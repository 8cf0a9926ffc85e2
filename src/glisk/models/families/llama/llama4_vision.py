"""Llama 4's images: padded tiles and an overview, and a ViT with a class token and a rotary."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from glisk.backends.ops import Rotation, Tensor
from glisk.backends.sources import Activation
from glisk.checkpoint.folder import Checkpoint
from glisk.media.appearance import Size
from glisk.models.config import DecoderConfig
from glisk.models.layers.rotary import rope_settings, tower_rotary
from glisk.models.loader import WeightLoader
from glisk.models.processor import WHOLE, ProcessedMedia, SizeOptions, as_pixels
from glisk.models.vision import siglip
from glisk.models.vision.blocks import VitConfig, load_blocks
from glisk.models.vision.tiles import TileProcessor
from glisk.models.vision.vit import Projector, Vit
from glisk.prompt.layout import Placeholder
from glisk.utils.floats import rounded_to_bfloat16
from glisk.utils.types import Floats, Ints, Json

DEFAULTS: Json = {"image_size": 448, "patch_size": 14, "pixel_shuffle_ratio": 0.5}
FIXED: Json = {"hidden_act": "gelu", "layer_norm_eps": 1e-5}  # Whatever the config says.
IMAGE = "<|image|>"
PATCH = "<|patch|>"
START = "<|image_start|>"
END = "<|image_end|>"
NEXT_COLUMN = "<|tile_x_separator|>"
NEXT_ROW = "<|tile_y_separator|>"


def _merge_size(vision: Json) -> int:
    return round(1 / float(vision["pixel_shuffle_ratio"]))


def _fitted(size: Size, room: Size) -> Size:
    """Returns the largest size of these proportions that fits."""
    (width, height), (max_width, max_height) = size, room
    if max_width / width < max_height / height:
        return max_width, max(1, min(math.floor(height * (max_width / width)), max_height))
    return max(1, min(math.floor(width * (max_height / height)), max_width)), max_height


class Llama4Processor(TileProcessor):
    option_names = frozenset({"max_patches"})
    control_tokens = IMAGE, PATCH, START, END, NEXT_COLUMN, NEXT_ROW
    resampling = Image.Resampling.BILINEAR

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = DEFAULTS | checkpoint.config["vision_config"]
        pixels = checkpoint.processor("image")
        self._max_tiles: int = pixels.get("max_patches", 16)
        self._fills_canvas = bool(pixels.get("resize_to_max_canvas"))
        side = vision["image_size"] // vision["patch_size"] // _merge_size(vision)
        super().__init__(vision["image_size"], Placeholder(side, side, PATCH))
        self.default_tokens = (self._max_tiles + 1) * self._placeholder.tokens
        self.placeholders = {"image": IMAGE}

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        columns, rows = self._grid(image.size, options)
        canvas = Image.new("RGB", (columns * self._tile, rows * self._tile))
        room = canvas.size
        if not self._fills_canvas:  # A small image grows only as far as one tile.
            width, height = (max(side, self._tile) for side in image.size)
            room = min(width, canvas.width), min(height, canvas.height)
        canvas.paste(image.resize(_fitted(image.size, room), self.resampling))
        last = (IMAGE, self._placeholder, END)
        if columns == rows == 1:
            return ProcessedMedia((START, *last), [as_pixels(canvas)], [WHOLE])
        row = (self._placeholder, NEXT_COLUMN) * (columns - 1) + (self._placeholder, NEXT_ROW)
        return self._tiled((START, *row * rows, *last), canvas, image)

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        return (math.prod(self._grid(size, options)) + 1) * self._tile**2

    def _grid(self, size: Size, options: SizeOptions) -> tuple[int, int]:
        """Returns the smallest grid that holds the image, or else what shrinks it least."""
        limit = self._tile_limit(options.max_patches or self._max_tiles, options)
        scales = {
            (columns, rows): min(columns * self._tile / size[0], rows * self._tile / size[1])
            for rows in range(1, limit + 1)
            for columns in range(1, limit // rows + 1)
        }
        holding = [scale for scale in scales.values() if scale >= 1]
        best = min(holding) if holding and not self._fills_canvas else max(scales.values())
        return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)


class Llama4Vit(Vit):
    """The shared ViT, with Llama 4's rounding of pixels and rotary positions."""

    def _pixel_values(self) -> Floats:
        """Rounds to bfloat16 after each step, as the reference does."""
        levels = np.arange(256, dtype=np.float32)[:, None] * np.float32(1 / 255)
        levels = rounded_to_bfloat16(levels)
        mean = rounded_to_bfloat16(np.array(self.config.mean, np.float32))
        std = rounded_to_bfloat16(np.array(self.config.std, np.float32))
        return rounded_to_bfloat16(rounded_to_bfloat16(levels - mean) / std)

    def _rotation(self, positions: Ints) -> Rotation | None:
        """Leaves position 0 to the class token, and puts the column before the row."""
        return super()._rotation(positions[::-1] + 1)


def _load_projector(
    load: WeightLoader, vision: Json, config: VitConfig, out_size: int
) -> Projector:
    ops = load.ops
    adapter = load.under("vision_model.vision_adapter.mlp")
    middle = vision["projector_output_dim"]
    first = adapter.linear({"fc1": middle}, config.merged_size, bias=False)
    second = adapter.linear({"fc2": middle}, middle, bias=False)
    last = load.linear({"multi_modal_projector.linear_1": out_size}, middle, bias=False)

    def project(x: Tensor) -> Tensor:
        x = ops.join_rows(x, config.patches_per_token)
        x = ops.linear(x, first, activation=Activation.GELU)
        return ops.linear(ops.linear(x, second, activation=Activation.GELU), last)

    return project


def load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    vision = DEFAULTS | checkpoint.config["vision_config"] | FIXED
    config = siglip.tower_config(vision, checkpoint.processor("image"), _merge_size(vision))
    rotary = tower_rotary(config.head_size, rope_settings(vision, 10_000)["rope_theta"])
    config = replace(config, rotary=replace(rotary, adjacent=True))
    tower = load.under("vision_model")
    side = vision["image_size"] // config.patch_size
    table = tower.take("positional_embedding_vlm", side**2 + 1, config.hidden_size).floats()
    class_token = tower.take("class_embedding", config.hidden_size).floats() + table[-1:]
    first_norm = config.load_norm(tower, "layernorm_pre")
    return Llama4Vit(
        config,
        tower.under("patch_embedding.linear"),
        load_blocks(tower.under("model.layers"), siglip.DECODER_LIKE_NAMES, config),
        _load_projector(load, vision, config, decoder.hidden_size),
        decoder.hidden_size,
        config.position_embedding(table[:-1], side),
        final_norm=config.load_norm(tower, "layernorm_post"),
        first_norm=first_norm,
        class_token=load.ops.numpy(load.ops.norm(load.ops.tensor(class_token), first_norm)),
    )
