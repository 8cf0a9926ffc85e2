"""Paged attention for prefill, decode and towers alike: each query sees one interval of keys.

A row is one query head of one token. A program takes a tile of rows that share a sequence and a KV
head, and walks only from their first visible key to their last. So it skips what lies before a
sliding window or outside a tower's window, and passes the diagonal for a bidirectional range.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from glisk.backends.torch.handles import BLOCK_SIZE, TorchAttentionPlan, TorchScoreTerms

MAX_SPLITS = 32
INTERPRETED_MULTIPROCESSORS = 4


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < float("inf"), x, tl.zeros_like(x))


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    key_ranges: tl.tensor,
    runs: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LATENT: tl.constexpr,
) -> None:
    """Flash attention for one tile of rows. A head is MAIN channels and then REST, both powers of
    two, so 72 is padded to 80, not 128. A masked value gets a weight of zero, so it has to be
    finite. `store_kv` ensures that, except in a LATENT cache, whose keys are its values.
    """
    run = tl.program_id(1)
    head = tl.program_id(2) // splits
    split = tl.program_id(2) % splits
    first = tl.load(runs + 2 * run)
    count = tl.load(runs + 2 * run + 1)
    if tl.program_id(0) * ROWS >= count * GROUP:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < count * GROUP
    token = (first + row // GROUP).to(tl.int64)
    query_head = head * GROUP + row % GROUP
    pages = table + tl.load(key_ranges + 4 * first + 1)
    begins = tl.load(key_ranges + 4 * token + 2, live, 2147483647)
    ends = tl.load(key_ranges + 4 * token + 3, live, 0)
    low = tl.min(begins)
    high = tl.max(ends)
    if log_totals is not None:
        share = tl.cdiv(high - low, splits * KEYS) * KEYS
        low += split * share
        high = tl.minimum(high, low + share)

    source = (queries + token * stride + query_head * SIZE)[:, None]
    main = tl.arange(0, MAIN)[None, :]
    query = tl.load(source + main, live[:, None] & (main < SIZE), 0.0)
    acc = tl.zeros((ROWS, MAIN), tl.float32)
    if REST > 0:
        rest = MAIN + tl.arange(0, REST)[None, :]
        query_rest = tl.load(source + rest, live[:, None] & (rest < SIZE), 0.0)
        acc_rest = tl.zeros((ROWS, REST), tl.float32)
    row_max = tl.full((ROWS,), -1e30, tl.float32)  # Finite, for rows that see none of a tile.
    total = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # The first split begins with it.
        row_max = tl.where(split == 0, tl.load(sinks + query_head) * 1.4426950409, row_max)
        total = tl.where(split == 0, 1.0, total)
    for start in range(low, high, KEYS):
        key = start + tl.arange(0, KEYS)
        slot = tl.load(pages + key // PAGE, key < high, 0).to(tl.int64) * PAGE + key % PAGE
        offset = ((slot * KV_HEADS + head) * SIZE)[:, None]
        in_range = (key < high)[:, None]
        tile = tl.load(keys + offset + main, in_range & (main < SIZE), 0.0)
        scores = tl.dot(query, tl.trans(tile), input_precision="ieee")
        if REST > 0:
            tile_rest = tl.load(keys + offset + rest, in_range & (rest < SIZE), 0.0)
            scores = tl.dot(query_rest, tl.trans(tile_rest), scores, input_precision="ieee")
        scores *= scale
        if slopes is not None:
            scores += tl.load(slopes + query_head)[:, None] * (key[None, :] + 1 - ends[:, None])
        visible = (begins[:, None] <= key[None, :]) & (key[None, :] < ends[:, None])
        scores = tl.where(visible, scores * 1.4426950409, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        row_max = new_max
        total = total * alpha + tl.sum(weights, 1)
        if LATENT:
            tile = _finite(tile)
        else:
            tile = tl.load(values + offset + main, in_range & (main < SIZE), 0.0)
        rounded = weights.to(tile.dtype)
        acc = tl.dot(rounded, tile, acc * alpha[:, None], input_precision="ieee")
        if REST > 0:
            if LATENT:
                tile_rest = _finite(tile_rest)
            else:
                tile_rest = tl.load(values + offset + rest, in_range & (rest < SIZE), 0.0)
            acc_rest *= alpha[:, None]
            acc_rest = tl.dot(rounded, tile_rest, acc_rest, input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    index = (token * KV_HEADS * GROUP + query_head) * splits + split
    target = (out + index * SIZE)[:, None]
    tl.store(target + main, acc / total[:, None], live[:, None] & (main < SIZE))
    if REST > 0:
        tl.store(target + rest, acc_rest / total[:, None], live[:, None] & (rest < SIZE))
    if log_totals is not None:
        tl.store(log_totals + index, row_max + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _reduce(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    channel = tl.arange(0, PADDED)
    used = tl.arange(0, SPLITS_BLOCK) < splits
    index = row * splits + tl.arange(0, SPLITS_BLOCK)
    logs = tl.load(log_totals + index, used, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = used[:, None] & (channel < SIZE)[None, :]
    acc = tl.load(parts + index[:, None] * SIZE + channel[None, :], inside, 0.0)
    result = tl.sum(acc * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * SIZE + channel, result.to(out.dtype.element_ty), channel < SIZE)


@functools.cache
def busy_programs(device: torch.device) -> int:
    """Returns two programs for each multiprocessor. An H100 has 132, and an MI300X has 304."""
    if device.type != "cuda":
        return 2 * INTERPRETED_MULTIPROCESSORS
    return 2 * int(torch.cuda.get_device_properties(device).multi_processor_count)


def splits_for(runs: int, heads: int, device: torch.device) -> int:
    """Returns how many programs share a sequence's keys, so that a few decoding sequences keep the
    card busy. It depends on no length, so a CUDA graph stays right as sequences grow.
    """
    return min(max(1, busy_programs(device) // (runs * heads)), MAX_SPLITS)


def attend(
    queries: Tensor, cache: Tensor, plan: TorchAttentionPlan, scale: float, terms: TorchScoreTerms
) -> Tensor:
    heads, size = cache.shape[3:]
    query_heads = queries.shape[1] // size
    runs = len(plan.runs.device)
    out = queries.new_empty(len(queries), query_heads * size)
    if not runs:
        return out
    max_run = int(plan.runs.host[:, 1].max())
    parts = out
    log_totals = None
    splits = splits_for(runs, heads, queries.device) if max_run == 1 else 1
    if splits > 1:
        parts = queries.new_empty(len(queries), query_heads, splits, size, dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:3])
    main = max(16, 1 << int(math.log2(size)))
    # Queries and two stages of keys and values have to fit the 99 KiB of shared memory that the
    # smallest GPUs since Ampere give a program. A latent head in float32 has room for one stage.
    row_bytes = size * queries.element_size()
    height = max_run * query_heads // heads
    rows = 16 if height <= 16 or row_bytes > 512 else 128 if row_bytes <= 160 else 64
    _attend[triton.cdiv(height, rows), runs, heads * splits](
        *(queries, cache[0], cache[-1], parts, log_totals),
        *(plan.key_ranges.device, plan.runs.device, plan.table.device),
        *(terms.sinks, terms.slopes, queries.stride(0), scale, splits),
        KV_HEADS=heads,
        GROUP=query_heads // heads,
        SIZE=size,
        MAIN=main,
        REST=max(16, triton.next_power_of_2(size - main)) if size > main else 0,
        PAGE=BLOCK_SIZE,
        ROWS=rows,
        KEYS=64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16,
        LATENT=len(cache) == 1,
        num_warps=8 if rows * size > 8192 else 4,
        num_stages=2 if row_bytes <= 2048 else 1,
    )
    if splits > 1:
        _reduce[(len(queries) * query_heads,)](
            *(parts, log_totals, out, splits),
            SIZE=size,
            PADDED=triton.next_power_of_2(size),
            SPLITS_BLOCK=MAX_SPLITS,
        )
    return out
