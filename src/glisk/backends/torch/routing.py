"""Chooses each token's experts, on the host."""

import numpy as np
from numpy.typing import NDArray

from glisk.backends.ops import ExpertsSource, Floats


def route(logits: Floats, experts: ExpertsSource) -> tuple[NDArray[np.intp], Floats]:
    """Returns each row's experts and their weights, both [rows, top_k]."""
    exact = logits.astype(np.float64)
    probabilities = np.exp(exact - exact.max(1, keepdims=True))
    probabilities /= probabilities.sum(1, keepdims=True)
    choices = np.argsort(-(probabilities + experts.biases), kind="stable")[:, : experts.top_k]
    weights = np.take_along_axis(probabilities, choices, 1)
    weights /= weights.sum(1, keepdims=True).clip(1e-12)
    return choices, weights.astype(np.float32) * experts.gains[choices]
