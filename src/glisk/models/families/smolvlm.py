"""Idefics3, SmolVLM and SmolVLM2: SigLIP on square tiles, pixel shuffle, one linear layer."""

import math
from dataclasses import replace
from datetime import timedelta
from typing import ClassVar

import numpy as np
from PIL import Image

from glisk.backends.ops import ActivationBits, Tensor
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.media.clip import Clip
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.families.llama import decoder_config, text_section
from glisk.models.family import Family, Network
from glisk.models.loader import BlockActivationBits, Loader
from glisk.models.processor import WHOLE, ProcessedMedia, Processor, Sizing, grouped, still
from glisk.models.vision import siglip
from glisk.prompt.layout import Placeholder

FENCE, OVERVIEW = "<fake_token_around_image>", "<global-img>"
MOST_TILES = 6  # A side: the vocabulary's row and column markers go no further.
FRAME_TEXT_TOKENS = 13

# By width and depth, as measured on the 256M checkpoints with benchmarks/kl.py.
MEASURED_TOWERS = {(768, 12): BlockActivationBits(*[ActivationBits.ROBUST] * 4)}
MEASURED_DECODERS = {
    (576, 30): BlockActivationBits(out=ActivationBits.MODERATE, up=ActivationBits.MODERATE)
}

UNITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
UNITS += ["eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen"]
UNITS += ["eighteen", "nineteen"]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def in_words(n: int) -> str:
    """As the model was trained to read a number of frames."""
    if n < 20:
        return UNITS[n]
    if n < 100:
        return TENS[n // 10 - 2] + (f"-{UNITS[n % 10]}" if n % 10 else "")
    name, unit = ("hundred", 100) if n < 1000 else ("thousand", 1000)
    rest = n % unit
    joint = " and " if rest < 100 else ", "
    return f"{in_words(n // unit)} {name}" + (joint + in_words(rest) if rest else "")


def _vision(config: Json) -> Json:
    defaults = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    return siglip.DEFAULTS | defaults | dict(config["vision_config"])


class SmolProcessor(Processor):
    options = frozenset({"do_image_splitting"})
    size_keys: ClassVar = {"longest_edge": "longest_edge"}

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, pixels = checkpoint.config, checkpoint.processor("image")
        self._tile: int = pixels.get("max_image_size", {}).get("longest_edge", 364)
        self._longest = pixels.get("size", {}).get("longest_edge", 4 * self._tile)
        self._split = pixels.get("do_image_splitting", True)
        self._filter = Image.Resampling(pixels.get("resample", Image.Resampling.LANCZOS))
        side = self._tile // _vision(config)["patch_size"] // config.get("scale_factor", 2)
        self._slot = Placeholder(side, side, "<image>")
        self.least_tokens = self.low_detail_tokens = self._slot.tokens
        self.default_tokens = self._tokens(self._longest, self._longest)
        self.placeholders = {"image": "<image>"}
        if config["model_type"] == "smolvlm":
            self.placeholders |= {"video": "<video>"}
        self.markers = self.placeholders
        video = checkpoint.processor("video")
        sampling = video.get("video_sampling", video)
        self._fps = sampling.get("fps", 1)
        self._max_frames = sampling.get("max_frames") or sampling.get("num_frames", 64)

    def _tokens(self, width: int, height: int) -> int:
        tiles = math.prod(self._tiled(width, height)) // self._tile**2
        return (tiles + (tiles > 1)) * self._slot.tokens

    def _tiled(self, width: int, height: int) -> tuple[int, int]:
        """Each side stretched up to whole tiles, the longer one first."""
        aspect, tile = width / height, self._tile
        long = math.ceil(max(width, height) / tile) * tile
        short = int(long / aspect if width >= height else long * aspect)
        short = max(1, math.ceil(short / tile)) * tile
        return (long, short) if width >= height else (short, long)

    def image(self, image: Image.Image, sizing: Sizing) -> ProcessedMedia:
        tile = self._tile
        split = self._split if sizing.do_image_splitting is None else sizing.do_image_splitting
        longest = min(sizing.longest_edge or self._longest, MOST_TILES * tile)
        while split and longest > tile and sizing.max_tokens:
            if self._tokens(*_fit(image.size, longest)) <= sizing.max_tokens:
                break
            longest = (longest - 1) // tile * tile
        image = image.resize(_fit(image.size, longest), self._filter)
        image = image.resize(self._tiled(*image.size) if split else (tile, tile), self._filter)
        overview = (FENCE + OVERVIEW, self._slot, FENCE)
        columns, rows = image.width // tile, image.height // tile
        if rows == columns == 1:
            return ProcessedMedia(overview, [still(image)], [WHOLE])
        layout: list[str | Placeholder] = []
        pixels, boxes = [], []
        for y in range(rows):
            for x in range(columns):
                layout += [f"{FENCE}<row_{y + 1}_col_{x + 1}>", self._slot]
                pixels.append(
                    still(image.crop((x * tile, y * tile, (x + 1) * tile, (y + 1) * tile)))
                )
                boxes.append((x / columns, y / rows, (x + 1) / columns, (y + 1) / rows))
            layout.append("\n")
        pixels.append(still(image.resize((tile, tile), self._filter)))
        return ProcessedMedia((*layout, "\n", *overview), pixels, [*boxes, WHOLE])

    def video(self, clip: Clip, sizing: Sizing) -> ProcessedMedia:
        def resize(frame: Image.Image) -> Image.Image:
            return frame.resize((self._tile, self._tile), self._filter)

        groups = grouped(clip.sample(self._ticks(clip, sizing)), 1, resize, sizing.frame_pruning)
        kept = [group for group in groups if group.kept]
        layout: list[str | Placeholder] = [
            f"You are provided the following series of {in_words(len(kept))} frames from a "
            f"{timedelta(seconds=int(clip.duration))} [H:MM:SS] video.\n"
        ]
        for group in kept:
            minutes, seconds = divmod(int(group.seconds[0]), 60)
            layout += [
                f"\nFrame from {minutes:02}:{seconds:02}:{FENCE}{OVERVIEW}",
                self._slot,
                FENCE,
            ]
        return ProcessedMedia((*layout, "\n\n"), [group.pixels for group in kept], groups=groups)

    def _ticks(self, clip: Clip, sizing: Sizing) -> list[int]:
        fitting = sizing.clip_tokens // (self._slot.tokens + FRAME_TEXT_TOKENS)
        most = min(sizing.max_frames, fitting, fitting if sizing.fps else self._max_frames)
        count = sizing.num_frames or min(round((sizing.fps or self._fps) * clip.duration), most)
        first, last = 0, len(clip) - 1
        if clip.duration - 2 > max(
            count, self._max_frames * self._fps
        ):  # Skip the first and last second.
            rate = len(clip) / clip.duration
            first, last = int(rate), min(last, int(len(clip) - rate))
        sample_indices: list[int] = np.linspace(
            first, last, max(1, min(count, len(clip))), dtype=int
        ).tolist()
        return sample_indices


def _fit(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """The longer side becomes `longest`, and the other is rounded down, then up to even."""
    width, height = size
    aspect = width / height
    short = int(longest / aspect if width >= height else longest * aspect)
    short = max(1, short + short % 2)
    return (longest, short) if width >= height else (short, longest)


def _decoder(config: Json) -> DecoderConfig:
    text = text_section(config)
    plain = decoder_config(text, text.get("model_type", "llama"))
    bits = MEASURED_DECODERS.get((plain.width, len(plain.layers)), BlockActivationBits())
    return replace(plain, activation_bits=bits)


def _network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    ops, vision = load.ops, _vision(checkpoint.config)
    merge = checkpoint.config.get("scale_factor", 2)
    connector = load.under("model.connector.modality_projection")
    weights = connector.linear({"proj": config.width}, vision["hidden_size"] * merge**2, bias=False)

    def project(x: Tensor) -> Tensor:
        return ops.linear(ops.join_rows(x, merge**2), weights)

    bits = MEASURED_TOWERS.get(
        (vision["hidden_size"], vision["num_hidden_layers"]), BlockActivationBits()
    )
    pixels, under = checkpoint.processor("image"), load.under("model.vision_model")
    c = replace(siglip.tower_config(vision, pixels, merge), activation_bits=bits)
    tower = siglip.load_siglip(under, c, vision, project, config.width)
    return Network(Decoder(load.under("model.text_model"), load.under("lm_head"), config), tower)


FAMILY = Family(SmolProcessor, _decoder, _network)
