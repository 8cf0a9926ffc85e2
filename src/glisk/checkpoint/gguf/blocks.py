"""GGUF's quantised types, as floats or, for the plain 4-bit ones, as their own codes."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from glisk.checkpoint.stored import ContiguousTensor, StoredTensor
from glisk.utils.floats import QuantFormat
from glisk.utils.types import Floats

QUANTISED = (
    *"Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K TQ1_0 TQ2_0 MXFP4 NVFP4".split(),
    *"IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS".split(),
)
QUANT_FORMATS = {
    "Q4_0": QuantFormat.INT4,
    "Q4_1": QuantFormat.INT4_WITH_MINIMUMS,
    "Q4_K": QuantFormat.INT4_WITH_MINIMUMS,
}


@dataclass(frozen=True)
class QuantisedTensor(ContiguousTensor):
    """A tensor whose rows are blocks of one of GGUF's quantised types."""

    @property
    def readable(self) -> bool:
        return True

    @property
    def quant_format(self) -> QuantFormat | None:
        return QUANT_FORMATS.get(self.dtype)

    def matrix(self, index: int, transposed: bool) -> StoredTensor:
        if transposed:
            return super().matrix(index, transposed)
        return replace(self, shape=self.shape[1:], offset=self.offset + index * self._row_bytes)

    def codes(self, start: int, stop: int) -> Floats:
        data = self._read(start, stop).reshape(-1, self._row_bytes)
        if self.dtype == "Q4_0":  # A float16, then 16 bytes whose low halves come first.
            blocks = data.reshape(-1, 18)
            packed = blocks[:, None, 2:]
            factors = [blocks[:, :2].view(np.float16)]
        elif self.dtype == "Q4_1":  # The same with a second float16, which is added.
            blocks = data.reshape(-1, 20)
            packed = blocks[:, None, 4:]
            factors = [blocks[:, :2].view(np.float16), -blocks[:, 2:4].view(np.float16)]
        else:  # Two float16, 8 six-bit multiples of each, then 4 runs of 32 such bytes.
            blocks = data.reshape(-1, 144)
            packed = blocks[:, 16:].reshape(-1, 4, 32)
            units = blocks[:, :4].view(np.float16).astype(np.float32)
            scales, minimums = quants.Q4_K.get_scale_min(blocks[:, 4:16])
            factors = [units[:, :1] * scales, units[:, 1:] * minimums]
        codes = np.concatenate([packed & 15, packed >> 4], axis=2)
        parts = [part.reshape(len(data), -1) for part in (codes, *factors)]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    @functools.cached_property
    def _row_bytes(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[self.dtype]]
        return math.prod(self.shape[1:]) // block_values * block_bytes

    def _as_floats(self, values: NDArray[Any]) -> Floats:
        rows = values.reshape(-1, self._row_bytes)
        floats: Floats = quants.dequantize(rows, GGMLQuantizationType[self.dtype])
        return floats
