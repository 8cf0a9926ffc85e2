"""Small layers that several audio towers share."""

import math
from collections.abc import Callable, Generator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glisk.backends.ops import Ops, Tensor
from glisk.backends.sources import Activation
from glisk.models.loader import WeightLoader
from glisk.models.vision.slices import embed_in_slices
from glisk.utils.types import Floats

KERNEL_SIZE = 3
MAX_TIMESCALE = 10_000


def sinusoids(positions: range, width: int) -> Floats:
    """Returns sinusoidal position embeddings: for each position the sines, then the cosines."""
    rates = np.geomspace(1, 1 / MAX_TIMESCALE, width // 2)
    angles = np.outer(np.array(positions), rates)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32)


def halved(count: int, times: int = 1) -> int:
    """Returns a length after this many convolutions of stride 2."""
    return math.ceil(count / (1 << times))


class HalvingConvolution:
    """A 3x3 convolution of stride 2 over time and bands, with zeros around its input. A row holds
    the channels of one band at one time, and the bands of a time are consecutive rows.
    """

    def __init__(
        self, load: WeightLoader, outputs: int, inputs: int, bands: int, bands_first: bool = False
    ) -> None:
        """Loads it for `bands` input bands. `bands_first` is the order of the kernel's axes."""
        self._ops = load.ops
        self._bands = bands
        self._bands_first = bands_first
        self._weights = load.convolution(outputs, inputs, KERNEL_SIZE, KERNEL_SIZE)

    def __call__(self, x: Tensor, activation: Activation = Activation.IDENTITY) -> Tensor:
        ops = self._ops
        count = x.shape[0]
        padded = with_zero_rows(ops, x, 1)
        cells = np.arange(count, dtype=np.int32).reshape(-1, self._bands)
        cells = np.pad(cells, 1, constant_values=count)
        windows = sliding_window_view(cells, (KERNEL_SIZE, KERNEL_SIZE))[::2, ::2]
        if self._bands_first:
            windows = windows.swapaxes(2, 3)
        receptive_field = ops.join_rows(ops.take(padded, windows.ravel()), KERNEL_SIZE**2)
        return ops.linear(receptive_field, self._weights, activation=activation)


def with_zero_rows(ops: Ops, x: Tensor, count: int) -> Tensor:
    """Returns a copy of x that has this many rows of zeros after its own."""
    rows, columns = x.shape
    padded = ops.zeros(rows + count, columns)
    ops.assign(padded[:rows], x)
    return padded


def project(
    ops: Ops, x: Tensor, group: int, width: int, projector: Callable[[Tensor], Tensor]
) -> Generator[None, None, Tensor]:
    """Projects each whole `group` of rows to a token of this width, a few tokens at a time."""

    def embed(tokens: slice) -> Tensor:
        return projector(x[tokens.start * group : tokens.stop * group])

    return embed_in_slices(ops, x.shape[0] // group, width, embed)
