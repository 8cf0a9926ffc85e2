"""Runs a tower's blocks on a few rows at a time, so that it can pause every few milliseconds."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from glisk.backends.ops import (
    ApproximateOps,
    Approximation,
    AttentionLayout,
    AttentionPlan,
    Backend,
    KvCache,
    Ops,
    QueryRun,
    Rotation,
    Tensor,
)
from glisk.models.vision.blocks import Block, BlockConfig

MIN_SLICE_ROWS = 96  # With fewer, reading the weights would dominate.


class PieceRows(NamedTuple):
    """Consecutive rows of one piece of a batch."""

    piece: int
    rows: range


class Slice(NamedTuple):
    """Consecutive rows that go through a block together."""

    x: Tensor
    plan: AttentionPlan
    rotation: Rotation | None = None
    runs: Sequence[PieceRows] = ()  # Whose rows they are, if each sees the whole of its piece.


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


def slice_piece(
    ops: Backend, config: BlockConfig, x: Tensor, seen: int | None = None
) -> list[Slice]:
    """Cuts up a piece that has no rotary. Its rows see the first `seen`, or else all."""
    total = x.shape[0]
    table = range(math.ceil(total / ops.block_size))
    slices = []
    for rows in slice_ranges(ops, config, total):
        count = len(rows)
        layout = AttentionLayout([table], [0] * count, rows, [0] * count, [seen or total] * count)
        runs = [PieceRows(0, rows)] if seen in (None, total) else []
        slices.append(Slice(x[rows.start : rows.stop], ops.plan_attention(layout), runs=runs))
    return slices


def cache_for(ops: Backend, config: BlockConfig, rows: int) -> KvCache:
    """Returns a cache for one piece. Each block overwrites what the one before left in it."""
    return ops.kv_cache(config.heads, config.head_size, math.ceil(rows / ops.block_size))


@dataclass(frozen=True)
class BlockRunner:
    """A tower's block, with the approximations that it takes."""

    ops: Backend
    config: BlockConfig
    block: Block
    approximation: Approximation = Approximation.NONE

    def run(self, slices: Sequence[Slice], cache: KvCache) -> Iterator[int | None]:
        """Runs the block in place on all of a batch's slices. Where it can pause, it yields the
        number of the slice that has just been finished, if one has.
        """
        int8_ops = self._int8_ops(slices)
        projections = []
        for part in slices:
            with self._approximating():
                qkv = self.block.project(part.x)
            norms = self.block.head_norms
            if int8_ops:
                int8_ops.prepare_heads(qkv, self.config.head_size, norms, part.rotation)
            else:
                self.ops.store_kv(qkv, cache, part.plan, part.rotation, *norms)
            projections.append(qkv)
            yield None
        runs = self._quantise(int8_ops, slices, projections) if int8_ops else []
        scale = self.config.attention_scale or self.config.head_size**-0.5
        for number, part in enumerate(slices):
            queries = projections.pop(0)[:, : self.config.hidden_size]
            if int8_ops:
                attended = int8_ops.attend(queries, runs[number], scale)
            else:
                attended = self.ops.attend(queries, cache, part.plan, scale)
            with self._approximating():
                self.block.finish(part.x, attended)
            yield number

    def _int8_ops(self, slices: Sequence[Slice]) -> ApproximateOps | None:
        """Returns the operations for int8 attention, if these slices are to have it."""
        is_allowed = Approximation.INT8_ATTENTION in self.approximation
        return self.ops.approximate if is_allowed and slices[0].runs else None

    def _approximating(self) -> AbstractContextManager[object]:
        approximate = self.ops.approximate
        return approximate.applying(self.approximation) if approximate else nullcontext()

    def _quantise(
        self, ops: ApproximateOps, slices: Sequence[Slice], projections: Sequence[Tensor]
    ) -> list[list[QueryRun]]:
        """Makes a cache for each piece, and returns which of them each slice's queries see."""
        by_piece = defaultdict(list)
        for part, qkv in zip(slices, projections, strict=True):
            start = 0
            for piece, rows in part.runs:
                by_piece[piece].append(qkv[start : start + len(rows)])
                start += len(rows)
        made = ops.quantise_kv(list(by_piece.values()), self.config.heads)
        caches = dict(zip(by_piece, made, strict=True))
        return [
            [QueryRun(caches[run.piece], len(run.rows)) for run in part.runs] for part in slices
        ]


def run_blocks(
    runners: Sequence[BlockRunner], x: Tensor, seen: int | None = None
) -> Generator[None, None, None]:
    """Runs blocks that have no rotary in place on x. Its rows see the first `seen`, or else all."""
    ops = runners[0].ops
    config = runners[0].config
    slices = slice_piece(ops, config, x, seen)
    cache = cache_for(ops, config, x.shape[0])
    for runner in runners:
        for _ in runner.run(slices, cache):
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
