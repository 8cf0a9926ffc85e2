"""Interpolates a tower's learned position table to an image's grid of patches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.backends.ops import Ops, Tensor
from glisk.backends.patches import InterpolationWeights, PositionTable
from glisk.utils.types import Ints

AxisWeights: TypeAlias = list[tuple[NDArray[np.float64], NDArray[np.float64]]]  # Indices, weights.
# Takes cells along one axis, the grid's size and the table's. Returns what each cell reads.
Resampling: TypeAlias = Callable[[Ints, int, int], AxisWeights]


class Cells(NamedTuple):
    """Some patches' rows and columns, in a grid of this height and width."""

    y: Ints
    x: Ints
    height: int
    width: int


@dataclass(frozen=True)
class PositionEmbedding:
    """The learned embedding that is added to each patch: a weighted sum of a table's rows."""

    table: PositionTable
    interpolation: Callable[[Cells], InterpolationWeights]

    def at(self, ops: Ops, parts: Sequence[Cells]) -> Tensor:
        """Returns the embeddings of these cells, which may be of several images."""
        interpolation = list(map(self.interpolation, parts))
        largest = max(len(own.rows) for own in interpolation)
        rows, weights = (
            np.hstack([np.pad(own, [(0, largest - len(own)), (0, 0)]) for own in field])
            for field in zip(*interpolation, strict=True)
        )
        return ops.blend(self.table, InterpolationWeights(rows, weights))


def _linear(exact: NDArray[np.float64]) -> AxisWeights:
    low = np.floor(exact)
    return [(low, 1 - (exact - low)), (low + 1, exact - low)]


def corners(cells: Ints, size: int, side: int) -> AxisWeights:
    """Interpolates linearly, with the corners aligned."""
    return _linear(np.asarray(cells * ((side - 1) / max(size - 1, 1))))


def centres(cells: Ints, size: int, side: int) -> AxisWeights:
    """Interpolates linearly, between the centres of cells."""
    return _linear(np.asarray((cells + 0.5) * side / size - 0.5))


def antialiased(cells: Ints, size: int, side: int) -> AxisWeights:
    """Interpolates as `centres` does, but over more of the table where the grid is smaller."""
    exact = (cells + 0.5) * side / size - 0.5
    reach = max(1, side / size)
    steps = np.arange(1 - math.ceil(reach), 1 + math.ceil(reach))
    indices = np.floor(exact) + steps[:, None]
    weights = (1 - abs(indices - exact) / reach).clip(0) * (indices >= 0) * (indices < side)
    return list(zip(indices, weights / weights.sum(axis=0), strict=True))


def cubic(cells: Ints, size: int, side: int) -> AxisWeights:
    """Interpolates with Keys' cubic kernel and a = -0.75, as torch does."""
    exact = (cells + 0.5) * side / size - 0.5
    interpolation = []
    for step in range(-1, 3):
        index = np.floor(exact) + step
        distance = abs(index - exact)
        near = (1.25 * distance - 2.25) * distance * distance + 1
        far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
        interpolation.append((index, np.where(distance <= 1, near, far)))
    return interpolation


def resample(side: int, resampling: Resampling, cells: Cells) -> InterpolationWeights:
    """Returns the rows and weights that the cells read from a table of `side` x `side` rows."""
    y, x, height, width = cells
    if (height, width) == (side, side):
        return InterpolationWeights((y * side + x)[None], np.ones((1, len(y)), np.float32))
    rows = []
    weights = []
    for row, row_weight in resampling(y, height, side):
        for column, column_weight in resampling(x, width, side):
            rows.append(row.clip(0, side - 1) * side + column.clip(0, side - 1))
            weights.append(row_weight * column_weight)
    return InterpolationWeights(np.array(rows, np.int32), np.array(weights, np.float32))
