"""The matrix products that torch lacks: by 4-bit or FP8 weights, and by each row's own expert.

Codes are dequantised a tile at a time, in registers, to the input's type. So memory holds and moves
only the codes, and activations are not rounded.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from glisk.backends.torch.handles import WeightMatrix

SHORT_ROWS = 16  # The fewest that a matrix instruction takes.
TALL_ROWS = 64


class Grouping(NamedTuple):
    """The rows of a result that each expert makes. A token has one for each of its choices."""

    members: Tensor  # [experts, tokens]: each expert's rows, then unused entries.
    counts: Tensor  # Of those rows. Its length is a power of two, like that of `members`.
    experts: int  # Before padding.
    rows: int  # Including those of experts that are not here, which nobody writes.
    typical_count: float


@triton.jit
def _decode(codes: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """Returns what bytes of codes stand for, before their factors. It builds the floats' bits, as
    Ampere cannot convert FP8, and converting integers is slow.
    """
    if CODING == "e5m2":
        numbers = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif CODING == "e4m3":  # In a float16's fields it is too small by the difference in bias.
        wide = codes.to(tl.uint16)
        bits = (wide & 128) << 8 | (wide & 127) << 7
        numbers = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:  # The last bit of 2**23 in float32 is worth 1.
        bits = tl.interleave(codes & 15, codes >> 4).to(tl.int32) | 0x4B000000
        zero: tl.constexpr = 8388616.0 if CODING == "nibbles" else 8388608.0
        numbers = bits.to(tl.float32, bitcast=True) - zero
    return numbers


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    minimums: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    gains: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CODING: tl.constexpr,
    PACKED: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes one tile of x @ weights.T. An element of `values` holds PACKED weights, GROUP
    weights have one scale, and each row of x gives FAN_OUT rows of `out`.
    """
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted = column < OUTPUTS
    weight_row = column.to(tl.int64)
    if counts is None:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        live = row < tokens
    else:  # Each expert's rows fill whole tiles, which follow those of the last.
        tiles = tl.cdiv(tl.load(counts + tl.arange(0, EXPERTS)), ROWS)
        earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
        expert = tl.sum(earlier.to(tl.int32))
        if expert == EXPERTS:
            return
        index = (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        live = index < tl.load(counts + expert)
        row = tl.load(members + expert * tokens + index, live, 0)
        weight_row += expert * OUTPUTS

    WIDTH: tl.constexpr = INPUTS // PACKED
    GROUPS: tl.constexpr = INPUTS // GROUP
    SPAN: tl.constexpr = min(GROUP, DEPTH)
    source = x + (row // FAN_OUT).to(tl.int64)[:, None] * INPUTS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range((INPUTS + DEPTH - 1) // DEPTH):
        channel = (step * DEPTH + tl.arange(0, DEPTH))[None, :]
        x_tile = tl.load(source + channel, live[:, None] & (channel < INPUTS), 0.0)
        element = (step * (DEPTH // PACKED) + tl.arange(0, DEPTH // PACKED))[None, :]
        inside = wanted[:, None] & (element < WIDTH)
        tile = tl.load(values + weight_row[:, None] * WIDTH + element, inside, 0)
        if scales is not None:
            group = (step * DEPTH // GROUP + tl.arange(0, DEPTH // SPAN))[None, :]
            at = weight_row[:, None] * GROUPS + group
            has_scale = wanted[:, None] & (group < GROUPS)
            spans = tl.reshape(_decode(tile, CODING), (COLUMNS, DEPTH // SPAN, SPAN))
            spans *= tl.load(scales + at, has_scale, 0.0).to(tl.float32)[:, :, None]
            if minimums is not None:
                spans -= tl.load(minimums + at, has_scale, 0.0).to(tl.float32)[:, :, None]
            tile = tl.reshape(spans, (COLUMNS, DEPTH)).to(x_tile.dtype)
        total = tl.dot(x_tile, tl.trans(tile), total, input_precision="ieee")
    if gains is not None:
        total *= tl.load(gains + row, live, 0.0)[:, None]
    if bias is not None:
        total += tl.load(bias + weight_row, wanted, 0.0).to(tl.float32)[None, :]
    target = out + row.to(tl.int64)[:, None] * OUTPUTS + column[None, :]
    tl.store(target, total.to(out.dtype.element_ty), live[:, None] & wanted[None, :])


def linear(x: Tensor, weights: WeightMatrix) -> Tensor:
    if weights.coding is None:
        return functional.linear(x, weights.values, weights.bias)
    out = x.new_empty(len(x), len(weights.values))
    rows = SHORT_ROWS if len(x) <= 2 * SHORT_ROWS else TALL_ROWS
    _launch(x, out, weights, rows, triton.cdiv(len(x), rows))
    return out


def grouped_linear(
    x: Tensor, weights: WeightMatrix, grouping: Grouping, gains: Tensor | None = None
) -> Tensor:
    """Multiplies each row by its expert's weights, and any gain. x has a row per token, or per row
    of the result. The launch depends on shapes alone: it has as many tiles as any choices need.
    """
    out = x.new_empty(grouping.rows, len(weights.values) // grouping.experts)
    rows = SHORT_ROWS if grouping.typical_count <= SHORT_ROWS else TALL_ROWS
    tiles = min(grouping.rows, grouping.rows // rows + grouping.experts)
    _launch(x, out, weights, rows, tiles, grouping, gains)
    return out


def _launch(
    x: Tensor,
    out: Tensor,
    weights: WeightMatrix,
    rows: int,
    tiles: int,
    grouping: Grouping | None = None,
    gains: Tensor | None = None,
) -> None:
    if not tiles:
        return
    # With few rows the time goes to reading weights: narrow tiles make more programs, and deep ones
    # keep more bytes in flight. Both shapes fit the 64 KiB of shared memory that an MI300 has.
    if rows == SHORT_ROWS:
        columns, depth_bytes = 32, 512 if weights.coding else 256
    else:
        columns, depth_bytes = 256 // x.element_size(), 128
    groups = 1 if weights.scales is None else weights.scales.shape[1]
    _multiply[tiles, triton.cdiv(out.shape[1], columns)](
        *(x.contiguous(), out, weights.values, weights.bias, weights.scales, weights.minimums),
        *((grouping.members, grouping.counts) if grouping else (None, None)),
        *(gains, grouping.members.shape[1] if grouping else len(x)),
        INPUTS=weights.inputs,
        OUTPUTS=out.shape[1],
        CODING=weights.coding.value if weights.coding else "",
        PACKED=weights.inputs // weights.values.shape[1],
        GROUP=weights.inputs // groups,
        EXPERTS=len(grouping.counts) if grouping else 0,
        FAN_OUT=len(out) // len(x),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth_bytes // x.element_size(),
        num_warps=4,
        num_stages=3,
    )
