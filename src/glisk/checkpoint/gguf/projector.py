"""Finds a model's mmproj file, and reads what all such files have in common."""

import difflib
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from glisk.checkpoint.gguf.file import GgufFile, read_gguf
from glisk.checkpoint.gguf.support import ConvertedProjector, ProjectorFile, ProjectorType
from glisk.errors import ModelError

log = logging.getLogger(__name__)

SWAPPED_MLP = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


def open_given(path: Path, model: GgufFile, types: Mapping[str, ProjectorType]) -> GgufFile:
    """Reads the projector that the user named. Raises if it does not fit the model."""
    file = read_gguf(path)
    if reason := _mismatch(file, model, types):
        raise ModelError(f"{path} is not a projector for {model.path.name}: {reason}")
    return file


def require_supported(path: Path, types: Mapping[str, ProjectorType]) -> None:
    """Checks what can be checked without the language model."""
    if reason := _unsupported(read_gguf(path), types):
        raise ModelError(
            f"the projector {path.name} cannot be loaded: {reason}; "
            "--language-model-only loads the model without it"
        )


def find_beside(model: GgufFile, types: Mapping[str, ProjectorType]) -> GgufFile | None:
    """Of the projectors that fit, returns the one whose model name, then file name, is nearest."""
    fitting = []
    for path in sorted(model.path.parent.glob("*mmproj*.gguf")):
        file = read_gguf(path)
        if reason := _mismatch(file, model, types):
            log.warning("Not using %s: %s.", path, reason)
        else:
            fitting.append(file)

    def likeness(file: GgufFile) -> tuple[float, float]:
        model_names = difflib.SequenceMatcher(None, _model_name(file), _model_name(model))
        file_names = difflib.SequenceMatcher(None, file.path.name, model.path.name)
        return model_names.ratio(), file_names.ratio()

    best = max(fitting, key=likeness, default=None)
    if best:
        log.info("Using the projector %s", best.path)
    return best


def convert(
    file: GgufFile, model: GgufFile, types: Mapping[str, ProjectorType]
) -> ConvertedProjector:
    """Reads what all projectors have, and lets the family convert the rest."""
    settings = file.section("clip.vision")
    tensors = dict(file.tensors)
    has_blocks = settings["block_count"] > 0
    if has_blocks and tensors["v.blk.0.ffn_down.weight"].shape[0] != settings["embedding_length"]:
        tensors = {  # Early converters confused the two.
            re.sub("ffn_(up|down)", lambda match: SWAPPED_MLP[match[0]], name): tensor
            for name, tensor in tensors.items()
        }
    vision_config = {
        "hidden_size": settings["embedding_length"],
        "intermediate_size": tensors["v.blk.0.ffn_up.weight"].shape[0] if has_blocks else 0,
        "patch_size": settings["patch_size"],
    }
    normalization = {key: settings[key] for key in ("image_mean", "image_std")}
    tokens = model.metadata["tokenizer.ggml.tokens"]
    name = _model_name(model)
    projector = ProjectorFile(
        settings, tensors, vision_config, normalization, name, model.architecture, tokens
    )
    return types[_type_name(file)].convert(projector)


def _model_name(file: GgufFile) -> str:
    return str(file.metadata.get("general.name", ""))


def _type_name(file: GgufFile) -> str:
    metadata = file.metadata
    return str(metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type"))


def _unsupported(file: GgufFile, types: Mapping[str, ProjectorType]) -> str | None:
    if file.architecture != "clip":
        return "it is not a projector"
    if _type_name(file) not in types:
        return f"its type is {_type_name(file)}, and these are supported: {', '.join(types)}"
    return None


def _mismatch(file: GgufFile, model: GgufFile, types: Mapping[str, ProjectorType]) -> str | None:
    """Returns why the two do not belong together, if that shows."""
    if reason := _unsupported(file, types):
        return reason
    kind = types[_type_name(file)]
    if model.architecture not in kind.architectures:
        fitting = " or ".join(kind.architectures)
        return f"it is for a {fitting} model, and this one is {model.architecture}"
    gives = file.metadata.get("clip.vision.projection_dim")
    takes = model.metadata[f"{model.architecture}.embedding_length"]
    if gives != takes:
        return f"its embeddings have {gives} values, and the model's have {takes}"
    if kind.needed_token and kind.needed_token not in model.metadata["tokenizer.ggml.tokens"]:
        return f"the model has no {kind.needed_token} token"
    return None
