"""Cuts images into patches, and interpolates position tables, on the device."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glisk.backends.patches import InterpolationWeights, PatchFormat, PatchSelection, PositionTable
from glisk.backends.torch.staging import StagedArray, Staging
from glisk.utils.types import Floats


class Patcher:
    """Uploads only bytes and indices, and caches each format's and table's values on first use."""

    def __init__(self, staging: Staging, dtype: torch.dtype) -> None:
        self._staging = staging
        self._dtype = dtype
        self._kept: dict[PatchFormat | PositionTable, Tensor] = {}

    def cut(self, parts: Sequence[PatchSelection], form: PatchFormat) -> Tensor:
        coordinates = [self._staging.add([part.y, part.x]) for part in parts]
        values = self._keep(form, form.values).to(self._dtype)
        grids = (_grid(cast(StagedArray, part.picture).device, form) for part in parts)
        places = zip(grids, coordinates, strict=True)
        levels = torch.cat([grid[tuple(yx.device)] for grid, yx in places])
        channels = torch.arange(3, dtype=torch.int32, device=levels.device)
        indices = levels.int().mul_(3).add_(channels)
        return values.view(-1).index_select(0, indices.view(-1)).view(len(levels), -1)

    def blend(self, table: PositionTable, interpolation: InterpolationWeights) -> Tensor:
        rows = self._staging.add(interpolation.rows.T)
        weights = self._staging.add(interpolation.weights.T, np.float32)
        kept = self._keep(table, table.rows)
        sums = functional.embedding_bag(
            rows.device, kept, mode="sum", per_sample_weights=weights.device
        )
        return sums.to(self._dtype)

    def _keep(self, owner: PatchFormat | PositionTable, values: Floats) -> Tensor:
        if owner not in self._kept:
            self._kept[owner] = self._staging.add(values, np.float32).device.clone()
        return self._kept[owner]


def _grid(pixels: Tensor, form: PatchFormat) -> Tensor:
    """Returns a view [y, x, frame, row, column, RGB]."""
    cells = pixels.unfold(1, form.side, form.side).unfold(2, form.side, form.side)
    return cells.permute(1, 2, 0, 4, 5, 3).expand(-1, -1, form.frames, -1, -1, -1)
