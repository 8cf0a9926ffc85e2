"""Gemma 4's images and video: a budget of tokens, and a tower whose blocks are like a decoder's."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from glisk.backends.ops import Tensor
from glisk.backends.patches import InterpolationWeights, PositionTable
from glisk.backends.sources import ActivationBits
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.stored import Indices
from glisk.errors import InputError
from glisk.media.appearance import Size
from glisk.media.video import Video
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.layers.rotary import rope_settings, tower_rotary
from glisk.models.loader import WeightLoader
from glisk.models.processor import (
    WHOLE,
    ProcessedMedia,
    Processor,
    SizeOptions,
    as_pixels,
    group_frames,
    spread_frames,
)
from glisk.models.vision import siglip
from glisk.models.vision.blocks import VitConfig
from glisk.models.vision.resampling import Cells, PositionEmbedding
from glisk.models.vision.vit import Projector, Vit
from glisk.prompt.layout import Placeholder
from glisk.utils.types import Json

VISION_DEFAULTS: Json = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10_240,
}
START = "<|image>"
IMAGE = "<|image|>"
END = "<image|>"
VIDEO = "<|video|>"
BUDGETS = (70, 140, 280, 560, 1120)  # The numbers of tokens that the model was trained on.
FRAME_TEXT_TOKENS = 9


class Gemma4Processor(Processor):
    option_names = frozenset({"max_soft_tokens"})
    control_tokens: Collection[str] = START, IMAGE, END
    low_detail_tokens = BUDGETS[0]
    writes_times = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        text = llama.text_section(checkpoint.config)
        self._cell: int = vision["patch_size"] * vision["pooling_kernel_size"]
        default = "vision" if checkpoint.config["model_type"] == "gemma4_unified" else None
        self._bidirectional = text.get("use_bidirectional_attention", default) == "vision"
        self._video = checkpoint.processor("video", like_images=False)
        self._video_token = VIDEO if VIDEO in checkpoint.added_tokens.values() else IMAGE
        self.default_tokens = checkpoint.processor("image").get("max_soft_tokens", 280)
        self.placeholders = {"image": IMAGE, "video": VIDEO}

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        columns, rows = _grid(image.size, _budget(options, self.default_tokens), self._cell)
        placeholder = Placeholder(rows, columns, IMAGE, self._bidirectional)
        pixels = as_pixels(self._resize(image, columns, rows))
        return ProcessedMedia((START, placeholder, END), [pixels], [WHOLE])

    def video(self, video: Video, options: SizeOptions) -> ProcessedMedia:
        columns, rows = _grid(video.size, self._frame_budget(options), self._cell)
        frames = video.sample(self._sample_indices(video, options))
        resize = partial(self._resize, columns=columns, rows=rows)
        groups = group_frames(frames, 1, resize, options.frame_pruning)
        kept = [group for group in groups if group.kept]
        placeholder = Placeholder(rows, columns, self._video_token, self._bidirectional)
        layout: list[str | Placeholder] = []
        for group in kept:
            minutes, seconds = divmod(int(group.seconds[0] + 1e-6), 60)
            layout += [f"{minutes:02}:{seconds:02} {START}", placeholder, END, " "]
        return ProcessedMedia(tuple(layout[:-1]), [group.pixels for group in kept], groups=groups)

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        return _budget(options, self.default_tokens) * self._cell**2

    def video_pixels(self, video: Video, options: SizeOptions) -> int:
        frames = len(self._sample_indices(video, options)) + 2
        return frames * self._frame_budget(options) * self._cell**2

    def _frame_budget(self, options: SizeOptions) -> int:
        return _budget(options, self._video.get("max_soft_tokens", BUDGETS[0]))

    def _sample_indices(self, video: Video, options: SizeOptions) -> list[int]:
        tokens = self._frame_budget(options) + FRAME_TEXT_TOKENS
        return spread_frames(video, options, self._video.get("num_frames", 32), tokens)

    def _resize(self, image: Image.Image, columns: int, rows: int) -> Image.Image:
        return image.resize((columns * self._cell, rows * self._cell), Image.Resampling.BICUBIC)


def _budget(options: SizeOptions, default: int) -> int:
    budget = options.max_soft_tokens or default
    if budget not in BUDGETS:
        raise InputError(f"max_soft_tokens must be one of {', '.join(map(str, BUDGETS))}")
    return min(budget, options.max_tokens or budget)


def _grid(size: Size, budget: int, cell: int) -> tuple[int, int]:
    """Returns the columns and rows of an image that is scaled, up or down, to fill the budget."""
    width, height = size
    scale = math.sqrt(budget * cell**2 / (width * height))
    columns, rows = (math.floor(scale * side / cell) for side in size)
    if not rows:
        return max(1, min(width // height, budget)), 1
    if not columns:
        return 1, min(height // width, budget)
    return columns, rows


class ClippedLinear:
    """A linear layer whose input and output may be clamped. `rows` reorders its outputs."""

    def __init__(
        self, load: WeightLoader, outputs: int, inputs: int, rows: Indices | None = None
    ) -> None:
        self._ops = load.ops
        weight = load.take("linear.weight", outputs, inputs)
        if rows is not None:
            weight = weight.select(rows)
        self._weights = load.layer("linear", [weight], activation_bits=ActivationBits.MODERATE)
        self._input_bounds = _bounds(load, "input")
        self._output_bounds = _bounds(load, "output")

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        ops = self._ops
        if self._input_bounds:
            x = ops.clamp(x, *self._input_bounds)
        result = ops.linear(x, self._weights)
        if self._output_bounds:
            return ops.clamp(result, *self._output_bounds, result if out is None else out)
        if out is not None:
            ops.assign(out, result)
        return result


def _bounds(load: WeightLoader, side: str) -> tuple[float, float] | None:
    if not load.has(f"{side}_min"):
        return None
    return load.number(f"{side}_min"), load.number(f"{side}_max")


class ClippedBlock:
    """The `Block` of Gemma 4's tower. The checkpoint rotates each half of a head on its own, the
    first by column. Swapping the middle quarters of queries and keys makes that one rotation.
    """

    def __init__(self, load: WeightLoader, config: VitConfig) -> None:
        self._ops = load.ops
        self._config = config
        size = config.hidden_size
        wide = config.intermediate_size
        rows = np.arange(size).reshape(config.heads, 4, -1)[:, [0, 2, 1, 3]].ravel()
        attention = load.under("self_attn")
        self._qkv = [
            ClippedLinear(attention.under("q_proj"), size, size, rows),
            ClippedLinear(attention.under("k_proj"), size, size, rows),
            ClippedLinear(attention.under("v_proj"), size, size),
        ]
        self.head_norms = []
        for part in "qk":
            gains = attention.take(f"{part}_norm.weight", config.head_size).floats()
            gains = gains[rows[: config.head_size]]
            self.head_norms.append(load.ops.load_norm(gains, None, config.eps, layer_norm=False))
        self._value_norm = load.bare_norm(config.head_size, config.eps)
        self._out = ClippedLinear(attention.under("o_proj"), size, size)
        self._gate = ClippedLinear(load.under("mlp.gate_proj"), wide, size)
        self._up = ClippedLinear(load.under("mlp.up_proj"), wide, size)
        self._down = ClippedLinear(load.under("mlp.down_proj"), size, wide)
        self._before_attention = config.load_norm(load, "input_layernorm")
        self._after_attention = config.load_norm(load, "post_attention_layernorm")
        self._before_mlp = config.load_norm(load, "pre_feedforward_layernorm")
        self._after_mlp = config.load_norm(load, "post_feedforward_layernorm")

    def project(self, x: Tensor) -> Tensor:
        ops = self._ops
        count, size = x.shape
        normed = ops.norm(x, self._before_attention)
        qkv = ops.empty(count, 3 * size)
        for number, layer in enumerate(self._qkv):
            layer(normed, qkv[:, number * size : (number + 1) * size])
        ops.norm_heads(qkv[:, 2 * size :], self._value_norm)
        return qkv

    def finish(self, x: Tensor, attended: Tensor) -> None:
        ops = self._ops
        ops.norm(self._out(attended), self._after_attention, add_to=x)
        normed = ops.norm(x, self._before_mlp)
        hidden = ops.activate(self._gate(normed), self._config.activation)
        ops.multiply(hidden, self._up(normed))
        ops.norm(self._down(hidden), self._after_mlp, add_to=x)


def _tower_config(vision: Json) -> VitConfig:
    names = {"layer_norm_eps": vision["rms_norm_eps"], "hidden_act": vision["hidden_activation"]}
    config = siglip.tower_config(vision | names, {}, vision["pooling_kernel_size"])
    rotary = tower_rotary(config.head_size, rope_settings(vision, theta=100)["rope_theta"])
    rotary = replace(rotary, axes=rotary.axes[::-1].copy())
    return replace(config, layer_norm=False, flat_patches=True, attention_scale=1, rotary=rotary)


def _load_pooler(load: WeightLoader, config: VitConfig, out_size: int) -> Projector:
    ops = load.ops
    size = config.hidden_size
    bias = np.zeros(size, np.float32)
    gains = np.ones(size, np.float32)
    if load.has("vision_tower.std_bias"):
        bias = load.take("vision_tower.std_bias", size).floats()
        gains = load.take("vision_tower.std_scale", size).floats()
    norm = load.bare_norm(size, config.eps)
    projection = load.linear({"embed_vision.embedding_projection": out_size}, size, bias=False)

    def pool(x: Tensor) -> Tensor:
        pooled = ops.numpy(ops.join_rows(x, config.patches_per_token, average=True))
        standard = (pooled * np.float32(size**0.5) - bias) * gains  # float16 would overflow.
        return ops.linear(ops.tensor(standard), projection, norm=norm)

    return pool


def load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    load = load.under("model")
    vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
    config = _tower_config(vision)
    patches = load.under("vision_tower.patch_embedder")
    shape = (2, vision["position_embedding_size"], config.hidden_size)
    longest = BUDGETS[-1] * config.merge_size
    by_axis = patches.take("position_embedding_table", *shape).floats()[:, :longest]
    first_row = by_axis.shape[1]  # The columns' embeddings come first.

    def interpolation(cells: Cells) -> InterpolationWeights:
        rows = np.stack([cells.x, first_row + cells.y])
        return InterpolationWeights(rows, np.ones(rows.shape, np.float32))

    positions = PositionEmbedding(PositionTable(np.concatenate(by_axis)), interpolation)
    layers = load.under("vision_tower.encoder.layers")
    blocks = [ClippedBlock(layers.under(str(index)), config) for index in range(config.layers)]
    pooler = _load_pooler(load, config, decoder.hidden_size)
    return Vit(config, patches.under("input_proj"), blocks, pooler, decoder.hidden_size, positions)
