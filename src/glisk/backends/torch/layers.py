"""The torch back end's weights: how they are loaded, and the operations that read them."""

import importlib
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from glisk.backends.ops import (
    AdaptedRows,
    Floats,
)
from glisk.backends.sources import (
    Activation,
    ActivationBits,
    DeltaSource,
    ExpertsSource,
    LinearSource,
    LowRankSource,
    TableSource,
)
from glisk.backends.torch import plain
from glisk.backends.torch.handles import (
    Delta,
    Experts,
    Linear,
    LowRank,
    Norm,
    ScoreTerms,
)
from glisk.backends.torch.routing import route
from glisk.backends.torch.staging import Staging
from glisk.footprint import Footprint


class TorchLayers:
    """`kernels` is "triton" or "plain". Only the first can be replayed in CUDA graphs."""

    replays_experts = False

    def __init__(self, device: str, dtype: str, kernels: str) -> None:
        self.device = torch.device(device)
        self.dtype = getattr(torch, dtype)
        self.value_bytes: int = self.dtype.itemsize
        fused = kernels == "triton"
        self.kernels = importlib.import_module("glisk.backends.torch.kernels") if fused else plain
        self.staging = Staging(self.device)
        self._adapted: list[tuple[dict[Tensor, LowRank], slice]] = []

    def weight_bytes(self, footprint: Footprint) -> int:
        return footprint.parameters * self.value_bytes

    def begin_loading(self, name: str, stamp: str) -> None:
        pass

    def _matrix(
        self, blocks: Iterable[Floats], rows: int, columns: int, dtype: torch.dtype
    ) -> Tensor:
        try:
            matrix = torch.empty(rows, columns, dtype=dtype, device=self.device)
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        first = 0
        for block in blocks:
            matrix[first : first + len(block)] = torch.from_numpy(block)
            first += len(block)
        return matrix

    def _floats(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def load_linear(self, source: LinearSource) -> Linear:
        dtype = torch.float32 if source.activation_bits == ActivationBits.EXACT else self.dtype
        rows = 2 * source.outputs if source.gated else source.outputs
        weight = self._matrix(source.blocks(), rows, source.inputs, dtype)
        bias = None if source.bias is None else self._floats(source.bias).to(dtype)
        return Linear(weight, bias, source.gated)

    def load_norm(self, weight: Floats, bias: Floats | None, eps: float, layer_norm: bool) -> Norm:
        offset = None if bias is None else self._floats(bias)
        return Norm(self._floats(weight), offset, eps, layer_norm)

    def load_table(self, source: TableSource, tied: Linear | None) -> Tensor:
        if tied:
            return tied.weight
        return self._matrix(source.blocks(), source.rows, source.columns, self.dtype)

    def load_delta(self, source: DeltaSource, norm: Norm) -> Delta:
        taps, rates, biases = map(self._floats, (source.convolution, source.rates, source.biases))
        return Delta(source.shape.key_heads, source.shape.key_size, taps, rates, biases, norm)

    def load_experts(self, source: ExpertsSource) -> Experts:
        return Experts(source, self._floats(source.biases), self._floats(source.gains))

    def load_score_terms(self, sinks: Floats | None, slopes: Floats | None) -> ScoreTerms:
        return ScoreTerms(
            *(None if term is None else self._floats(term) for term in (sinks, slopes))
        )

    def finish_loading(self) -> None:
        pass

    def load_low_ranks(self, sources: Sequence[LowRankSource]) -> dict[Tensor, LowRank]:
        """Returns them by their layers' weights."""
        return {
            cast(Linear, layer).weight: LowRank(*(self._floats(m).to(self.dtype) for m in factors))
            for layer, *factors in sources
        }

    def lookup(self, table: Tensor, ids: Sequence[int], scale: float) -> Tensor:
        rows = table.index_select(0, self.staging.add(ids).device)
        return rows if scale == 1 else rows.mul_(scale)

    def norm(self, x: Tensor, norm: Norm, *, add_to: Tensor | None = None) -> Tensor:
        result: Tensor = self.kernels.norm(x, norm, add_to)
        return result

    def linear(
        self,
        x: Tensor,
        weights: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation = Activation.IDENTITY,
        add_to: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        x = (self.norm(x, norm) if norm else x).to(weights.weight.dtype)
        bare = weights.bias is None and not weights.gated and activation is Activation.IDENTITY
        if bare and add_to is not None and not self._adapted:
            return add_to.addmm_(x, weights.weight.T)
        y = functional.linear(x, weights.weight, weights.bias)
        for adapter, rows in self._adapted:
            if factors := adapter.get(weights.weight):
                y[rows].addmm_(x[rows] @ factors.down.T, factors.up.T)
        y = self.kernels.gate(y, activation) if weights.gated else plain.ACTIVATIONS[activation](y)
        if add_to is not None:
            return add_to.add_(y)
        return y if out is None else out.copy_(y)

    def use_adapters(self, adapted: Sequence[AdaptedRows]) -> None:
        self._adapted = cast("list[tuple[dict[Tensor, LowRank], slice]]", list(adapted))

    def add_experts(self, x: Tensor, logits: Tensor, experts: Experts, add_to: Tensor) -> None:
        source = experts.source
        choices, weights = route(
            logits, experts.biases, experts.gains, source.top_k, source.routing
        )
        choices = choices - source.first
        for number in sorted(set(choices.flatten().tolist()) & set(range(len(source.mlps)))):
            rows, places = torch.where(choices == number)
            gate_up, down = cast("tuple[Linear, Linear]", source.mlps[number])
            factors = weights[rows, places, None]
            before, after = (factors, 1) if source.routing.scales_input else (1, factors)
            hidden = self.linear(x[rows] * before, gate_up, activation=source.activation)
            add_to.index_add_(0, rows, (self.linear(hidden, down) * after).to(add_to.dtype))
