"""Position rules. A family picks one; see `PositionRule`."""

from collections.abc import Sequence

import numpy as np

from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import Ints


def sequential(length: int, slots: Sequence[tuple[int, Placeholder]]) -> tuple[Ints, int]:
    return np.arange(length, dtype=np.int32)[None], length


def grids(length: int, slots: Sequence[tuple[int, Placeholder]]) -> tuple[Ints, int]:
    """M-RoPE. A grid that starts at position s has (s + time, s + row, s + column). What follows
    starts one past the largest value used. Text has the same value on all three axes.
    """
    # The prompt is runs of text and of slots. A run is its own base plus a pattern that many share.
    counting = np.broadcast_to(np.arange(length, dtype=np.int32), (3, length))
    patterns: dict[tuple[int, int], Ints] = {}
    runs, sizes, time_bases, bases = [], [], [], []
    done = position = origin = 0
    for start, slot in [*slots, (length, Placeholder(0, 0, ""))]:
        if text := start - done:
            runs.append(counting[:, :text])
            sizes.append(text)
            time_bases.append(position)
            bases.append(position)
            position += text
        done = start + slot.tokens
        if done == start:
            continue
        shape = slot.height, slot.width
        if shape not in patterns:
            patterns[shape] = np.indices((1, *shape), np.int32).reshape(3, -1)
        if slot.time is None:
            origin = position
        runs.append(patterns[shape])
        sizes.append(slot.tokens)
        time_bases.append(origin + (slot.time or 0))
        bases.append(origin)
        position = max(position, origin + max(shape), time_bases[-1] + 1)
    positions = np.empty((3, length), np.int32)
    if runs:
        np.concatenate(runs, axis=1, out=positions)
        positions[0] += np.repeat(np.array(time_bases, np.int32), sizes)
        positions[1:] += np.repeat(np.array(bases, np.int32), sizes)
    return positions, position
