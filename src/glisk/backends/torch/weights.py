"""Puts matrices on the device, as floats or as their files' own codes, and dequantises."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glisk.backends.torch.handles import WeightMatrix
from glisk.utils.floats import CODE_BLOCK, QuantFormat
from glisk.utils.types import Floats

FLOAT8_TYPES = {QuantFormat.E4M3: torch.float8_e4m3fn, QuantFormat.E5M2: torch.float8_e5m2}
HALF_ROUNDING = 2**-11  # The relative error of rounding to float16, within its normal range.


def upload_floats(
    blocks: Iterable[Floats], shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> WeightMatrix:
    values = torch.empty(shape, dtype=dtype, device=device)
    first = 0
    for block in blocks:
        values[first : first + len(block)] = torch.from_numpy(block)
        first += len(block)
    return WeightMatrix(values)


def upload_codes(
    blocks: Iterable[Floats],
    coding: QuantFormat,
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> WeightMatrix:
    """Uploads rows of codes and factors, which will be multiplied in `dtype`."""
    rows, inputs = shape
    values = torch.empty(rows, inputs * coding.bits // 8, dtype=torch.uint8, device=device)
    factors = np.empty((rows, coding.factors, inputs // CODE_BLOCK), np.float32)
    first = 0
    for block in blocks:
        own = slice(first, first + len(block))
        codes = block[:, :inputs].astype(np.uint8)
        factors[own] = block[:, inputs:].reshape(len(block), coding.factors, -1)
        if coding.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << np.uint8(4)
        elif coding is QuantFormat.E4M3:  # The Triton product would read its NaN as 480.
            factors[own][(codes & 127 == 127).any(1)] = np.nan
        values[own] = torch.from_numpy(codes)
        first = own.stop
    compact = _to_float16(_without_repeats(factors), 0 if dtype == torch.float32 else HALF_ROUNDING)
    kinds = compact.swapaxes(0, 1)
    scales, *minimums = (torch.from_numpy(kind.copy()).to(device) for kind in kinds)
    return WeightMatrix(values, None, scales, minimums[0] if minimums else None, coding)


def _without_repeats(factors: Floats) -> Floats:
    """Keeps one factor for each of the file's own groups, in place of one for each block."""
    while factors.shape[2] % 2 == 0 and np.array_equal(factors[..., ::2], factors[..., 1::2]):
        factors = factors[..., ::2]
    return factors


def _to_float16(factors: Floats, tolerance: float) -> NDArray[np.floating]:
    """Returns the factors in float16, if that keeps each within this relative error."""
    with np.errstate(over="ignore"):
        halves = factors.astype(np.float16)
    return halves if np.allclose(halves, factors, rtol=tolerance, atol=0) else factors


def dequantise(weights: WeightMatrix, dtype: torch.dtype) -> Tensor:
    """Returns the matrix as floats."""
    coding = weights.coding
    if coding is None or weights.scales is None:
        return weights.values
    if coding in FLOAT8_TYPES:
        numbers = weights.values.view(FLOAT8_TYPES[coding]).float()
    else:
        numbers = torch.stack([weights.values & 15, weights.values >> 4], 2).flatten(1).float()
    groups = torch.unflatten(numbers, 1, (weights.scales.shape[1], -1))
    if coding is QuantFormat.INT4:
        groups -= 8
    groups *= weights.scales[..., None]
    if weights.minimums is not None:
        groups -= weights.minimums[..., None]
    return numbers.to(dtype)


def concatenate_weights(parts: Sequence[WeightMatrix], dtype: torch.dtype) -> WeightMatrix:
    """Returns a copy of all their rows, in order. It has codes only if they have one coding."""
    if len({part.coding for part in parts}) > 1:
        parts = [WeightMatrix(dequantise(part, dtype), part.bias) for part in parts]
    biases = [part.bias for part in parts if part.bias is not None]
    return WeightMatrix(
        torch.cat([part.values for part in parts]),
        torch.cat(biases) if biases else None,
        _concatenate_factors([part.scales for part in parts if part.scales is not None]),
        _concatenate_factors([part.minimums for part in parts if part.minimums is not None]),
        parts[0].coding,
    )


def _concatenate_factors(parts: Sequence[Tensor]) -> Tensor | None:
    if not parts:
        return None
    groups = max(part.shape[1] for part in parts)
    return torch.cat([part.repeat_interleave(groups // part.shape[1], 1) for part in parts])
