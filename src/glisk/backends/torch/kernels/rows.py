"""Kernels that treat each row alone: a norm with its residual, and a gated activation."""

import triton
import triton.language as tl
from torch import Tensor

from glisk.backends.sources import Activation
from glisk.backends.torch.handles import TorchNorm

GATE_COLUMNS = 1024


@triton.jit
def _norm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTRED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED)
    inside = column < WIDTH
    y = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if CENTRED:
        y = tl.where(inside, y - tl.sum(y) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * tl.load(weight + column, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + column, inside, 0.0)
    target = out + row * out_stride + column
    if ADD:
        y += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, y.to(out.dtype.element_ty), inside)


def norm(x: Tensor, params: TorchNorm, add_to: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape) if add_to is None else add_to
    padded = triton.next_power_of_2(x.shape[1])
    _norm[(len(x),)](
        *(x, out, params.weight, params.bias, x.stride(0), out.stride(0), params.eps),
        WIDTH=x.shape[1],
        PADDED=padded,
        CENTRED=params.layer_norm,
        ADD=add_to is not None,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return out


@triton.jit
def _act_and_mul(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    y = tl.load(x + 2 * row * WIDTH + column, inside, 0.0).to(tl.float32)
    if KIND == "silu":
        y *= tl.sigmoid(y)
    elif KIND == "quick_gelu":
        y *= tl.sigmoid(1.702 * y)
    elif KIND == "gelu_pytorch_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u.
        y *= tl.sigmoid(1.5957691216 * (y + 0.044715 * y * y * y))
    elif KIND == "tanh":
        y = 2 * tl.sigmoid(2 * y) - 1
    elif KIND == "gelu":
        y *= 0.5 + 0.5 * tl.erf(0.7071067812 * y)
    y *= tl.load(x + (2 * row + 1) * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, y.to(out.dtype.element_ty), inside)


def act_and_mul(x: Tensor, activation: Activation) -> Tensor:
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    _act_and_mul[len(x), triton.cdiv(width, GATE_COLUMNS)](
        x.contiguous(), out, WIDTH=width, COLUMNS=GATE_COLUMNS, KIND=activation.value
    )
    return out
