"""A tensor in a file, read as float32 a few rows at a time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.errors import ModelError
from glisk.floats import BFLOAT16, as_float32, from_bfloat16_bytes, from_float8

Floats: TypeAlias = NDArray[np.float32]

BLOCK_VALUES = 1 << 19
DTYPES: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": BFLOAT16}
FLOAT8_EXPONENT_BITS = {"F8_E4M3": 4, "F8_E5M2": 5}


@dataclass(frozen=True)
class StoredTensor(ABC):
    path: Path
    dtype: str
    shape: tuple[int, ...]

    @abstractmethod
    def rows(self, start: int, stop: int) -> Floats:
        """Along the first axis."""

    @property
    def readable(self) -> bool:
        return True

    @property
    def code_factors(self) -> int:
        """If it holds 4-bit codes: 1 for a scale to each 32 of them, 2 for a minimum as well."""
        return 0

    def codes(self, start: int, stop: int) -> Floats:
        """Each row's 4-bit codes, then its scales, then any minimums."""
        raise NotImplementedError

    def take(self, rows: Sequence[int]) -> Floats:
        return np.concatenate([self.rows(row, row + 1) for row in rows])

    def floats(self) -> Floats:
        return self.rows(0, self.shape[0])

    def blocks(self, *, codes: bool = False) -> Iterator[Floats]:
        """A matrix, a couple of megabytes of rows at a time."""
        count, step = self.shape[0], max(1, BLOCK_VALUES // self.shape[1])
        for start in range(0, count, step):
            yield (self.codes if codes else self.rows)(start, min(count, start + step))

    def derived(self, shape: tuple[int, ...], make: Callable[[], Floats]) -> "Derived":
        return Derived(self.path, self.dtype, shape, make)

    def transposed(self) -> "Derived":
        return self.derived(self.shape[::-1], lambda: self.floats().T)

    def matrix(self, index: int, transposed: bool) -> "Derived":
        """One of a stack."""
        matrix = self.derived(self.shape[1:], lambda: self.rows(index, index + 1))
        return matrix.transposed() if transposed else matrix

    def alternating(self, run: int) -> tuple["Derived", "Derived"]:
        """The even runs of this many rows, and the odd ones."""
        shape = self.shape[0] // 2, *self.shape[1:]

        def half(which: int) -> Derived:
            return self.derived(
                shape, lambda: self.floats().reshape(-1, 2, run, *shape[1:])[:, which]
            )

        return half(0), half(1)


@dataclass(frozen=True)
class Derived(StoredTensor):
    """A small tensor that is made from others, whenever it is read."""

    make: Callable[[], Floats]

    def rows(self, start: int, stop: int) -> Floats:
        return np.ascontiguousarray(self.make().reshape(self.shape)[start:stop])

    def blocks(self, *, codes: bool = False) -> Iterator[Floats]:
        yield self.floats()


@dataclass(frozen=True)
class DenseTensor(StoredTensor):
    """Read by offset: through a mapping, the whole file would become resident."""

    offset: int

    @property
    def readable(self) -> bool:
        return self.dtype in DTYPES

    @property
    def _storage(self) -> type[np.generic]:
        return DTYPES.get(self.dtype, np.uint8)

    def _floats(self, values: NDArray[Any]) -> Floats:
        bits = FLOAT8_EXPONENT_BITS.get(self.dtype)
        return from_float8(values, bits) if bits else as_float32(values)

    def rows(self, start: int, stop: int) -> Floats:
        width = math.prod(self.shape[1:])
        at = self.offset + start * width * self._storage().itemsize
        values = np.fromfile(self.path, self._storage, (stop - start) * width, offset=at)
        return self._floats(values).reshape(-1, *self.shape[1:])

    @functools.cached_property
    def _mapped(self) -> NDArray[Any]:
        return np.asarray(np.memmap(self.path, self._storage, "r", self.offset, self.shape))

    def take(self, rows: Sequence[int]) -> Floats:
        """This starts every decode step, so it avoids NumPy's copies, which release the GIL."""
        data = bytearray().join([self._mapped[row].data for row in rows])
        if self.dtype == "BF16":
            values = from_bfloat16_bytes(data)
        else:
            values = self._floats(np.frombuffer(data, self._storage))
        return values.reshape(len(rows), *self.shape[1:])


@dataclass(frozen=True)
class Scaled(StoredTensor):
    """FP8 values times a scale for the tensor, for each row, or for each block."""

    values: DenseTensor
    scale: DenseTensor
    block: int | None  # A block's side, if the configuration gives it.

    @functools.cached_property
    def _scales(self) -> Floats:
        padding = (1,) * (len(self.shape) - len(self.scale.shape))
        scales = replace(self.scale, shape=self.scale.shape + padding).floats()
        if scales.ndim != len(self.shape):
            raise ModelError(f"{self.path}: scales of shape {scales.shape} do not fit {self.shape}")
        return scales

    def rows(self, start: int, stop: int) -> Floats:
        scales = self._scales
        for axis, (count, size) in enumerate(zip(scales.shape, self.shape, strict=True)):
            if count > 1:
                side = (
                    1 if count == size else self.block or 1 << (-(-size // count) - 1).bit_length()
                )
                if -(-size // side) != count:
                    raise ModelError(
                        f"{self.path}: scales of shape {self.scale.shape} do not fit {self.shape}"
                    )
                places = np.arange(start, stop) if axis == 0 else np.arange(size)
                scales = scales.take(places // side, axis)
        return self.values.rows(start, stop) * scales
