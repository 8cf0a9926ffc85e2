"""InternVL: square tiles through a ViT that has a class token, before a Qwen decoder."""

import math
from dataclasses import replace

from PIL import Image

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Checkpoint
from glisk.errors import ModelError
from glisk.media.appearance import Size
from glisk.media.video import Video
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.families.qwen import qwen3_moe
from glisk.models.family import Family
from glisk.models.loader import WeightLoader, activation_named
from glisk.models.processor import (
    WHOLE,
    ProcessedMedia,
    SizeOptions,
    as_pixels,
    group_frames,
    spread_frames,
)
from glisk.models.vision import siglip
from glisk.models.vision.blocks import BlockNames, PlainBlock, VitConfig, load_blocks
from glisk.models.vision.grids import CLIP_NORMALIZATION
from glisk.models.vision.tiles import TileProcessor
from glisk.models.vision.vit import Projector, Vit
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

VISION_DEFAULTS: Json = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "norm_type": "layer_norm",
}
BLOCK_NAMES = BlockNames(
    attention_norm="layernorm_before",
    mlp_norm="layernorm_after",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    out="attention.projection_layer",
    up=("mlp.fc1",),
    down="mlp.fc2",
    out_gains="lambda_1",
    down_gains="lambda_2",
)
RENAMES = {r"^model\.(?=vision_tower|multi_modal_projector)": ""}
START = "<img>"
IMAGE = "<IMG_CONTEXT>"
END = "</img>"
FRAMES = 8  # As in the model card's example. The checkpoint has no number.
FRAME_TEXT_TOKENS = 8


def _vision(config: Json) -> Json:
    vision = VISION_DEFAULTS | dict(config["vision_config"])
    for key in ("image_size", "patch_size"):  # Either may be a height and an equal width.
        if isinstance(vision[key], list):
            vision[key] = vision[key][0]
    return vision


def _merge_size(config: Json) -> int:
    return round(1 / float(config.get("downsample_ratio", 0.5)))


class InternVlProcessor(TileProcessor):
    option_names = frozenset({"crop_to_patches", "max_patches"})
    control_tokens = START, IMAGE, END

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = _vision(checkpoint.config)
        pixels = checkpoint.processor("image")
        self._min_tiles: int = pixels.get("min_patches", 1)
        self._max_tiles: int = pixels.get("max_patches", 12)
        self._frames = checkpoint.processor("video").get("num_frames", FRAMES)
        side = vision["image_size"] // vision["patch_size"] // _merge_size(checkpoint.config)
        super().__init__(vision["image_size"], Placeholder(side, side, IMAGE))
        self.default_tokens = (self._max_tiles + 1) * self._placeholder.tokens
        self.placeholders = {"image": IMAGE, "video": "<video>"}

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        columns, rows = self._grid(image.size, options)
        if columns == rows == 1:
            pixels = as_pixels(self._as_tile(image))
            return ProcessedMedia((START, self._placeholder, END), [pixels], [WHOLE])
        canvas = image.resize((columns * self._tile, rows * self._tile), self.resampling)
        placeholders = [self._placeholder] * (columns * rows + 1)
        return self._tiled((START, *placeholders, END), canvas, image)

    def video(self, video: Video, options: SizeOptions) -> ProcessedMedia:
        frames = video.sample(self._sample_indices(video, options))
        groups = group_frames(frames, 1, self._as_tile, options.frame_pruning)
        kept = [group.pixels for group in groups if group.kept]
        layout: list[str | Placeholder] = []
        for number in range(1, len(kept) + 1):
            layout += [f"Frame{number}: {START}", self._placeholder, END, "\n"]
        return ProcessedMedia(tuple(layout[:-1]), kept, groups=groups)

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        return (math.prod(self._grid(size, options)) + 1) * self._tile**2

    def video_pixels(self, video: Video, options: SizeOptions) -> int:
        return (len(self._sample_indices(video, options)) + 2) * self._tile**2

    def _sample_indices(self, video: Video, options: SizeOptions) -> list[int]:
        tokens = self._placeholder.tokens + FRAME_TEXT_TOKENS
        return spread_frames(video, options, self._frames, tokens, phase=0.5)

    def _grid(self, size: Size, options: SizeOptions) -> tuple[int, int]:
        """Returns the columns and rows whose proportions are nearest the image's. Of equally near
        grids it takes the largest that the image half fills.
        """
        limit = 1 if options.crop_to_patches is False else options.max_patches or self._max_tiles
        limit = self._tile_limit(limit, options)
        grids = [
            (columns, rows)
            for columns in range(1, limit + 1)
            for rows in range(1, limit // columns + 1)
            if columns * rows >= min(self._min_tiles, limit)
        ]
        width, height = size
        errors = {grid: abs(width / height - grid[0] / grid[1]) for grid in grids}
        min_error = min(errors.values())
        nearest = sorted((grid for grid in grids if errors[grid] == min_error), key=math.prod)
        filled = [grid for grid in nearest if 2 * width * height > math.prod(grid) * self._tile**2]
        return filled[-1] if filled else nearest[0]


def _config(config: Json) -> DecoderConfig:
    text = llama.text_section({"tie_word_embeddings": True} | config)
    style = text.get("model_type", "qwen2")
    if style == "qwen3_moe":
        return qwen3_moe.text_config(text)
    if style not in ("llama", "qwen2", "qwen3"):
        raise ModelError(f"InternVL with a {style} decoder is not supported")
    return llama.plain_config(text, style)


class QkNormBlock(PlainBlock):
    """The largest tower's block, which normalises queries and keys over all heads together."""

    def __init__(self, load: WeightLoader, config: VitConfig) -> None:
        super().__init__(load, BLOCK_NAMES, config)
        size = config.hidden_size
        self._norms = [load.rms_norm(f"attention.{part}_norm", size, 1e-6) for part in "qk"]

    def project(self, x: Tensor) -> Tensor:
        qkv = super().project(x)
        size = self._config.hidden_size
        for number, norm in enumerate(self._norms):
            part = qkv[:, number * size : (number + 1) * size]
            self._ops.assign(part, self._ops.norm(part, norm))
        return qkv


def _load_projector(
    load: WeightLoader, checkpoint: Checkpoint, config: VitConfig, out_size: int
) -> Projector:
    ops = load.ops
    projector = load.under("multi_modal_projector")
    norm = projector.layer_norm("layer_norm", config.merged_size, 1e-5)
    up = projector.linear({"linear_1": out_size}, config.merged_size, bias=True)
    down = projector.linear({"linear_2": out_size}, out_size, bias=True)
    activation = activation_named(checkpoint.config.get("projector_hidden_act", "gelu"))

    def project(x: Tensor) -> Tensor:
        x = ops.join_rows(x, config.patches_per_token)
        return ops.linear(ops.linear(x, up, norm=norm, activation=activation), down)

    return project


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    if checkpoint.config.get("vision_feature_layer", -1) != -1:
        raise ModelError("InternVL with a vision_feature_layer other than -1 is not supported")
    vision = _vision(checkpoint.config)
    pixels = CLIP_NORMALIZATION | checkpoint.processor("image")
    config = siglip.tower_config(vision, pixels, _merge_size(checkpoint.config))
    layer_norm = vision["norm_type"] == "layer_norm"
    config = replace(config, layer_norm=layer_norm, qkv_bias=bool(vision.get("attention_bias")))
    layers = load.under("vision_tower.encoder.layer")
    blocks: list[PlainBlock]
    if vision.get("use_qk_norm"):
        blocks = [QkNormBlock(layers.under(str(i)), config) for i in range(config.layers)]
    else:
        blocks = load_blocks(layers, BLOCK_NAMES, config)
    embeddings = load.under("vision_tower.embeddings")
    side = vision["image_size"] // config.patch_size
    table = embeddings.take("position_embeddings", 1, 1 + side**2, config.hidden_size).floats()[0]
    class_token = embeddings.take("cls_token", 1, 1, config.hidden_size).floats()[0]
    final_norm = None
    if not vision.get("use_mean_pooling", True):
        final_norm = load.layer_norm("vision_tower.layernorm", config.hidden_size, config.eps)
    return Vit(
        config,
        embeddings.under("patch_embeddings.projection"),
        blocks,
        _load_projector(load, checkpoint, config, decoder.hidden_size),
        decoder.hidden_size,
        config.position_embedding(table[1:], side),
        final_norm=final_norm,
        class_token=class_token + table[0],
    )


FAMILY = Family(
    InternVlProcessor, _config, encoders={VISION: _load_tower}, renames=lambda _: RENAMES
)
