"""Stored number formats. NumPy has no bfloat16, so here an array of uint16 stands for it."""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.uint16
CODE_BLOCK = 32  # Codes that share their factors.


class QuantFormat(Enum):
    """How a code stands for a weight, given its block's factors."""

    INT4 = "nibbles"  # (code - 8) * scale
    INT4_WITH_MINIMUMS = "nibbles with minimums"  # code * scale - minimum
    E4M3 = "e4m3"  # The FP8 number that has the code's bits, times the scale.
    E5M2 = "e5m2"

    @property
    def bits(self) -> int:
        return 8 if self in (QuantFormat.E4M3, QuantFormat.E5M2) else 4

    @property
    def factors(self) -> int:
        return 2 if self is QuantFormat.INT4_WITH_MINIMUMS else 1


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Converts any stored floats to float32. The result may share memory with `values`."""
    if values.dtype == BFLOAT16:  # The upper half of a float32.
        return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
    return np.asarray(values, np.float32)


def rounded_to_bfloat16(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rounds finite values to the nearest, and ties to even."""
    bits = values.view(np.uint32)
    return as_float32(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(BFLOAT16))


def from_bfloat16_bytes(data: bytearray) -> NDArray[np.float32]:
    """Converts bfloat16 without releasing the GIL. On a whole tensor `as_float32` is faster."""
    wide = bytearray(2 * len(data))
    wide[2::4] = data[::2]
    wide[3::4] = data[1::2]
    return np.frombuffer(wide, np.float32)


def from_float8(values: NDArray[np.uint8], exponent_bits: int) -> NDArray[np.float32]:
    """Converts FP8 codes, of the format E4M3 or E5M2, to float32."""
    codes = np.arange(256, dtype=np.uint16)
    if exponent_bits == 5:  # E5M2 is the upper half of a float16.
        return (codes << 8).view(np.float16).astype(np.float32)[values]
    # The same bits in a float16's fields are too small by the difference in bias, 15 - 7.
    table = ((codes & 128) << 8 | (codes & 127) << 7).view(np.float16).astype(np.float32) * 256
    table[[127, 255]] = np.nan  # E4M3 has no infinity, and one NaN of each sign.
    return np.asarray(table[values], np.float32)
