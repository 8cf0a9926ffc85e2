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

# Modules that only hold others. They come and go between transformers' releases, and between a
# model in memory and its files.
WRAPPERS = {"model", "language_model", "text_model", "vision_model", "thinker"}


class LoraTargets(NamedTuple):
    """Where an adapter's factors may belong."""

    layers: Sequence[LoraTarget] = ()
    skipped: tuple[str, ...] = ()  # Prefixes of tensors that have no part in inference.


def fit_adapter(
    lora: LoraCheckpoint,
    sites: LoraTargets,
    renames: Mapping[str, str],
    ops: Backend,
    *,
    has_towers: bool = True,
) -> Adapter:
    """Raises unless each of its modules has a place, or changes a tensor that is skipped. A rank
    without towers leaves that check to the one that has them.
    """
    known = {_plain(origin.name) for site in sites.layers for origin, _ in site.parts if origin}
    skipped = tuple(map(_plain, sites.skipped))
    modules = {}
    for name, factors in lora.modules.items():
        spellings = list(_spellings(f"{name}.weight", renames))
        place = next((spelling for spelling in spellings if spelling in known), None)
        if place is not None:
            modules[place] = factors
        elif has_towers and not any(spelling.startswith(skipped) for spelling in spellings):
            raise ModelError(
                f"it changes {name}, which in this model is no linear layer that can be adapted"
            )
    if has_towers and lora.modules and not modules:
        raise ModelError(f"it changes only layers that are never run, such as {min(lora.modules)}")
    sources = {site: source for site in sites.layers if (source := _source(site, modules))}
    encoders = frozenset(site.encoder for site in sources if site.encoder)
    return Adapter(lora.digest, ops.load_lora(list(sources.values())), encoders)


def _plain(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


def _spellings(name: str, renames: Mapping[str, str]) -> Iterator[str]:
    yield _plain(name)
    for spelling in (name, f"model.{name}"):
        for pattern, replacement in renames.items():
            spelling = re.sub(pattern, replacement, spelling)
        yield _plain(spelling)


def _source(site: LoraTarget, modules: Mapping[str, LoraFactors]) -> LoraSource | None:
    """Joins the factors of a layer's parts. Each part's rows have ranks of their own."""
    placed = []
    first_row = 0
    for origin, rows in site.parts:
        if origin and (factors := modules.get(_plain(origin.name))):
            placed.append((first_row, _as_loaded(factors, origin)))
        first_row += rows
    if not placed:
        return None
    down = np.concatenate([factors.down for _, factors in placed])
    up = np.zeros((first_row, len(down)), np.float32)
    first_rank = 0
    for start, (_, own) in placed:
        up[start : start + len(own), first_rank : first_rank + own.shape[1]] = own
        first_rank += own.shape[1]
    return LoraSource(site.layer, down, up)


def _as_loaded(factors: LoraFactors, origin: TensorOrigin) -> LoraFactors:
    down, up = factors
    if (shape := (len(up), down.shape[1])) != origin.shape:
        raise ModelError(
            f"it is for another base model: {origin.name} is {origin.shape} here, and {shape} there"
        )
    return LoraFactors(origin.columns(down), origin.rows(up))
