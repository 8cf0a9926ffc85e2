"""Rescales a linear layer's input channels before they are quantised, as SmoothQuant does.

An input whose weights are small is often an outlier channel, with values that are large. Scaling it
down and its weights up changes no product, and keeps it from setting the rounding step for the
rest. The best factor is the square root of the weights' size over the values'. The values are not
known while packing, so this takes the square root of the weights' size alone.
"""

from collections.abc import Iterable

import numpy as np

from glisk.utils.types import Floats

MIN_ENERGY = 1e-12  # Of a column's energy, relative to the mean. An unused input has none.


def input_balance(blocks: Iterable[Floats], inputs: int) -> Floats:
    """Returns a factor for each input, from the rows of the weights."""
    energy = np.full(inputs, np.finfo(np.float32).tiny, np.float64)
    for rows in blocks:
        squares = np.square(rows)
        # Every row counts alike, because each has a scale of its own.
        totals = squares.sum(axis=1, keepdims=True)
        squares /= np.maximum(totals, np.finfo(np.float32).tiny)
        energy += squares.sum(axis=0)
    relative = np.maximum(energy / energy.mean(), MIN_ENERGY)
    balance: Floats = (relative**0.25).astype(np.float32)
    return balance


def gain_balance(gains: Floats) -> Floats:
    """Returns a factor for each input of 4-bit weights, from the gains of the norm before them.

    A large gain multiplies its weights' rounding error, so what exceeds twice the median moves into
    them. Moving whole gains doubles the error of an ordinary model.
    """
    sizes = np.abs(gains)
    limit = max(2 * float(np.median(sizes)), MIN_ENERGY)
    balance: Floats = (limit / np.maximum(sizes, limit)).astype(np.float32)
    return balance
