"""A tensor in a file, read as float32 a few rows at a time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.checkpoint.weight_file import WeightFile
from glisk.errors import ModelError
from glisk.utils.floats import (
    BFLOAT16,
    CODE_BLOCK,
    QuantFormat,
    as_float32,
    from_bfloat16_bytes,
    from_float8,
)
from glisk.utils.types import Floats

Indices: TypeAlias = NDArray[np.intp]

BLOCK_VALUES = 1 << 19
INTEGERS: dict[str, type[np.generic]] = {"I8": np.int8, "I32": np.int32, "I64": np.int64}
DTYPES: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": BFLOAT16}
STORAGE_TYPES = DTYPES | INTEGERS
FLOAT8_EXPONENT_BITS = {"F8_E4M3": 4, "F8_E5M2": 5}


@dataclass(frozen=True)
class TensorOrigin:
    """The trained matrix that a tensor was made from. `rows` and `columns` do to an adapter's
    factors what the loader has done to that matrix's rows and columns.
    """

    name: str
    shape: tuple[int, ...]
    rows: Callable[[Floats], Floats] = lambda up: up
    columns: Callable[[Floats], Floats] = lambda down: down

    def with_rows(self, change: Callable[[Floats], Floats]) -> "TensorOrigin":
        return replace(self, rows=lambda up: change(self.rows(up)))

    def with_columns(self, order: Indices) -> "TensorOrigin":
        return replace(self, columns=lambda down: self.columns(down)[:, order])


@dataclass(frozen=True)
class StoredTensor(ABC):
    """A tensor in a weight file. Nothing is read until its values are asked for."""

    file: WeightFile
    dtype: str
    shape: tuple[int, ...]
    origin: TensorOrigin | None = field(default=None, kw_only=True)

    @abstractmethod
    def rows(self, start: int, stop: int) -> Floats:
        """Reads [start, stop) along the first axis."""

    @property
    def readable(self) -> bool:
        """Whether its type can be read as floats."""
        return True

    @property
    def quant_format(self) -> QuantFormat | None:
        """The format of its `codes`, if a back end can use them without dequantising."""
        return None

    def codes(self, start: int, stop: int) -> Floats:
        """Reads each row as its codes, then a scale for each block of them, then any minimums."""
        raise NotImplementedError

    def take(self, rows: Sequence[int]) -> Floats:
        """Reads these rows, as an embedding lookup does."""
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
        """Returns a tensor whose values `make` computes each time it is read."""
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
        origin = self.origin and self.origin.with_rows(lambda up: up[rows])
        selected = replace(self.derived(shape, lambda: self.floats()[rows]), origin=origin)
        return selected.with_codes(self.quant_format, lambda: self.codes(0, count)[rows])

    def reorder_columns(self, order: Indices) -> "DerivedTensor":
        """Returns the matrix with its columns in this order. Whole blocks keep their codes."""
        count, width = self.shape
        blocks = order[::CODE_BLOCK] // CODE_BLOCK
        whole = (blocks[:, None] * CODE_BLOCK + np.arange(CODE_BLOCK)).ravel()
        quant_format = self.quant_format if np.array_equal(whole, order) else None
        factors = quant_format.factors if quant_format else 0
        of_factors = (width + kind * len(blocks) + blocks for kind in range(factors))
        columns = np.concatenate([order, *of_factors])
        origin = self.origin and self.origin.with_columns(order)
        ordered = replace(self.derived(self.shape, lambda: self.floats()[:, order]), origin=origin)
        return ordered.with_codes(quant_format, lambda: self.codes(0, count)[:, columns])

    def alternating(self, run: int) -> tuple["DerivedTensor", "DerivedTensor"]:
        """Returns the even runs of this many rows, and the odd ones."""
        runs = np.arange(self.shape[0]).reshape(-1, 2, run)
        return self.select(runs[:, 0].ravel()), self.select(runs[:, 1].ravel())


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    """A small tensor that is made from others, whenever it is read."""

    make: Callable[[], Floats]
    kept_format: QuantFormat | None = None
    make_codes: Callable[[], Floats] | None = None

    def with_codes(self, quant_format: QuantFormat | None, make: Callable[[], Floats]) -> Self:
        return replace(self, kept_format=quant_format, make_codes=make)

    @property
    def quant_format(self) -> QuantFormat | None:
        return self.kept_format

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
    def quant_format(self) -> QuantFormat | None:
        return self.whole.quant_format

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
    def quant_format(self) -> QuantFormat | None:
        splits_a_block = self.first % CODE_BLOCK or self.shape[1] % CODE_BLOCK
        return None if splits_a_block else self.whole.quant_format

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
        width = self.whole.shape[1]
        factors = rows[:, width:].reshape(len(rows), -1, width // CODE_BLOCK)[..., first:stop]
        return np.concatenate([self._own_values(rows), factors.reshape(len(rows), -1)], axis=1)


@dataclass(frozen=True)
class ContiguousTensor(StoredTensor):
    """A tensor whose rows lie one after another in the file, from `offset` on."""

    offset: int

    @property
    def readable(self) -> bool:
        return self.dtype in DTYPES

    def rows(self, start: int, stop: int) -> Floats:
        return self._as_floats(self._read(start, stop)).reshape(-1, *self.shape[1:])

    def stored_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Reads [start, stop) without converting it. FP8 comes as bytes."""
        return self._read(start, stop).reshape(-1, *self.shape[1:])

    def integers(self) -> NDArray[Any]:
        if self.dtype not in INTEGERS:
            path = self.file.path
            raise ModelError(f"{path}: a tensor that should hold integers is {self.dtype}")
        return self.stored_rows(0, self.shape[0])

    def take(self, rows: Sequence[int]) -> Floats:
        """Reads rows without NumPy's copies, which release the GIL: see `WeightFile.gather`."""
        size = self._row_bytes
        data = self.file.gather([self.offset + row * size for row in rows], size)
        if self.dtype == "BF16":
            values = from_bfloat16_bytes(data)
        else:
            values = self._as_floats(np.frombuffer(data, self._storage))
        return values.reshape(len(rows), *self.shape[1:])

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        size = self._row_bytes
        return self.file.read(self.offset + start * size, (stop - start) * size).view(self._storage)

    @property
    def _storage(self) -> type[np.generic]:
        return STORAGE_TYPES.get(self.dtype, np.uint8)

    @functools.cached_property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self._storage).itemsize

    def _as_floats(self, values: NDArray[Any]) -> Floats:
        exponent_bits = FLOAT8_EXPONENT_BITS.get(self.dtype)
        return from_float8(values, exponent_bits) if exponent_bits else as_float32(values)
