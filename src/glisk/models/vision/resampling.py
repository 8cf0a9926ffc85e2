"""Stretches a tower's learned position table over a picture's grid of patches."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.backends.ops import Floats, Ints

Taps: TypeAlias = list[tuple[NDArray[np.float64], NDArray[np.float64]]]  # Indices, weights.
# From cells along one axis, the grid's size and the table's: the indices that each cell reads.
Resampling: TypeAlias = Callable[[Ints, int, int], Taps]
# From patches' rows and columns, and the grid's height and width: what is added to each.
PositionEmbedding: TypeAlias = Callable[[Ints, Ints, int, int], Floats]


def _linear(exact: NDArray[np.float64]) -> Taps:
    low = np.floor(exact)
    return [(low, 1 - (exact - low)), (low + 1, exact - low)]


def corners(cells: Ints, size: int, side: int) -> Taps:
    """Interpolates linearly, with the corners aligned."""
    return _linear(np.asarray(cells * ((side - 1) / max(size - 1, 1))))


def centres(cells: Ints, size: int, side: int) -> Taps:
    """Interpolates linearly, between the centres of cells."""
    return _linear(np.asarray((cells + 0.5) * side / size - 0.5))


def cubic(cells: Ints, size: int, side: int) -> Taps:
    """Interpolates with Keys' cubic kernel and a = -0.75, as torch does."""
    exact = (cells + 0.5) * side / size - 0.5
    taps = []
    for step in range(-1, 3):
        index = np.floor(exact) + step
        distance = abs(index - exact)
        near = (1.25 * distance - 2.25) * distance * distance + 1
        far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
        taps.append((index, np.where(distance <= 1, near, far)))
    return taps


def resample(table: Floats, how: Resampling, y: Ints, x: Ints, height: int, width: int) -> Floats:
    """Returns the [side, side, columns] table's values at these cells of a height x width grid."""
    side = len(table)
    if (height, width) == (side, side):
        return table[y, x]
    out = np.zeros((len(y), table.shape[2]), np.float32)
    for row, row_weight in how(y, height, side):
        for column, column_weight in how(x, width, side):
            cell = tuple(index.clip(0, side - 1).astype(np.intp) for index in (row, column))
            out += table[cell] * (row_weight * column_weight).astype(np.float32)[:, None]
    return out
