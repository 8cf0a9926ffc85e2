"""Weights whose scales are a tensor of their own, as those in FP8 and int8 are."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from glisk.checkpoint.stored import ContiguousTensor, StoredTensor
from glisk.errors import ModelError
from glisk.utils.floats import CODE_BLOCK, QuantFormat
from glisk.utils.types import Floats

QUANT_FORMATS = {"F8_E4M3": QuantFormat.E4M3, "F8_E5M2": QuantFormat.E5M2}


@dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    """Values times a scale for the tensor, for each row, or for each block."""

    values: StoredTensor
    scale: StoredTensor
    block_side: int | None  # If the configuration gives it.

    @property
    def quant_format(self) -> QuantFormat | None:
        return self._format_along(-1)

    def rows(self, start: int, stop: int) -> Floats:
        return self.values.rows(start, stop) * self._scales_of(start, stop)

    def codes(self, start: int, stop: int) -> Floats:
        return _with_scales(self._bytes(start, stop), self._scales_of(start, stop))

    def matrix(self, index: int, transposed: bool) -> StoredTensor:
        def codes() -> Floats:
            values = self._bytes(index, index + 1)[0]
            scales = self._scales_of(index, index + 1)[0]
            return _with_scales(values.T, scales.T) if transposed else _with_scales(values, scales)

        floats = super().matrix(index, transposed)
        quant_format = self._format_along(1 if transposed else 2)
        return self.derived(floats.shape, floats.floats).with_codes(quant_format, codes)

    def _bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        assert isinstance(self.values, ContiguousTensor)
        return self.values.stored_rows(start, stop)

    def _format_along(self, axis: int) -> QuantFormat | None:
        """Returns the format of its codes, if each block of them along this axis has one scale."""
        if len(self.shape) < 2 or self.shape[axis] % CODE_BLOCK:
            return None
        count = self._scale_counts[axis]
        if count > 1 and self._side(count, self.shape[axis]) % CODE_BLOCK:
            return None
        return QUANT_FORMATS.get(self.dtype)

    def _scales_of(self, start: int, stop: int) -> Floats:
        """Returns what broadcasts to the scale of each value in these rows."""
        scales = self._scales
        for axis, (count, size) in enumerate(zip(scales.shape, self.shape, strict=True)):
            if count > 1:
                indices = np.arange(start, stop) if axis == 0 else np.arange(size)
                scales = scales.take(indices // self._side(count, size), axis)
        return scales

    @property
    def _scale_counts(self) -> tuple[int, ...]:
        """The number of scales along each axis of the values."""
        if len(self.scale.shape) > len(self.shape):
            raise self._shape_error()
        return self.scale.shape + (1,) * (len(self.shape) - len(self.scale.shape))

    @functools.cached_property
    def _scales(self) -> Floats:
        return replace(self.scale, shape=self._scale_counts).floats()

    def _side(self, count: int, size: int) -> int:
        """Returns how many values share each of `count` scales, along an axis of this size."""
        if count == size:
            return 1
        next_power_of_two = 1 << (math.ceil(size / count) - 1).bit_length()
        side = self.block_side or next_power_of_two
        if math.ceil(size / side) != count:
            raise self._shape_error()
        return side

    def _shape_error(self) -> ModelError:
        path = self.file.path
        return ModelError(f"{path}: scales of shape {self.scale.shape} do not fit {self.shape}")


def scaled_by(values: StoredTensor, scale: StoredTensor, side: int | None = None) -> ScaledTensor:
    return ScaledTensor(values.file, values.dtype, values.shape, values, scale, side)


def _with_scales(codes: NDArray[np.uint8], scales: Floats) -> Floats:
    of_blocks = np.broadcast_to(scales, codes.shape)[:, ::CODE_BLOCK]
    return np.concatenate([codes, of_blocks], axis=1, dtype=np.float32)
