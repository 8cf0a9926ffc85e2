"""Types that every layer uses."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int32]
Json: TypeAlias = dict[str, Any]


class Footprint(NamedTuple):
    """A model's size, as far as it decides the memory that its weights take."""

    parameters: int
    four_bit: int = 0  # Parameters that are stored as 4-bit codes.
    looked_up: int = 0  # Parameters of which only single rows are ever read.
    float8: int = 0  # Parameters that are stored as FP8.
