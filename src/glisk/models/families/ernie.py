"""ERNIE-4.5-VL: separate experts for text and vision, and the time painted onto video frames."""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import ImageDraw, ImageFont

from glisk.backends.ops import Activation, ActivationBits, Tensor
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.errors import InputError
from glisk.media.clip import Clip, Frame
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.experts import MoE, Pool, load_experts
from glisk.models.families import llama
from glisk.models.family import Family, Network
from glisk.models.layers import Mlp
from glisk.models.loader import Loader
from glisk.models.processor import Sizing
from glisk.models.rotary import alternating, rope_settings
from glisk.models.vision import rotary_tower
from glisk.models.vision.grids import GridProcessor, bounds
from glisk.models.vision.vit import Block, BlockNames, Head, Vit
from glisk.prompt.prompt import Pixels

TEXT: Json = {"rope_theta": 500_000, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
TEXT |= {"moe_k": 6, "moe_num_experts": 64, "moe_num_shared_experts": 2}
TEXT |= {"max_position_embeddings": 131_072}
VISION: Json = {"depth": 32, "hidden_size": 1280, "intermediate_size": 5120, "num_heads": 16}
VISION |= {"patch_size": 14, "spatial_merge_size": 2, "hidden_act": "quick_gelu"}
VISION |= {"rms_norm_eps": 1e-6}
TOKENS = {"image_start": 101_304, "image": 100_295, "image_end": 101_305}
TOKENS |= {"video_start": 101_306, "video": 103_367, "video_end": 101_307}
NAMES = BlockNames(("norm1", "norm2"), ("attn.qkv",), "attn.proj", ("mlp.fc1",), "mlp.fc2")
RESAMPLER_ROWS = 32  # Between pauses.
# From the names of transformers' own modules, which it can also save, to the published ones.
RENAMES = {
    r"^model\.language_model": "model",
    r"^(model\.vision_tower|vision_model)": "model.vision_model",
}
RENAMES |= {"_linear.fc1": "_linear.0", "_linear.fc2": "_linear.2", "_linear.ln": "_linear.3"}


def _token_ids(config: Json) -> list[int]:
    return [config.get(f"{name}_token_id", default) for name, default in TOKENS.items()]


class ErnieProcessor(GridProcessor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        vision, tokens = (
            VISION | checkpoint.config["vision_config"],
            checkpoint.spelled(_token_ids(checkpoint.config)),
        )
        limits = bounds(checkpoint.processor("image"), 56 * 56, 6177 * 28 * 28)
        super().__init__(vision["patch_size"] * vision["spatial_merge_size"], tokens[1], limits)
        self._video, self.video_token = checkpoint.processor("video"), tokens[4]
        self.video_bounds = bounds(self._video, 299 * 28 * 28, 1196 * 28 * 28)
        self._font = checkpoint.path / Path(self._video.get("font", "Roboto-Regular.ttf")).name
        self.placeholders = {"image": tokens[1], "video": tokens[4]}
        self.markers = {"image": "".join(tokens[:3]), "video": "".join(tokens[3:])}

    def sample_indices(self, clip: Clip, sizing: Sizing, most: int) -> list[int]:
        fps = sizing.fps or self._video.get("fps")
        count = max(clip.duration * fps if fps else len(clip), self._video.get("min_frames", 16))
        count = min(count, self._video.get("max_frames", 180), most)
        count = min(sizing.num_frames or count, len(clip))
        return [int(i * len(clip) / count + 1e-6) for i in range(math.ceil(count - 1e-6))]

    def painted(self, frame: Frame) -> Frame:
        if not self._video.get("draw_on_frames", True):
            return frame
        picture, size = frame.picture.copy(), max(1, int(min(frame.picture.size) * 0.1))
        try:
            font = ImageFont.truetype(self._font, size)
        except OSError as error:
            raise InputError(f"this model needs its font {self._font.name} for video") from error
        minutes, seconds = divmod(frame.seconds, 60)
        stamp = f"time: {int(minutes // 60):02}:{int(minutes % 60):02}:{seconds:05.2f}"
        outline = int(size * 0.1)
        ImageDraw.Draw(picture).text(
            (0, 0), stamp, "black", font, stroke_width=outline, stroke_fill="white"
        )
        return Frame(frame.seconds, picture)


def _pools(load: Loader, c: DecoderConfig, count: int, widths: list[int]) -> Iterator[Pool]:
    """Text, then vision. As published they share tensors; transformers' modules keep them apart."""
    bias, apart = "moe_statics.e_score_correction_bias", load.has("text_moe.gate.weight")
    both = None if apart else load.take(bias, 2, count).floats()
    for number, (module, name) in enumerate(
        {"text_moe": "weight", "vision_moe": "weight_1"}.items()
    ):
        own = load.under(module) if apart else load
        gate = own.under("gate")
        weight = (
            gate.take("weight", count, c.width)
            if apart
            else gate.take(name, c.width, count).transposed()
        )
        router = gate.layer(name, [weight], activation_bits=ActivationBits.EXACT)
        experts = load_experts(own, c, widths[number], range(number * count, (number + 1) * count))
        yield Pool(
            router, experts, gate.take(bias, 1, count).floats() if both is None else both[number]
        )


def _mixture(config: Json, load: Loader, c: DecoderConfig, layer: int) -> MoE | None:
    text = TEXT | llama.text_section(config)
    if text["mlp_layer_types"][layer] == "dense" if text.get("mlp_layer_types") else layer == 0:
        return None
    count, widths = text["moe_num_experts"], text.get("moe_intermediate_size") or [1536, 512]
    pools = list(_pools(load, c, count, widths))
    shared = None
    if width := widths[0] * text["moe_num_shared_experts"]:
        mlp = Mlp(load.under("shared_experts"), c, width)
        shared = mlp.up, mlp.down
    return MoE(load.ops, c.activation, text["moe_k"], pools, _token_ids(config), shared)


def _decoder(config: Json) -> DecoderConfig:
    text = TEXT | llama.text_section(config) | {"rope_interleave": True}
    text["attention_bias"] = text["mlp_bias"] = text.get("use_bias")
    axes = alternating(rope_settings(text, 0).get("mrope_section") or [22, 22, 20])
    return replace(llama.decoder_config(text, "llama", axes), mixture=partial(_mixture, config))


class Resampler:
    """Two linear layers and a norm."""

    def __init__(self, load: Loader, inputs: int, width: int, eps: float) -> None:
        self._ops, self._norm = load.ops, load.norm("3", width, eps, layer_norm=True)
        self._up = load.linear({"0": width}, inputs, bias=True)
        self._down = load.linear({"2": width}, width, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        hidden = self._ops.linear(x, self._up, activation=Activation.GELU)
        return self._ops.norm(self._ops.linear(hidden, self._down), self._norm)


class Tower:
    """The ViT sees each frame alone. A pair is then merged, and a still is paired with itself."""

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig, load: Loader) -> None:
        vision, pixels = VISION | checkpoint.config["vision_config"], checkpoint.processor("image")
        c = rotary_tower.tower_config(
            vision,
            pixels,
            width=vision["hidden_size"],
            mlp_width=vision["intermediate_size"],
            eps=vision["rms_norm_eps"],
        )
        self._ops = ops = load.ops
        vit, load = (
            load.under("model.vision_model"),
            load.under("model.resampler_model"),
        )
        joined, self._width = c.width * c.merge**2, decoder.width
        norm = vit.norm("ln", c.width, c.eps, layer_norm=True)
        spatial = Resampler(load.under("spatial_linear"), joined, joined, c.eps)
        head = Head(c.layers - 1, lambda x: spatial(ops.join_rows(ops.norm(x, norm), c.merge**2)))
        blocks = [Block(vit.under(f"blocks.{i}"), NAMES, c) for i in range(c.layers)]
        self._vit = Vit(c, vit.under("patch_embed.proj"), blocks, None, [head], joined)
        self._temporal = Resampler(load.under("temporal_linear"), 2 * joined, joined, c.eps)
        self._out = load.linear({"mlp": decoder.width}, joined, bias=True)
        self._norm = load.norm("after_norm", decoder.width, decoder.eps, layer_norm=False)

    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        ops = self._ops
        first = yield from self._vit.encode(pixels[:1])
        second = (yield from self._vit.encode(pixels[1:])) if len(pixels) > 1 else first
        count, joined = first.shape
        pairs, out = ops.empty(count, 2 * joined), ops.empty(count, self._width)
        ops.assign(pairs[:, :joined], first)
        ops.assign(pairs[:, joined:], second)
        step = max(RESAMPLER_ROWS, int(ops.slice_operations / (7 * joined**2)))
        for rows in (slice(start, start + step) for start in range(0, count, step)):
            merged = ops.linear(self._temporal(pairs[rows]), self._out)
            ops.assign(out[rows], ops.norm(merged, self._norm))
            yield
        return out


def _network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    load.tensors.rename(RENAMES)
    decoder = Decoder(load.under("model"), load.under("lm_head"), config)
    return Network(decoder, Tower(checkpoint, config, load))


FAMILY = Family(ErnieProcessor, _decoder, _network)
