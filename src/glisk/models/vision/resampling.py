"""Stretches a tower's learned position table over a picture's grid of patches."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.backends.ops import Floats, Ints

Taps: TypeAlias = list[tuple[NDArray[np.float64], NDArray[np.float64]]]  # Places and weights.
# From cells along one axis, the grid's size and the table's: the places that each cell reads.
Resampling: TypeAlias = Callable[[Ints, int, int], Taps]


def _linear(exact: NDArray[np.float64]) -> Taps:
    low = np.floor(exact)
    return [(low, 1 - (exact - low)), (low + 1, exact - low)]


def corners(cells: Ints, size: int, side: int) -> Taps:
    """Bilinear, with the corners aligned."""
    return _linear(np.asarray(cells * ((side - 1) / max(size - 1, 1))))


def centres(cells: Ints, size: int, side: int) -> Taps:
    """Bilinear, between the centres of cells."""
    return _linear(np.asarray((cells + 0.5) * side / size - 0.5))


def cubic(cells: Ints, size: int, side: int) -> Taps:
    """Keys' kernel with a = -0.75, as in torch."""
    exact, taps = (cells + 0.5) * side / size - 0.5, []
    for step in range(-1, 3):
        d = abs(np.floor(exact) + step - exact)
        near, far = (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4)
        taps.append((np.floor(exact) + step, np.where(d <= 1, near, far)))
    return taps


def resample(table: Floats, how: Resampling, y: Ints, x: Ints, height: int, width: int) -> Floats:
    """The [side, side, width] table at these cells of a height x width grid."""
    side = len(table)
    if (height, width) == (side, side):
        return table[y, x]
    out = np.zeros((len(y), table.shape[2]), np.float32)
    for row, row_share in how(y, height, side):
        for column, column_share in how(x, width, side):
            cell = tuple(place.clip(0, side - 1).astype(np.intp) for place in (row, column))
            out += table[cell] * (row_share * column_share).astype(np.float32)[:, None]
    return out
