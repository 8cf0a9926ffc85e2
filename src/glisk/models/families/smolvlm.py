"""Idefics3, SmolVLM and SmolVLM2: SigLIP on square tiles, pixel shuffle, one linear layer."""

import math
import re
from datetime import timedelta
from typing import ClassVar

import numpy as np
from PIL import Image

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf import support
from glisk.media.appearance import Size
from glisk.media.video import Video
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.loader import WeightLoader
from glisk.models.processor import WHOLE, ProcessedMedia, SizeOptions, as_pixels, group_frames
from glisk.models.prompts import FieldPrompts
from glisk.models.vision import siglip
from glisk.models.vision.tiles import TileProcessor
from glisk.models.vision.vit import Vit
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

IMAGE = "<image>"
DELIMITER = "<fake_token_around_image>"
OVERVIEW = "<global-img>"
MAX_TILES_PER_SIDE = 6  # The vocabulary's row and column markers go no further.
FRAME_TEXT_TOKENS = 13
VISION_DEFAULTS = siglip.DEFAULTS | {
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "patch_size": 32,
}
# Told to answer yes or no, the first SmolVLM says no. Not told to, SmolVLM2 says yes.
FIELD_PROMPTS = FieldPrompts(
    value=(
        *FieldPrompts().value[:2],
        ("What is the {name} written in this document?", 'The {name} is "'),
        ("Which {name} is this?\nGive a very brief answer.", ""),
    ),
    presence=("Is there a {name} in the image?", FieldPrompts().presence[1]),
    thing=("Is there a {name} in the image?", "Is a {name} visible? Give a very brief answer."),
    yes_or_no=("{question}", "{question} Give a very brief answer."),
)
SECOND_FIELD_PROMPTS = FIELD_PROMPTS._replace(
    thing=(*FIELD_PROMPTS.thing, "Is {name} visible in the image?\nAnswer yes or no."),
    yes_or_no=(*FIELD_PROMPTS.yes_or_no, "{question}\nAnswer yes or no."),
)

UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()


def in_words(number: int) -> str:
    """Spells a number of frames as the model was trained to read it."""
    if number < 20:
        return UNITS[number]
    if number < 100:
        tens, units = divmod(number, 10)
        return f"{TENS[tens - 2]}-{UNITS[units]}" if units else TENS[tens - 2]
    name, unit = ("hundred", 100) if number < 1000 else ("thousand", 1000)
    count, rest = divmod(number, unit)
    words = f"{in_words(count)} {name}"
    if not rest:
        return words
    joint = " and " if rest < 100 else ", "
    return words + joint + in_words(rest)


def _merge_size(config: Json) -> int:
    return int(config.get("scale_factor", 2))


class SmolVlmProcessor(TileProcessor):
    option_names = frozenset({"do_image_splitting"})
    size_keys: ClassVar = {"longest_edge": "longest_edge"}
    writes_times = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        pixels = checkpoint.processor("image")
        tile = pixels.get("max_image_size", {}).get("longest_edge", 364)
        self._longest_edge = pixels.get("size", {}).get("longest_edge", 4 * tile)
        self._splits = pixels.get("do_image_splitting", True)
        self.resampling = Image.Resampling(pixels.get("resample", Image.Resampling.LANCZOS))
        vision = VISION_DEFAULTS | config["vision_config"]
        side = tile // vision["patch_size"] // _merge_size(config)
        super().__init__(tile, Placeholder(side, side, IMAGE))
        self.default_tokens = self._tokens(self._longest_edge, self._longest_edge)
        self.placeholders = {"image": IMAGE}
        self.field_prompts = FIELD_PROMPTS
        if config["model_type"] == "smolvlm":
            self.field_prompts = SECOND_FIELD_PROMPTS
            self.placeholders |= {"video": "<video>"}
        self.control_tokens = IMAGE, DELIMITER
        video = checkpoint.processor("video")
        sampling = video.get("video_sampling", video)
        self._fps = sampling.get("fps", 1)
        self._max_frames = sampling.get("max_frames") or sampling.get("num_frames", 64)

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        tile = self._tile
        image = self._resize(image, options)
        overview = (DELIMITER + OVERVIEW, self._placeholder, DELIMITER)
        columns = image.width // tile
        rows = image.height // tile
        if rows == columns == 1:
            return ProcessedMedia(overview, [as_pixels(image)], [WHOLE])
        layout: list[str | Placeholder] = []
        for y in range(rows):
            for x in range(columns):
                layout += [f"{DELIMITER}<row_{y + 1}_col_{x + 1}>", self._placeholder]
            layout.append("\n")
        return self._tiled((*layout, "\n", *overview), image, image)

    def video(self, video: Video, options: SizeOptions) -> ProcessedMedia:
        frames = video.sample(self._sample_indices(video, options))
        groups = group_frames(frames, 1, self._as_tile, options.frame_pruning)
        kept = [group for group in groups if group.kept]
        layout: list[str | Placeholder] = [
            f"You are provided the following series of {in_words(len(kept))} frames from a "
            f"{timedelta(seconds=int(video.duration))} [H:MM:SS] video.\n"
        ]
        for group in kept:
            minutes, seconds = divmod(int(group.seconds[0]), 60)
            caption = f"\nFrame from {minutes:02}:{seconds:02}:"
            layout += [caption + DELIMITER + OVERVIEW, self._placeholder, DELIMITER]
        return ProcessedMedia((*layout, "\n\n"), [group.pixels for group in kept], groups=groups)

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        tiled = self._tiled_size(*_fit(size, self._longest_edge_for(options)))
        return math.prod(tiled) + self._tile**2

    def video_pixels(self, video: Video, options: SizeOptions) -> int:
        return (len(self._sample_indices(video, options)) + 2) * self._tile**2

    def _longest_edge_for(self, options: SizeOptions) -> int:
        return min(options.longest_edge or self._longest_edge, MAX_TILES_PER_SIDE * self._tile)

    def _resize(self, image: Image.Image, options: SizeOptions) -> Image.Image:
        """Resizes to whole tiles, in the reference's two steps."""
        tile = self._tile
        splits = self._splits if options.do_image_splitting is None else options.do_image_splitting
        longest = self._longest_edge_for(options)
        while splits and longest > tile and options.max_tokens:
            if self._tokens(*_fit(image.size, longest)) <= options.max_tokens:
                break
            longest = (longest - 1) // tile * tile
        image = image.resize(_fit(image.size, longest), self.resampling)
        if not splits:
            return self._as_tile(image)
        return image.resize(self._tiled_size(*image.size), self.resampling)

    def _tokens(self, width: int, height: int) -> int:
        tiles = math.prod(self._tiled_size(width, height)) // self._tile**2
        pieces = tiles + 1 if tiles > 1 else 1  # Several tiles are followed by an overview.
        return pieces * self._placeholder.tokens

    def _tiled_size(self, width: int, height: int) -> tuple[int, int]:
        """Stretches each side up to whole tiles, the longer one first."""
        aspect = width / height
        long = math.ceil(max(width, height) / self._tile) * self._tile
        short = int(long / aspect if width >= height else long * aspect)
        short = max(1, math.ceil(short / self._tile)) * self._tile
        return (long, short) if width >= height else (short, long)

    def _sample_indices(self, video: Video, options: SizeOptions) -> list[int]:
        limit = options.video_tokens // (self._placeholder.tokens + FRAME_TEXT_TOKENS)
        limit = min(limit, options.max_frames)
        if not options.fps:
            limit = min(limit, self._max_frames)
        count = options.num_frames or min(round((options.fps or self._fps) * video.duration), limit)
        first, last = 0, len(video) - 1
        if video.duration - 2 > max(count, self._max_frames * self._fps):
            # The first and the last second are skipped.
            frames_per_second = len(video) / video.duration
            first = int(frames_per_second)
            last = min(last, int(len(video) - frames_per_second))
        count = max(1, min(count, len(video)))
        indices: list[int] = np.linspace(first, last, count, dtype=int).tolist()
        return indices


def _fit(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Scales the longer side to `longest`. The other is rounded down, and then up to even."""
    width, height = size
    aspect = width / height
    short = int(longest / aspect if width >= height else longest * aspect)
    short = max(1, short + short % 2)
    return (longest, short) if width >= height else (short, longest)


def _config(config: Json) -> DecoderConfig:
    text = llama.text_section(config)
    return llama.plain_config(text, text.get("model_type", "llama"))


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    ops = load.ops
    vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
    pixels = checkpoint.processor("image")
    config = siglip.tower_config(vision, pixels, _merge_size(checkpoint.config))
    connector = load.under("model.connector.modality_projection")
    projection = connector.linear({"proj": decoder.hidden_size}, config.merged_size, bias=False)

    def project(x: Tensor) -> Tensor:
        return ops.linear(ops.join_rows(x, config.patches_per_token), projection)

    tower = load.under("model.vision_model")
    return siglip.load_siglip(tower, config, vision["image_size"], project, decoder.hidden_size)


def _from_gguf(projector: support.ProjectorFile) -> support.ConvertedProjector:
    settings = projector.settings
    # SmolVLM2 is the same network, trained on videos too. Only its name tells it apart.
    takes_video = re.search("smolvlm2|video", projector.model_name.lower())
    config = {
        "model_type": "smolvlm" if takes_video else "idefics3",
        "vision_config": siglip.gguf_config(projector),
        "scale_factor": settings.get("projector.scale_factor", 2),
    }
    pixels = projector.normalization | {
        "max_image_size": {"longest_edge": settings["image_size"]},
        "size": {"longest_edge": settings.get("preproc_image_size", 4 * settings["image_size"])},
    }
    modules = siglip.gguf_modules(projector, "model.vision_model")
    modules["mm.model.fc"] = "model.connector.modality_projection.proj"
    return projector.converted(config, modules, pixels, text_prefix="model.text_model")


GGUF_PROJECTOR = support.ProjectorType(("llama",), _from_gguf, IMAGE)
GGUF_SUPPORT = support.GgufSupport(projectors={"idefics3": GGUF_PROJECTOR})
FAMILY = Family(SmolVlmProcessor, _config, encoders={VISION: _load_tower}, gguf=GGUF_SUPPORT)
