"""How a family tells the GGUF reader about its files. Importing this loads no GGUF library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from glisk.checkpoint.stored import Indices, StoredTensor
from glisk.utils.types import Json

EXPERT_PARTS = ("gate", "up", "gate_up", "down")


class LanguageModelFile(NamedTuple):
    """What has been read from a language model's file, for a family to finish."""

    settings: Json  # Its architecture's keys.
    vocabulary: Json  # Its `tokenizer.ggml` keys.
    tensors: dict[str, StoredTensor]


@dataclass(frozen=True)
class GgufArchitecture:
    """How to read the language models of one `general.architecture`."""

    model_type: str  # That of the text model which the file is without a projector.
    # Returns what to add to the config, given the part of it that every architecture has.
    extra_config: Callable[[Json, LanguageModelFile], Json] = lambda *_: {}
    # transformers' names for modules or whole tensors, where they differ from Llama's.
    names: Mapping[str, str] = field(default_factory=dict)
    # Undoes what else the converter did, while the tensors still have its names.
    restore: Callable[[LanguageModelFile], dict[str, StoredTensor]] = lambda file: file.tensors
    # From the text's config: which of a head's query or key rows the converter put in each place.
    head_order: Callable[[Json], Indices | None] = lambda _: None
    norms_include_one: bool = False  # See `less_one`.
    has_experts: bool = False
    end_tokens: tuple[str, ...] = ()  # The file has room for one, and the original lists these.
    control_tokens: tuple[str, ...] = ()  # Markers, which some files type as ordinary tokens.


@dataclass(frozen=True)
class ConvertedProjector:
    """What a projector adds to a text model, under transformers' names."""

    config: Json
    image_processor: Json
    video_processor: Json
    tensors: dict[str, StoredTensor]
    text_prefix: str  # Of the decoder's tensors.


@dataclass(frozen=True)
class ProjectorFile:
    """What has been read from an mmproj file, for a family to finish."""

    settings: Json  # The file's `clip.vision` keys.
    tensors: dict[str, StoredTensor]  # A copy, which the family may change.
    vision_config: Json  # The part that every tower has.
    normalization: Json  # `image_mean` and `image_std`.
    model_name: str  # The language model's `general.name`.
    architecture: str  # The language model's.
    tokens: Sequence[str]

    def token_ids(self, texts: Mapping[str, str]) -> Json:
        return {key: self.tokens.index(text) for key, text in texts.items()}

    def pixel_settings(self, min_pixels: int, max_pixels: int) -> Json:
        """Returns an image processor's settings. The bounds count if the file has none."""
        return self.normalization | {
            "min_pixels": self.settings.get("image_min_pixels", min_pixels),
            "max_pixels": self.settings.get("image_max_pixels", max_pixels),
        }

    def join_frames(self) -> None:
        """Joins the two patch embeddings into which the converter splits that of a frame pair."""
        frames = [self.tensors.pop(f"v.patch_embd.weight{suffix}") for suffix in ("", ".1")]
        size, channels, *kernel = frames[0].shape
        self.tensors["v.patch_embd.weight"] = stacked(frames, (size, channels, 2, *kernel), axis=2)

    def block_names(self, names: Mapping[str, str], prefix: str) -> dict[str, str]:
        """Repeats one block's module names for all the tower's blocks, which go under `prefix`."""
        return {
            f"v.blk.{index}.{theirs}": f"{prefix}.{index}.{ours}"
            for index in range(self.settings["block_count"])
            for theirs, ours in names.items()
        }

    def converted(
        self,
        config: Json,
        modules: Mapping[str, str],
        pixels: Json | None = None,
        *,
        video_pixels: Json | None = None,
        text_prefix: str = "model",
    ) -> ConvertedProjector:
        """Renames the tensors of these `modules`. The image processor's settings, `pixels`, are by
        default only the normalization, and the video processor's are by default the same.
        """
        renamed = {}
        for name, tensor in self.tensors.items():
            module, _, leaf = name.rpartition(".")
            renamed[f"{modules.get(module, module)}.{leaf}"] = tensor
        pixels = pixels or self.normalization
        return ConvertedProjector(config, pixels, video_pixels or pixels, renamed, text_prefix)


@dataclass(frozen=True)
class ProjectorType:
    """How to read the mmproj files of one `clip.projector_type`."""

    architectures: tuple[str, ...]  # Of the language models that it goes with.
    convert: Callable[[ProjectorFile], ConvertedProjector]
    needed_token: str | None = None  # A language model without it was not trained for images.


@dataclass(frozen=True)
class GgufSupport:
    """The architectures and projector types that can be read, by llama.cpp's names."""

    architectures: Mapping[str, GgufArchitecture] = field(default_factory=dict)
    projectors: Mapping[str, ProjectorType] = field(default_factory=dict)


def less_one(norm: StoredTensor) -> StoredTensor:
    """Undoes the converter's addition of 1 to a norm that scales by 1 + weight."""
    return norm.derived(norm.shape, lambda: norm.floats() - 1)


def stacked(parts: list[StoredTensor], shape: tuple[int, ...], axis: int) -> StoredTensor:
    return parts[0].derived(shape, lambda: np.stack([part.floats() for part in parts], axis))
