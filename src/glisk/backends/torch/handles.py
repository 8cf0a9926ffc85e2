"""The torch back end's weights and plans, which models hold as opaque handles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from glisk.backends.sources import Activation, Routing
from glisk.backends.torch.staging import StagedArray
from glisk.utils.floats import QuantFormat

BLOCK_SIZE = 16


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
    """The experts numbered in `held`, with their weights stacked by rows."""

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
    """Attention metadata for a step. Rows of zeros do nothing, so the first two may be padded."""

    key_ranges: StagedArray  # [tokens, (slot + 1, offset into table, begin, end)]
    runs: StagedArray  # [runs, (first token, tokens)]: consecutive tokens of one sequence.
    table: StagedArray
