"""How a family tells the GGUF reader about its files. Importing this loads no GGUF library."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from glisk.checkpoint.folder import Json
from glisk.checkpoint.stored import StoredTensor


@dataclass(frozen=True)
class Architecture:
    """A language model's `general.architecture`."""

    model_type: str  # Of the text model that the file is without a projector.
    # Returns what to add to the config, given the part of it that every architecture has.
    extra_config: Callable[[Json], Json] = lambda _: {}
    module_names: Mapping[str, str] = field(default_factory=dict)  # Where they are not Llama's.
    norms_include_one: bool = False  # See `less_one`.


@dataclass(frozen=True)
class Projector:
    """What has been read from an mmproj file, for a family to finish."""

    settings: Json  # The file's `clip.vision` keys.
    tensors: dict[str, StoredTensor]
    vision_config: Json  # The part that every tower has.
    normalization: Json  # `image_mean` and `image_std`.
    model_name: str  # The language model's `general.name`.


@dataclass(frozen=True)
class Vision:
    """What a projector adds to a text model, under transformers' names."""

    config: Json
    image_processor: Json
    video_processor: Json
    tensors: dict[str, StoredTensor]
    text_prefix: str  # Of the decoder's tensors.


@dataclass(frozen=True)
class ProjectorType:
    """An mmproj file's `clip.projector_type`."""

    architecture: str  # Of the language models that it goes with.
    convert: Callable[[Projector], Vision]
    needed_token: str | None = None  # A language model without it was not trained for pictures.


@dataclass(frozen=True)
class GgufSupport:
    architectures: Mapping[str, Architecture] = field(default_factory=dict)
    projectors: Mapping[str, ProjectorType] = field(default_factory=dict)


def combined(supports: Iterable[GgufSupport]) -> GgufSupport:
    architectures: dict[str, Architecture] = {}
    projectors: dict[str, ProjectorType] = {}
    for support in supports:
        architectures |= support.architectures
        projectors |= support.projectors
    return GgufSupport(architectures, projectors)


def less_one(norm: StoredTensor) -> StoredTensor:
    """Undoes the converter's addition of 1 to a norm that scales by 1 + weight."""
    return norm.derived(norm.shape, lambda: norm.floats() - 1)


def block_names(names: Mapping[str, str], count: int, prefix: str) -> dict[str, str]:
    """Repeats one tower block's module names for `count` blocks, which go under `prefix`."""
    return {
        f"v.blk.{index}.{theirs}": f"{prefix}.{index}.{ours}"
        for index in range(count)
        for theirs, ours in names.items()
    }


def rename_modules(
    tensors: Mapping[str, StoredTensor], modules: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """Renames each tensor's module. One that is not listed keeps its name."""
    renamed = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        renamed[f"{modules.get(module, module)}.{leaf}"] = tensor
    return renamed
