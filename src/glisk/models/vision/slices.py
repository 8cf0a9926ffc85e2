"""Runs a tower's blocks on a few rows at a time, so that it can pause every few milliseconds."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from glisk.backends.ops import (
    AttentionLayout,
    AttentionPlan,
    Backend,
    KvCache,
    Ops,
    Rotation,
    Tensor,
)
from glisk.backends.sources import ActivationBits
from glisk.models.vision.blocks import Block, BlockConfig

MIN_SLICE_ROWS = 96  # With fewer, reading the weights would dominate.


class Slice(NamedTuple):
    """Consecutive rows that go through a block together."""

    x: Tensor
    plan: AttentionPlan
    rotation: Rotation | None = None


def slice_ranges(
    ops: Backend, config: BlockConfig, rows: int, multiple: int = 1, keys: int | None = None
) -> list[range]:
    """Cuts the rows into equal slices that each take a few milliseconds. A row sees up to
    `keys` others, or else all.
    """
    size = config.hidden_size
    operations_per_row = 2 * size * (size + 2 * config.intermediate_size + 2 * (keys or rows))
    longest = max(MIN_SLICE_ROWS, int(ops.slice_operations / operations_per_row))
    step = math.ceil(rows // multiple / math.ceil(rows / longest)) * multiple
    return [range(start, min(rows, start + step)) for start in range(0, rows, step)]


def run_block(
    ops: Backend,
    config: BlockConfig,
    block: Block,
    slices: Sequence[Slice],
    cache: KvCache,
    *,
    sees_all: bool,
) -> Iterator[int | None]:
    """Runs a block in place on all of a piece's slices. Where it can pause, it yields the number of
    the slice that has just been finished, if one has.
    """
    queries = []
    for part in slices:
        qkv = block.project(part.x)
        ops.store_kv(qkv, cache, part.plan, part.rotation, *block.head_norms)
        queries.append(qkv[:, : config.hidden_size])
        yield None
    if sees_all and config.activation_bits.attention <= ActivationBits.MODERATE:
        cache = ops.quantise_kv(cache, sum(part.x.shape[0] for part in slices))
    scale = config.attention_scale or config.head_size**-0.5
    for number, part in enumerate(slices):
        block.finish(part.x, ops.attend(queries.pop(0), cache, part.plan, scale))
        yield number


def run_blocks(
    ops: Backend, config: BlockConfig, blocks: Sequence[Block], x: Tensor, seen: int | None = None
) -> Generator[None, None, None]:
    """Runs blocks that have no rotary in place on x. Its rows see the first `seen`, or else all."""
    total = x.shape[0]
    table = range(math.ceil(total / ops.block_size))
    slices = []
    for rows in slice_ranges(ops, config, total):
        count = len(rows)
        layout = AttentionLayout([table], [0] * count, rows, [0] * count, [seen or total] * count)
        slices.append(Slice(x[rows.start : rows.stop], ops.plan_attention(layout)))
    # Each block overwrites the keys and values of the one before.
    cache = ops.kv_cache(config.heads, config.head_size, len(table))
    for block in blocks:
        for _ in run_block(ops, config, block, slices, cache, sees_all=seen in (None, total)):
            ops.end_slice()
            yield


def embed_in_slices(
    ops: Ops, tokens: int, width: int, embed: Callable[[slice], Tensor], step: int = MIN_SLICE_ROWS
) -> Generator[None, None, Tensor]:
    """Fills [tokens, width] from `embed`, and pauses after every `step` tokens."""
    out = ops.empty(tokens, width)
    for start in range(0, tokens, step):
        rows = slice(start, min(start + step, tokens))
        ops.assign(out[rows], embed(rows))
        ops.end_slice()
        yield
    return out
