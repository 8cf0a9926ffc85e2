"""Gated DeltaNet: a short causal convolution, and then the recurrence, a token at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from glisk.backends.torch.handles import TorchDeltaLayer, TorchStatePlan
from glisk.backends.torch.kernels.rows import norm

BLOCK_TOKENS = 16
BLOCK_CHANNELS = 128
STATE_COLUMNS = 32  # By 128 rows, that is 32 registers a thread.


@triton.jit
def _convolve(
    x: tl.tensor,
    mixed: tl.tensor,
    weights: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    stride: tl.tensor,
    state_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    run = runs + 4 * tl.program_id(1)
    first = tl.load(run).to(tl.int64)
    count = tl.load(run + 1)
    if tl.program_id(0) * TOKENS >= count:
        return
    source = tl.load(run + 2).to(tl.int64) - 1
    target = tl.load(run + 3).to(tl.int64)
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    channel = (tl.program_id(2) * WIDTH + tl.arange(0, WIDTH))[None, :]
    inside = (token < count) & (channel < CHANNELS)
    history = states + source * state_stride + (KERNEL_SIZE - 1) * CHANNELS + channel
    total = tl.zeros((TOKENS, WIDTH), tl.float32)
    for tap in tl.static_range(KERNEL_SIZE):
        at = token + (tap + 1 - KERNEL_SIZE)
        value = tl.load(x + (first + at) * stride + channel, inside & (at >= 0), 0.0).to(tl.float32)
        value += tl.load(history + at * CHANNELS, inside & (at < 0) & (source >= 0), 0.0)
        total += value * tl.load(weights + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        if tap > 0:  # What the last token read is the next run's history.
            kept = states + target * state_stride + (tap - 1) * CHANNELS + channel + 0 * token
            tl.store(kept, value, inside & (token == count - 1))
    tl.store(mixed + (first + token) * CHANNELS + channel, total * tl.sigmoid(total), inside)


@triton.jit
def _recur(
    x: tl.tensor,
    mixed: tl.tensor,
    out: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    stride: tl.tensor,
    state_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * SIZE
    run = runs + 4 * tl.program_id(0)
    head = tl.program_id(1)
    first = tl.load(run)
    count = tl.load(run + 1)
    if count == 0:
        return
    source = tl.load(run + 2).to(tl.int64) - 1
    target = tl.load(run + 3).to(tl.int64)
    row = tl.arange(0, ROWS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (row < KEY_SIZE)[:, None] & (column < SIZE)[None, :]
    cells = (
        states
        + (KERNEL_SIZE - 1) * CHANNELS
        + (head * KEY_SIZE + row[:, None]) * SIZE
        + column[None, :]
    )
    state = tl.load(cells + source * state_stride, inside & (source >= 0), 0.0)
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)
    for token in range(first, first + count):
        queries = mixed + token * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE + row
        query = tl.load(queries, row < KEY_SIZE, 0.0)
        key = tl.load(queries + KEYS, row < KEY_SIZE, 0.0)
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        value = tl.load(
            mixed + token * CHANNELS + 2 * KEYS + head * SIZE + column, column < SIZE, 0.0
        )
        scalars = x + token * stride + CHANNELS + HEADS * SIZE + head
        dt = tl.load(scalars + HEADS).to(tl.float32) + bias
        softplus = tl.maximum(dt, 0.0) + tl.log(1 + tl.exp(-tl.abs(dt)))
        state *= tl.exp(-rate * softplus)
        change = (value - tl.sum(state * key[:, None], 0)) * tl.sigmoid(
            tl.load(scalars).to(tl.float32)
        )
        state += key[:, None] * change[None, :]
        result = tl.sum(state * query[:, None], 0)
        tl.store(out + (token * HEADS + head) * SIZE + column, result, column < SIZE)
    tl.store(cells + target * state_stride, state, inside)


def delta_rule(x: Tensor, layer: TorchDeltaLayer, states: Tensor, plan: TorchStatePlan) -> Tensor:
    kernel_size, channels = layer.convolution.shape
    heads = len(layer.rates)
    size = len(layer.norm.weight)
    runs = plan.runs.device
    max_run = int(plan.runs.host[:, 1].max())
    mixed = x.new_empty(len(x), channels, dtype=torch.float32)
    out = mixed.new_empty(len(x) * heads, size)
    strides = (x.stride(0), states.stride(0))
    grid = triton.cdiv(max_run, BLOCK_TOKENS), len(runs), triton.cdiv(channels, BLOCK_CHANNELS)
    _convolve[grid](
        *(x, mixed, layer.convolution, states, runs, *strides),
        CHANNELS=channels,
        KERNEL_SIZE=kernel_size,
        TOKENS=BLOCK_TOKENS,
        WIDTH=BLOCK_CHANNELS,
    )
    _recur[len(runs), heads, triton.cdiv(size, STATE_COLUMNS)](
        *(x, mixed, out, layer.rates, layer.biases, states, runs, *strides),
        KEY_HEADS=layer.key_heads,
        HEADS=heads,
        KEY_SIZE=layer.key_size,
        SIZE=size,
        KERNEL_SIZE=kernel_size,
        ROWS=triton.next_power_of_2(layer.key_size),
        COLUMNS=STATE_COLUMNS,
    )
    gates = functional.silu(x[:, channels : channels + heads * size].float())
    return (norm(out, layer.norm, None).view(gates.shape) * gates).to(x.dtype)
