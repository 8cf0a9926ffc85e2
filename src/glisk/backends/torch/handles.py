"""What this back end hands to models, and gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch

from glisk.backends.ops import AttentionLayout, StateRun
from glisk.backends.sources import Activation, Routing
from glisk.backends.torch.staging import StagedArray, Staging
from glisk.utils.floats import QuantFormat

BLOCK_SIZE = 16
RUN_TOKENS = 128  # Attention launches programs for the longest run, so longer ones waste more.


class WeightMatrix(NamedTuple):
    """A matrix [outputs, inputs] with its bias. If it has a `coding`, its values are bytes. Of the
    two nibbles in one, the low one comes first.
    """

    values: torch.Tensor
    bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None  # [outputs, equal groups of inputs], like the minimums.
    minimums: torch.Tensor | None = None
    coding: QuantFormat | None = None

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * (8 // self.coding.bits if self.coding else 1)

    def rows(self, which: slice | torch.Tensor) -> "WeightMatrix":
        bias, scales, minimums = (
            None if part is None else part[which]
            for part in (self.bias, self.scales, self.minimums)
        )
        return WeightMatrix(self.values[which], bias, scales, minimums, self.coding)


@dataclass(frozen=True, eq=False)
class TorchLinear:
    parts: Sequence[WeightMatrix]  # Its outputs, in runs of one coding.
    gated: bool
    dtype: torch.dtype  # Of its input and its result.


class LoraPair(NamedTuple):
    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank]


class TorchNorm(NamedTuple):
    weight: torch.Tensor  # float32, like the bias.
    bias: torch.Tensor | None
    eps: float
    layer_norm: bool


class TorchExperts(NamedTuple):
    """The experts numbered in `held`, each one's rows after the last one's."""

    gate_up: WeightMatrix
    down: WeightMatrix
    held: range
    activation: Activation
    top_k: int
    routing: Routing
    biases: torch.Tensor  # Of all the experts, in float32, like the gains.
    gains: torch.Tensor


class TorchScoreTerms(NamedTuple):
    sinks: torch.Tensor | None = None  # float32, like the slopes.
    slopes: torch.Tensor | None = None


class TorchDeltaLayer(NamedTuple):
    key_heads: int
    key_size: int
    convolution: torch.Tensor  # float32, like the rest.
    rates: torch.Tensor
    biases: torch.Tensor
    norm: TorchNorm


class TorchStatePlan(NamedTuple):
    runs: StagedArray  # [runs, (first token, tokens, source + 1, target)]. Zeros do nothing.


class TorchRotation(NamedTuple):
    positions: StagedArray  # [tokens, axes]
    frequencies: torch.Tensor
    axes: torch.Tensor
    adjacent: bool
    gain: float
    before_norm: bool


class TorchAttentionPlan(NamedTuple):
    """A row of zeros in `key_ranges` and `runs` does nothing, so both may be padded."""

    key_ranges: StagedArray  # [tokens, (slot + 1, offset into table, begin, end)]
    runs: StagedArray  # [runs, (first token, tokens)]: consecutive tokens of one sequence.
    table: StagedArray


def plan_states(runs: Sequence[StateRun], staging: Staging) -> TorchStatePlan:
    firsts = accumulate((run.tokens for run in runs), initial=0)
    rows = [
        (first, run.tokens, 0 if run.source is None else run.source + 1, run.target)
        for first, run in zip(firsts, runs, strict=False)
    ]
    return TorchStatePlan(staging.add(rows))


def plan_attention(layout: AttentionLayout, staging: Staging) -> TorchAttentionPlan:
    offsets = np.array([0, *accumulate(map(len, layout.tables))])
    table = np.fromiter(chain.from_iterable(layout.tables), np.int32, offsets[-1])
    sequences = np.array(layout.sequences, np.intp)
    block, within_block = np.divmod(np.array(layout.token_indices, np.intp), BLOCK_SIZE)
    slots = table[offsets[sequences] + block] * BLOCK_SIZE + within_block
    key_ranges = np.array([slots + 1, offsets[sequences], layout.begins, layout.ends]).T
    starts = np.flatnonzero(np.diff(sequences, prepend=-1)).tolist()
    runs = [
        (first, min(RUN_TOKENS, stop - first))
        for start, stop in zip(starts, [*starts[1:], len(sequences)], strict=False)
        for first in range(start, stop, RUN_TOKENS)
    ]
    return TorchAttentionPlan(
        staging.add(key_ranges), staging.add(np.reshape(runs, (-1, 2))), staging.add(table)
    )
