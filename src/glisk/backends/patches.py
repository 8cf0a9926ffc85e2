"""What a back end is told in order to turn pictures into a tower's first rows."""

from dataclasses import dataclass
from typing import NamedTuple, NewType

import numpy as np
from numpy.typing import NDArray

from glisk.backends.sources import Floats

DeviceImage = NewType("DeviceImage", object)  # Only the back end that made it looks inside.


@dataclass(frozen=True, eq=False)
class PatchFormat:
    """A patch is a row of [frames, side, side, RGB] values. A still is repeated."""

    side: int
    frames: int
    values: Floats  # [256 levels, RGB]: what each byte becomes.


class PatchSelection(NamedTuple):
    """Some of a picture's patches, by their rows and columns in its grid."""

    picture: DeviceImage
    y: NDArray[np.int32]
    x: NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class PositionTable:
    rows: Floats


class InterpolationWeights(NamedTuple):
    """Result i is the sum over t of `weights[t, i]` times a table's row `rows[t, i]`."""

    rows: NDArray[np.int32]
    weights: Floats
