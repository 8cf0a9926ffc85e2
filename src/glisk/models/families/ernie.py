"""ERNIE-4.5-VL: separate experts for text and vision, and the time drawn onto video frames."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ImageDraw, ImageFont

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation, ActivationBits, Linear
from glisk.checkpoint.folder import Checkpoint
from glisk.errors import InputError
from glisk.media.video import Frame, Video
from glisk.models.config import DecoderConfig, RowInputs
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.decoder_layer import load_mlp
from glisk.models.layers.experts import SharedExpert, load_experts, load_router
from glisk.models.layers.rotary import alternating, mrope_sections
from glisk.models.loader import WeightLoader
from glisk.models.processor import SizeOptions
from glisk.models.vision import rotary_tower
from glisk.models.vision.blocks import load_blocks
from glisk.models.vision.grids import GridProcessor, pixel_bounds
from glisk.models.vision.slices import embed_in_slices
from glisk.models.vision.vit import Vit
from glisk.prompt.prompt import VISION, Pixels
from glisk.utils.types import Floats, Json

TEXT_DEFAULTS: Json = {
    "rope_theta": 500_000,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131_072,
    "moe_k": 6,
    "moe_num_experts": 64,
    "moe_num_shared_experts": 2,
}
VISION_DEFAULTS: Json = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "hidden_act": "quick_gelu",
    "rms_norm_eps": 1e-6,
}
TOKEN_IDS = {
    "image_start_token_id": 101_304,
    "image_token_id": 100_295,
    "image_end_token_id": 101_305,
    "video_start_token_id": 101_306,
    "video_token_id": 103_367,
    "video_end_token_id": 101_307,
}
BLOCK_NAMES = rotary_tower.block_names(("mlp.fc1",), "mlp.fc2")
RENAMES = {
    r"^model\.language_model": "model",
    r"^(model\.vision_tower|vision_model)": "model.vision_model",
    "_linear.fc1": "_linear.0",
    "_linear.fc2": "_linear.2",
    "_linear.ln": "_linear.3",
}
PUBLISHED_TYPE = "ernie4_5_moe_vl"  # Baidu's own layout. The other is transformers'.
ROUTING_BIAS = "moe_statics.e_score_correction_bias"
RESAMPLER_ROWS = 32  # The fewest rows that are resampled between two pauses.


def _standard_config(config: Json) -> Json:
    """Returns the config in transformers' layout, whichever it has."""
    if config["model_type"] != PUBLISHED_TYPE:
        return config

    def values(key: str, default: int) -> list[int]:
        found = config.get(key, default)
        return found if isinstance(found, list) else [found]

    layers = config["num_hidden_layers"]
    first = min(values("moe_layer_start_index", 0))
    last = max(values("moe_layer_end_index", layers))
    interval = config.get("moe_layer_interval", 1)
    sparse = [first <= i <= last and (i + 1) % interval == 0 for i in range(layers)]
    vision = VISION_DEFAULTS | config["vision_config"]
    vision["intermediate_size"] = int(vision["hidden_size"] * vision.get("mlp_ratio", 4))
    patch_id = config.get("im_patch_id", TOKEN_IDS["image_token_id"])
    return config | {
        "mlp_layer_types": ["sparse" if flag else "dense" for flag in sparse],
        "moe_num_experts": values("moe_num_experts", 64)[0],
        "moe_num_shared_experts": config.get("moe_num_shared_experts") or 0,
        "image_token_id": patch_id,
        "video_token_id": patch_id,
        "vision_config": vision,
    }


class ErnieProcessor(GridProcessor):
    option_names = GridProcessor.option_names | {"min_frames"}

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = _standard_config(checkpoint.config)
        vision = VISION_DEFAULTS | config["vision_config"]
        self.control_tokens = checkpoint.token_texts(TOKEN_IDS, config)
        image_start, image, image_end, video_start, video, video_end = self.control_tokens
        bounds = pixel_bounds(checkpoint.processor("image"), 56 * 56, 6177 * 28 * 28)
        super().__init__(vision, image, bounds)
        self.video_token = video
        is_published = config["model_type"] == PUBLISHED_TYPE
        self._video = checkpoint.processor("video", like_images=not is_published)
        if is_published:
            image, video = "<|image@placeholder|>", "<|video@placeholder|>"
        self.video_bounds = pixel_bounds(self._video, 299 * 28 * 28, 1196 * 28 * 28)
        font_name = Path(self._video.get("font", "Roboto-Regular.ttf")).name
        self.writes_times = self._video.get("draw_on_frames", True)
        self._font = checkpoint.path.absolute() / font_name
        self.placeholders = {"image": image, "video": video}
        self.markers = {
            "image": image_start + image + image_end,
            "video": video_start + video + video_end,
        }

    def sample_indices(self, video: Video, options: SizeOptions, limit: int) -> list[int]:
        fps = options.fps or self._video.get("fps")
        count = video.duration * fps if fps else len(video)
        count = max(count, options.min_frames or self._video.get("min_frames", 16))
        count = min(count, self._video.get("max_frames", 180), limit)
        count = min(options.num_frames or count, len(video))
        return [int(i * len(video) / count + 1e-6) for i in range(math.ceil(count - 1e-6))]

    def annotated(self, frame: Frame) -> Frame:
        """Writes the frame's time in its corner."""
        if not self.writes_times:
            return frame
        size = max(1, int(min(frame.image.size) * 0.1))
        try:
            font = ImageFont.truetype(self._font, size)
        except OSError as error:
            raise InputError(f"this model needs its font {self._font.name} for video") from error
        minutes, seconds = divmod(frame.seconds, 60)
        hours, minutes = divmod(int(minutes), 60)
        stamp = f"time: {hours:02}:{minutes:02}:{seconds:05.2f}"
        image = frame.image.copy()
        draw = ImageDraw.Draw(image)
        draw.text((0, 0), stamp, "black", font, stroke_width=int(size * 0.1), stroke_fill="white")
        return Frame(frame.seconds, image)


def _load_routing(
    load: WeightLoader, config: DecoderConfig, count: int
) -> list[tuple[WeightLoader, Linear, Floats]]:
    """Returns each pool's module, router and biases. As published, the pools share a module."""
    if load.has("text_moe.gate.weight"):
        modules = [load.under("text_moe"), load.under("vision_moe")]
        routers = [load_router(module, "gate", count, config) for module in modules]
        biases = [each.take(f"gate.{ROUTING_BIAS}", 1, count).floats()[0] for each in modules]
        return list(zip(modules, routers, biases, strict=True))
    routers = []
    for name in ("gate.weight", "gate.weight_1"):
        weight = load.take(name, config.hidden_size, count).transposed()
        routers.append(load.layer(name, [weight], activation_bits=ActivationBits.EXACT))
    both = load.take(ROUTING_BIAS, 2, count).floats()
    return list(zip([load, load], routers, both, strict=True))


class ModalityMoE:
    """A `FeedForward` with separate experts for text and media, told apart by token id."""

    def __init__(self, layer: WeightLoader, config: DecoderConfig, text: Json) -> None:
        self._ops = layer.ops
        self._config = config
        load = config.after_norm(layer, config.norms.before_mlp).under("mlp")
        self._norm = config.load_norm(layer, config.norms.before_mlp)
        count = text["moe_num_experts"]
        top_k = text["moe_k"]
        sizes = text.get("moe_intermediate_size") or [1536, 512]
        self._pools = []
        for pool, (module, router, biases) in enumerate(_load_routing(load, config, count)):
            numbers = range(pool * count, (pool + 1) * count)
            experts = load_experts(module, config, sizes[pool], numbers, top_k, biases=biases)
            self._pools.append((router, experts))
        self._shared = None
        if shared_size := sizes[0] * text["moe_num_shared_experts"]:
            self._shared = SharedExpert(load_mlp(load.under("shared_experts"), config, shared_size))

    def add(self, x: Tensor, rows: RowInputs) -> None:
        normed = self._ops.norm(x, self._norm)
        with self._config.shard.all_reduce_into(x):
            self._add_routed(x, normed, rows)
            if self._shared:
                self._shared.add(self._ops, self._config, normed, x)

    def _add_routed(self, x: Tensor, normed: Tensor, rows: RowInputs) -> None:
        ops = self._ops
        visual_ids = self._config.rerouted_tokens
        if visual_ids.isdisjoint(rows.token_ids):  # As in any step that may be replayed.
            ops.assign(x, self._sums(normed, 0), add=True)
            return
        pools = np.isin(rows.token_ids, list(visual_ids)).astype(int)
        for pool in np.unique(pools):
            numbers = np.flatnonzero(pools == pool).astype(np.int32)
            ops.add_rows(x, numbers, self._sums(ops.take(normed, numbers), pool))

    def _sums(self, normed: Tensor, pool: int) -> Tensor:
        router, experts = self._pools[pool]
        sums = self._ops.zeros(*normed.shape)
        self._ops.add_experts(normed, self._ops.linear(normed, router), experts, sums)
        return sums


def _load_moe(
    text: Json, load: WeightLoader, config: DecoderConfig, layer: int
) -> ModalityMoE | None:
    kinds = text.get("mlp_layer_types")
    is_dense = kinds[layer] == "dense" if kinds else layer == 0
    return None if is_dense else ModalityMoE(load, config, text)


def _config(config: Json) -> DecoderConfig:
    config = _standard_config(config)
    text = TEXT_DEFAULTS | llama.text_section(config) | {"rope_interleave": True}
    text["attention_bias"] = text["mlp_bias"] = text.get("use_bias")
    axes = alternating(mrope_sections(text, [22, 22, 20]))
    visual_ids = frozenset(config.get(key, default) for key, default in TOKEN_IDS.items())
    dense = llama.plain_config(text, "llama", axes)
    return replace(dense, load_feed_forward=partial(_load_moe, text), rerouted_tokens=visual_ids)


class Resampler:
    def __init__(self, load: WeightLoader, inputs: int, size: int, eps: float) -> None:
        self._ops = load.ops
        self._up = load.linear({"0": size}, inputs, bias=True)
        self._down = load.linear({"2": size}, size, bias=True)
        self._norm = load.layer_norm("3", size, eps)

    def __call__(self, x: Tensor) -> Tensor:
        hidden = self._ops.linear(x, self._up, activation=Activation.GELU)
        return self._ops.norm(self._ops.linear(hidden, self._down), self._norm)


class ErnieTower:
    """The `Encoder` of images and video. The ViT sees each frame alone, and a resampler then merges
    each pair of frames. A still image is paired with itself.
    """

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> None:
        ops = load.ops
        vision = VISION_DEFAULTS | _standard_config(checkpoint.config)["vision_config"]
        config = rotary_tower.tower_config(vision, checkpoint.processor("image"))
        vit = load.under("model.vision_model")
        resampler = load.under("model.resampler_model")
        size = config.merged_size
        norm = config.load_norm(vit, "ln")
        spatial = Resampler(resampler.under("spatial_linear"), size, size, config.eps)

        def merge(x: Tensor) -> Tensor:
            return spatial(ops.join_rows(x, config.patches_per_token))

        blocks = load_blocks(vit.under("blocks"), BLOCK_NAMES, config)
        patches = vit.under("patch_embed.proj")
        self._ops = ops
        self._out_size = decoder.hidden_size
        self._vit = Vit(config, patches, blocks, merge, size, final_norm=norm)
        self._temporal = Resampler(resampler.under("temporal_linear"), 2 * size, size, config.eps)
        self._out = resampler.linear({"mlp": decoder.hidden_size}, size, bias=True)
        self._norm = resampler.rms_norm("after_norm", decoder.hidden_size, decoder.eps)

    def encode(self, pieces: Sequence[Pixels]) -> Generator[None, None, list[Tensor]]:
        frames = [frame[None] for pixels in pieces for frame in pixels]
        together = len(frames) if self._ops.defaults.encoder_tokens else 1
        encoded: list[Tensor] = []
        for start in range(0, len(frames), together):
            encoded += yield from self._vit.encode(frames[start : start + together])
        embeddings = []
        for pixels in pieces:
            own, encoded = encoded[: len(pixels)], encoded[len(pixels) :]
            embeddings.append((yield from self._resample(own[0], own[-1])))
        return embeddings

    def _resample(self, first: Tensor, second: Tensor) -> Generator[None, None, Tensor]:
        """Joins a pair of frames, or a still with itself."""
        ops = self._ops
        count, size = first.shape
        pairs = ops.empty(count, 2 * size)
        ops.assign(pairs[:, :size], first)
        ops.assign(pairs[:, size:], second)

        def embed(rows: slice) -> Tensor:
            return ops.norm(ops.linear(self._temporal(pairs[rows]), self._out), self._norm)

        step = max(RESAMPLER_ROWS, int(ops.slice_operations / (7 * size**2)))
        return embed_in_slices(ops, count, self._out_size, embed, step)


FAMILY = Family(ErnieProcessor, _config, encoders={VISION: ErnieTower}, renames=lambda _: RENAMES)
