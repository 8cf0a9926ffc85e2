"""A tensor in a file, read as float32 a few rows at a time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.checkpoint.weight_file import WeightFile
from glisk.errors import ModelError
from glisk.floats import BFLOAT16, as_float32, from_bfloat16_bytes, from_float8

Floats: TypeAlias = NDArray[np.float32]

BLOCK_VALUES = 1 << 19
DTYPES: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": BFLOAT16}
FLOAT8_EXPONENT_BITS = {"F8_E4M3": 4, "F8_E5M2": 5}


@dataclass(frozen=True)
class StoredTensor(ABC):
    file: WeightFile
    dtype: str
    shape: tuple[int, ...]

    @abstractmethod
    def rows(self, start: int, stop: int) -> Floats:
        """Reads [start, stop) along the first axis."""

    @property
    def readable(self) -> bool:
        return True

    @property
    def code_factors(self) -> int:
        """If it holds 4-bit codes: 1 for a scale to each 32 of them, 2 for a minimum as well."""
        return 0

    def codes(self, start: int, stop: int) -> Floats:
        """Reads each row as its 4-bit codes, then its scales, then any minimums."""
        raise NotImplementedError

    def take(self, rows: Sequence[int]) -> Floats:
        return np.concatenate([self.rows(row, row + 1) for row in rows])

    def floats(self) -> Floats:
        return self.rows(0, self.shape[0])

    def blocks(self, *, codes: bool = False) -> Iterator[Floats]:
        """Reads a matrix, a couple of megabytes of rows at a time."""
        read = self.codes if codes else self.rows
        count, width = self.shape
        step = max(1, BLOCK_VALUES // width)
        for start in range(0, count, step):
            yield read(start, min(count, start + step))

    def derived(self, shape: tuple[int, ...], make: Callable[[], Floats]) -> "DerivedTensor":
        return DerivedTensor(self.file, self.dtype, shape, make)

    def transposed(self) -> "DerivedTensor":
        return self.derived(self.shape[::-1], lambda: self.floats().T)

    def matrix(self, index: int, transposed: bool) -> "DerivedTensor":
        """Returns one matrix of a stack."""
        matrix = self.derived(self.shape[1:], lambda: self.rows(index, index + 1))
        return matrix.transposed() if transposed else matrix

    def alternating(self, run: int) -> tuple["DerivedTensor", "DerivedTensor"]:
        """Returns the even runs of this many rows, and the odd ones."""
        shape = (self.shape[0] // 2, *self.shape[1:])

        def read(parity: int) -> Floats:
            return self.floats().reshape(-1, 2, run, *shape[1:])[:, parity]

        return self.derived(shape, lambda: read(0)), self.derived(shape, lambda: read(1))


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    """A small tensor that is made from others, whenever it is read."""

    make: Callable[[], Floats]

    def rows(self, start: int, stop: int) -> Floats:
        return np.ascontiguousarray(self.make().reshape(self.shape)[start:stop])

    def blocks(self, *, codes: bool = False) -> Iterator[Floats]:
        yield self.floats()


@dataclass(frozen=True)
class DenseTensor(StoredTensor):
    """Floats of 8 to 32 bits, one after another from `offset` on."""

    offset: int

    @property
    def readable(self) -> bool:
        return self.dtype in DTYPES

    def rows(self, start: int, stop: int) -> Floats:
        offset = self.offset + start * self._row_bytes
        data = self.file.read(offset, (stop - start) * self._row_bytes)
        return self._as_floats(data.view(self._storage)).reshape(-1, *self.shape[1:])

    def take(self, rows: Sequence[int]) -> Floats:
        """Avoids NumPy's copies, which release the GIL: see `WeightFile.gather`."""
        size = self._row_bytes
        data = self.file.gather([self.offset + row * size for row in rows], size)
        if self.dtype == "BF16":
            values = from_bfloat16_bytes(data)
        else:
            values = self._as_floats(np.frombuffer(data, self._storage))
        return values.reshape(len(rows), *self.shape[1:])

    @property
    def _storage(self) -> type[np.generic]:
        return DTYPES.get(self.dtype, np.uint8)

    @functools.cached_property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self._storage).itemsize

    def _as_floats(self, values: NDArray[Any]) -> Floats:
        exponent_bits = FLOAT8_EXPONENT_BITS.get(self.dtype)
        return from_float8(values, exponent_bits) if exponent_bits else as_float32(values)


@dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    """FP8 values times a scale for the tensor, for each row, or for each block."""

    values: DenseTensor
    scale: DenseTensor
    block_side: int | None  # If the configuration gives it.

    def rows(self, start: int, stop: int) -> Floats:
        scales = self._scales
        for axis, (count, size) in enumerate(zip(scales.shape, self.shape, strict=True)):
            if count > 1:
                indices = np.arange(start, stop) if axis == 0 else np.arange(size)
                scales = scales.take(indices // self._side(count, size), axis)
        return self.values.rows(start, stop) * scales

    @functools.cached_property
    def _scales(self) -> Floats:
        """The scales, with as many axes as the values."""
        padding = (1,) * (len(self.shape) - len(self.scale.shape))
        scales = replace(self.scale, shape=self.scale.shape + padding).floats()
        if scales.ndim != len(self.shape):
            raise self._misfit()
        return scales

    def _side(self, count: int, size: int) -> int:
        """Returns how many values share each of `count` scales, along an axis of this size."""
        if count == size:
            return 1
        next_power_of_two = 1 << (math.ceil(size / count) - 1).bit_length()
        side = self.block_side or next_power_of_two
        if math.ceil(size / side) != count:
            raise self._misfit()
        return side

    def _misfit(self) -> ModelError:
        return ModelError(
            f"{self.file.path}: scales of shape {self.scale.shape} do not fit {self.shape}"
        )
