"""The common `PositionRule`s, which give a prompt's tokens their positions."""

from collections.abc import Sequence

import numpy as np

from glisk.prompt.layout import Placeholder
from glisk.utils.types import Ints


def sequential(length: int, placed: Sequence[tuple[int, Placeholder]]) -> tuple[Ints, int]:
    """Gives each token its index, on one axis."""
    return np.arange(length, dtype=np.int32)[None], length


def grids(length: int, placed: Sequence[tuple[int, Placeholder]]) -> tuple[Ints, int]:
    """Gives M-RoPE's positions. A grid that starts at position s has (s + time, s + row,
    s + column). What follows starts one past the largest value used. Text has the same value on all
    three axes.
    """
    # The prompt is runs of text and of grids. A run is its own base plus a pattern that many share.
    counting = np.broadcast_to(np.arange(length, dtype=np.int32), (3, length))
    patterns: dict[tuple[int, int], Ints] = {}
    runs = []
    time_bases = []
    space_bases = []
    done = 0  # The tokens that are in `runs`.
    position = 0  # The next free one.
    origin = 0  # Of the latest grid.
    for start, placeholder in [*placed, (length, Placeholder(0, 0, ""))]:
        if text_length := start - done:
            runs.append(counting[:, :text_length])
            time_bases.append(position)
            space_bases.append(position)
            position += text_length
        done = start + placeholder.tokens
        if done == start:
            continue
        shape = (placeholder.height, placeholder.width)
        if shape not in patterns:
            patterns[shape] = np.indices((1, *shape), np.int32).reshape(3, -1)
        if placeholder.time is None:
            origin = position
        runs.append(patterns[shape])
        time_bases.append(origin + int(placeholder.time or 0))
        space_bases.append(origin)
        position = max(position, origin + max(shape), time_bases[-1] + 1)
    positions = np.empty((3, length), np.int32)
    if runs:
        sizes = [run.shape[1] for run in runs]
        np.concatenate(runs, axis=1, out=positions)
        positions[0] += np.repeat(np.array(time_bases, np.int32), sizes)
        positions[1:] += np.repeat(np.array(space_bases, np.int32), sizes)
    return positions, position
