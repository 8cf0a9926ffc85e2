"""GGUF's quantised types, as floats or, for the two 4-bit ones, as their own codes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from glisk.checkpoint.stored import Floats, StoredTensor

QUANTISED = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")


@dataclass(frozen=True)
class Quantised(StoredTensor):
    offset: int

    @property
    def _row_bytes(self) -> int:
        values, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.dtype]]
        return math.prod(self.shape[1:]) // values * size

    def _bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        width = self._row_bytes
        data = np.fromfile(
            self.path, np.uint8, (stop - start) * width, offset=self.offset + start * width
        )
        return data.reshape(-1, width)

    def _floats(self, rows: NDArray[np.uint8]) -> Floats:
        values: Floats = quants.dequantize(rows, GGMLQuantizationType[self.dtype])
        return values.reshape(-1, *self.shape[1:])

    def rows(self, start: int, stop: int) -> Floats:
        return self._floats(self._bytes(start, stop))

    @functools.cached_property
    def _mapped(self) -> NDArray[np.uint8]:
        shape = self.shape[0], self._row_bytes
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, shape))

    def take(self, rows: Sequence[int]) -> Floats:
        return self._floats(self._mapped.take(rows, axis=0))

    @property
    def code_factors(self) -> int:
        return {"Q4_0": 1, "Q4_K": 2}.get(self.dtype, 0)

    def codes(self, start: int, stop: int) -> Floats:
        data = self._bytes(start, stop)
        if self.dtype == "Q4_0":  # A float16, then 16 bytes whose low halves come first.
            blocks = data.reshape(-1, 18)
            packed, factors = blocks[:, None, 2:], [blocks[:, :2].view(np.float16)]
        else:  # Two float16, 8 six-bit multiples of each, then 4 runs of 32 such bytes.
            blocks = data.reshape(-1, 144)
            packed, units = blocks[:, 16:].reshape(-1, 4, 32), blocks[:, :4].view(np.float16)
            multiples = quants.Q4_K.get_scale_min(blocks[:, 4:16])
            factors = [units[:, i : i + 1].astype(np.float32) * multiples[i] for i in (0, 1)]
        codes = np.concatenate([packed & 15, packed >> 4], axis=2)
        parts = [part.reshape(len(data), -1) for part in (codes, *factors)]
        return np.concatenate(parts, axis=1, dtype=np.float32)
