"""Fits a LoRA adapter's factors to the linear layers of a loaded model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from glisk.backends.ops import Backend
from glisk.backends.sources import LoraSource
from glisk.checkpoint.peft import LoraCheckpoint, LoraFactors
from glisk.checkpoint.stored import TensorOrigin
from glisk.errors import ModelError
from glisk.models.loader import LoraTarget
from glisk.prompt.prompt import Adapter

# Modules that only contain others. They differ between transformers' releases, and between a model
# in memory and its files.
WRAPPERS = {"model", "language_model", "text_model", "vision_model", "thinker"}


class LoraTargets(NamedTuple):
    """The linear layers of a loaded model that an adapter may change."""

    layers: Sequence[LoraTarget] = ()
    skipped: tuple[str, ...] = ()  # Prefixes of tensors that have no part in inference.


def fit_adapter(
    lora: LoraCheckpoint,
    targets: LoraTargets,
    renames: Mapping[str, str],
    ops: Backend,
    *,
    has_towers: bool = True,
) -> Adapter:
    """Loads an adapter's factors onto the layers that they were trained for.

    Raises unless each of its modules matches a target, or a tensor that inference skips. A rank
    without towers leaves that check to the rank that has them.
    """
    origins = (origin for target in targets.layers for origin, _ in target.parts)
    known = {_without_wrappers(origin.name) for origin in origins if origin}
    skipped = tuple(map(_without_wrappers, targets.skipped))
    modules = {}
    for name, factors in lora.modules.items():
        spellings = list(_spellings(f"{name}.weight", renames))
        match = next((spelling for spelling in spellings if spelling in known), None)
        if match is not None:
            modules[match] = factors
        elif has_towers and not any(spelling.startswith(skipped) for spelling in spellings):
            raise ModelError(
                f"it changes {name}, which in this model is no linear layer that can be adapted"
            )
    if has_towers and lora.modules and not modules:
        raise ModelError(f"it changes only layers that are never run, such as {min(lora.modules)}")
    sources = {target: source for target in targets.layers if (source := _source(target, modules))}
    encoders = frozenset(target.encoder for target in sources if target.encoder)
    return Adapter(lora.digest, ops.load_lora(list(sources.values())), encoders)


def _without_wrappers(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


def _spellings(name: str, renames: Mapping[str, str]) -> Iterator[str]:
    """Yields the names that a tensor of the adapter may have in the loaded model."""
    yield _without_wrappers(name)
    for spelling in (name, f"model.{name}"):
        for pattern, replacement in renames.items():
            spelling = re.sub(pattern, replacement, spelling)
        yield _without_wrappers(spelling)


def _source(target: LoraTarget, modules: Mapping[str, LoraFactors]) -> LoraSource | None:
    """Joins the factors of a fused layer's parts. Each part gets LoRA ranks of its own."""
    placed = []
    first_row = 0
    for origin, rows in target.parts:
        if origin and (factors := modules.get(_without_wrappers(origin.name))):
            placed.append((first_row, _as_loaded(factors, origin)))
        first_row += rows
    if not placed:
        return None
    down = np.concatenate([factors.down for _, factors in placed])
    up = np.zeros((first_row, len(down)), np.float32)
    first_rank = 0
    for start, (_, part_up) in placed:
        up[start : start + len(part_up), first_rank : first_rank + part_up.shape[1]] = part_up
        first_rank += part_up.shape[1]
    return LoraSource(target.layer, down, up)


def _as_loaded(factors: LoraFactors, origin: TensorOrigin) -> LoraFactors:
    """Reorders and cuts the factors as the loader did the base weights."""
    down, up = factors
    if (shape := (len(up), down.shape[1])) != origin.shape:
        raise ModelError(
            f"it is for another base model: {origin.name} is {origin.shape} here, and {shape} there"
        )
    return LoraFactors(origin.columns(down), origin.rows(up))
