"""An LSTM cell's gates, on the host."""

import numpy as np

from glisk.utils.types import Floats


def sigmoid(x: Floats) -> Floats:
    result: Floats = 0.5 + 0.5 * np.tanh(0.5 * x)
    return result


def step(gates: Floats, cell: Floats) -> tuple[Floats, Floats]:
    """Returns the output and the new cell. The last axis has the gates in PyTorch's order."""
    size = cell.shape[-1]
    opened = sigmoid(gates)
    candidate = np.tanh(gates[..., 2 * size : 3 * size])
    cell = opened[..., size : 2 * size] * cell + opened[..., :size] * candidate
    return opened[..., 3 * size :] * np.tanh(cell), cell
