"""Stored floats. NumPy has no bfloat16, so here an array of uint16 means that."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.uint16


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """May share memory with `values`."""
    if values.dtype == BFLOAT16:  # The upper half of a float32.
        return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
    return np.asarray(values, np.float32)
