"""Cuts pictures into patches, and interpolates position tables, in NumPy."""

from typing import cast

import numpy as np

from glisk.backends.ops import Bytes, Floats
from glisk.backends.patches import InterpolationWeights, PatchFormat, PatchSelection, PositionTable


def cut(part: PatchSelection, form: PatchFormat) -> Floats:
    pixels = cast(Bytes, part.picture)
    side = form.side
    height, width = (size // side for size in pixels.shape[1:3])
    grid = pixels[:, : height * side, : width * side].reshape(-1, height, side, width, side, 3)
    grid = grid.transpose(1, 3, 0, 2, 4, 5)  # [y, x, frame, row, column, RGB]
    levels = np.broadcast_to(grid[part.y, part.x], (len(part.y), form.frames, side, side, 3))
    values = np.empty(levels.shape, np.float32)
    for channel in range(3):
        values[..., channel] = form.values[:, channel].take(levels[..., channel])
    return values.reshape(len(values), -1)


def blend(table: PositionTable, interpolation: InterpolationWeights) -> Floats:
    if len(interpolation.rows) == 1 and (interpolation.weights == 1).all():
        exact: Floats = table.rows[interpolation.rows[0]]
        return exact
    out = np.zeros((interpolation.rows.shape[1], table.rows.shape[1]), np.float32)
    for rows, weights in zip(*interpolation, strict=True):
        out += table.rows[rows] * weights[:, None]
    return out
