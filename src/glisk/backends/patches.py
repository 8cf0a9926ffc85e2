"""The values that tell a back end how to cut images into patches and interpolate positions."""

from dataclasses import dataclass
from typing import NamedTuple, NewType

from glisk.utils.types import Floats, Ints

DeviceImage = NewType("DeviceImage", object)  # Only the back end that made it looks inside.


@dataclass(frozen=True, eq=False)
class PatchFormat:
    """A patch's layout: a row of [frames, side, side, RGB] values. A still image is repeated."""

    side: int
    frames: int
    values: Floats  # [256 levels, RGB]: what each byte becomes.


class PatchSelection(NamedTuple):
    """Some of an image's patches, by their rows and columns in its grid."""

    image: DeviceImage
    y: Ints
    x: Ints


@dataclass(frozen=True, eq=False)
class PositionTable:
    rows: Floats


class InterpolationWeights(NamedTuple):
    """Interpolated row i is the sum over t of `weights[t, i] * table[rows[t, i]]`."""

    rows: Ints
    weights: Floats
