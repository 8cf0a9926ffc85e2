"""A tensor in a file, read as float32 a few rows at a time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.checkpoint.weight_file import WeightFile
from glisk.errors import ModelError
from glisk.floats import BFLOAT16, as_float32, from_bfloat16_bytes, from_float8

Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.intp]

BLOCK_VALUES = 1 << 19
CODE_BLOCK = 32  # Four-bit codes that share a scale.
INTEGERS: dict[str, type[np.generic]] = {"I8": np.int8, "I32": np.int32, "I64": np.int64}
DTYPES: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": BFLOAT16}
STORAGE_TYPES = DTYPES | INTEGERS
FLOAT8_EXPONENT_BITS = {"F8_E4M3": 4, "F8_E5M2": 5}


@dataclass(frozen=True)
class Origin:
    """The matrix that a tensor was made from, as it was trained. The functions do to an adapter's
    factors what has been done to its rows and its columns.
    """

    name: str
    shape: tuple[int, ...]
    rows: Callable[[Floats], Floats] = lambda up: up
    columns: Callable[[Floats], Floats] = lambda down: down

    def with_rows(self, change: Callable[[Floats], Floats]) -> "Origin":
        return replace(self, rows=lambda up: change(self.rows(up)))

    def with_columns(self, order: Indices) -> "Origin":
        return replace(self, columns=lambda down: self.columns(down)[:, order])


@dataclass(frozen=True)
class StoredTensor(ABC):
    file: WeightFile
    dtype: str
    shape: tuple[int, ...]
    origin: Origin | None = field(default=None, kw_only=True)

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
        return self.blocks_of(0, self.shape[0], codes)

    def blocks_of(self, start: int, stop: int, codes: bool) -> Iterator[Floats]:
        """Reads the rows [start, stop) as `blocks` reads them all."""
        read = self.codes if codes else self.rows
        for first, last in self._steps(start, stop):
            yield read(first, last)

    def _steps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        step = max(1, BLOCK_VALUES // self.shape[1])
        return ((first, min(stop, first + step)) for first in range(start, stop, step))

    def row_range(self, start: int, stop: int) -> "StoredTensor":
        """Returns [start, stop) along the first axis, unread. The rows keep their codes."""
        assert 0 <= start <= stop <= self.shape[0]
        if stop - start == self.shape[0]:
            return self
        origin = self.origin and self.origin.with_rows(lambda up: up[start:stop])
        shape = (stop - start, *self.shape[1:])
        return RowRange(self.file, self.dtype, shape, self, start, origin=origin)

    def column_range(self, start: int, stop: int) -> "StoredTensor":
        """Returns a matrix's columns [start, stop), unread. Whole blocks keep their codes."""
        count, width = self.shape
        assert 0 <= start <= stop <= width
        if stop - start == width:
            return self
        origin = self.origin and self.origin.with_columns(np.arange(start, stop))
        return ColumnRange(self.file, self.dtype, (count, stop - start), self, start, origin=origin)

    def derived(self, shape: tuple[int, ...], make: Callable[[], Floats]) -> "DerivedTensor":
        return DerivedTensor(self.file, self.dtype, shape, make)

    def transposed(self) -> "DerivedTensor":
        return self.derived(self.shape[::-1], lambda: self.floats().T)

    def scale_rows(self, factors: Floats) -> "DerivedTensor":
        def scaled(values: Floats) -> Floats:
            return (values.T * factors).T

        origin = self.origin and self.origin.with_rows(scaled)
        return replace(self.derived(self.shape, lambda: scaled(self.floats())), origin=origin)

    def reshaped(self, *shape: int) -> "DerivedTensor":
        return self.derived(shape, self.floats)

    def matrix(self, index: int, transposed: bool) -> "StoredTensor":
        """Returns one matrix of a stack."""
        matrix = self.derived(self.shape[1:], lambda: self.rows(index, index + 1))
        return matrix.transposed() if transposed else matrix

    def select(self, rows: Indices) -> "DerivedTensor":
        """Returns these rows. They keep their codes."""
        count = self.shape[0]
        shape = (len(rows), *self.shape[1:])
        return DerivedTensor(
            self.file,
            self.dtype,
            shape,
            lambda: self.floats()[rows],
            self.code_factors,
            lambda: self.codes(0, count)[rows],
            origin=self.origin and self.origin.with_rows(lambda up: up[rows]),
        )

    def reorder_columns(self, order: Indices) -> "DerivedTensor":
        """Returns the matrix with its columns in this order. Whole blocks keep their codes."""
        count, width = self.shape
        blocks = order[::CODE_BLOCK] // CODE_BLOCK
        whole = (blocks[:, None] * CODE_BLOCK + np.arange(CODE_BLOCK)).ravel()
        factors = self.code_factors if np.array_equal(whole, order) else 0
        columns = np.concatenate(
            [order, *(width + kind * len(blocks) + blocks for kind in range(factors))]
        )
        return DerivedTensor(
            self.file,
            self.dtype,
            self.shape,
            lambda: self.floats()[:, order],
            factors,
            lambda: self.codes(0, count)[:, columns],
            origin=self.origin and self.origin.with_columns(order),
        )

    def alternating(self, run: int) -> tuple["DerivedTensor", "DerivedTensor"]:
        """Returns the even runs of this many rows, and the odd ones."""
        runs = np.arange(self.shape[0]).reshape(-1, 2, run)
        return self.select(runs[:, 0].ravel()), self.select(runs[:, 1].ravel())


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    """A small tensor that is made from others, whenever it is read."""

    make: Callable[[], Floats]
    factors: int = 0
    make_codes: Callable[[], Floats] | None = None

    @property
    def code_factors(self) -> int:
        return self.factors

    def rows(self, start: int, stop: int) -> Floats:
        return np.ascontiguousarray(self.make().reshape(self.shape)[start:stop])

    def codes(self, start: int, stop: int) -> Floats:
        assert self.make_codes
        return np.ascontiguousarray(self.make_codes()[start:stop])

    def blocks_of(self, start: int, stop: int, codes: bool) -> Iterator[Floats]:
        yield self.codes(start, stop) if codes else self.rows(start, stop)


@dataclass(frozen=True)
class RowRange(StoredTensor):
    """The rows of `whole` from `first` on."""

    whole: StoredTensor
    first: int

    @property
    def code_factors(self) -> int:
        return self.whole.code_factors

    def rows(self, start: int, stop: int) -> Floats:
        return self.whole.rows(self.first + start, self.first + stop)

    def codes(self, start: int, stop: int) -> Floats:
        return self.whole.codes(self.first + start, self.first + stop)

    def take(self, rows: Sequence[int]) -> Floats:
        return self.whole.take([self.first + row for row in rows])

    def blocks_of(self, start: int, stop: int, codes: bool) -> Iterator[Floats]:
        return self.whole.blocks_of(self.first + start, self.first + stop, codes)

    def matrix(self, index: int, transposed: bool) -> StoredTensor:
        return self.whole.matrix(self.first + index, transposed)


@dataclass(frozen=True)
class ColumnRange(StoredTensor):
    """The columns of `whole` from `first` on."""

    whole: StoredTensor
    first: int

    @property
    def code_factors(self) -> int:
        splits_a_block = self.first % CODE_BLOCK or self.shape[1] % CODE_BLOCK
        return 0 if splits_a_block else self.whole.code_factors

    def rows(self, start: int, stop: int) -> Floats:
        return self._own_values(self.whole.rows(start, stop))

    def codes(self, start: int, stop: int) -> Floats:
        return self._own_codes(self.whole.codes(start, stop))

    def blocks_of(self, start: int, stop: int, codes: bool) -> Iterator[Floats]:
        cut = self._own_codes if codes else self._own_values
        return map(cut, self.whole.blocks_of(start, stop, codes))

    def _own_values(self, rows: Floats) -> Floats:
        return np.ascontiguousarray(rows[:, self.first : self.first + self.shape[1]])

    def _own_codes(self, rows: Floats) -> Floats:
        first = self.first // CODE_BLOCK
        stop = first + self.shape[1] // CODE_BLOCK
        factors = np.split(rows[:, self.whole.shape[1] :], self.code_factors, axis=1)
        parts = [self._own_values(rows), *(kind[:, first:stop] for kind in factors)]
        return np.concatenate(parts, axis=1)


@dataclass(frozen=True)
class DenseTensor(StoredTensor):
    """Numbers of 8 to 64 bits, one after another from `offset` on."""

    offset: int

    @property
    def readable(self) -> bool:
        return self.dtype in DTYPES

    def rows(self, start: int, stop: int) -> Floats:
        offset = self.offset + start * self._row_bytes
        data = self.file.read(offset, (stop - start) * self._row_bytes)
        return self._as_floats(data.view(self._storage)).reshape(-1, *self.shape[1:])

    def integers(self) -> NDArray[Any]:
        if self.dtype not in INTEGERS:
            raise ModelError(
                f"{self.file.path}: a tensor that should hold integers is {self.dtype}"
            )
        data = self.file.read(self.offset, self.shape[0] * self._row_bytes)
        return data.view(self._storage).reshape(self.shape)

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
        return STORAGE_TYPES.get(self.dtype, np.uint8)

    @functools.cached_property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self._storage).itemsize

    def _as_floats(self, values: NDArray[Any]) -> Floats:
        exponent_bits = FLOAT8_EXPONENT_BITS.get(self.dtype)
        return from_float8(values, exponent_bits) if exponent_bits else as_float32(values)


@dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    """Values times a scale for the tensor, for each row, or for each block."""

    values: StoredTensor
    scale: StoredTensor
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
