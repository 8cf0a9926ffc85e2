"""The torch back end's weights: how they are loaded, and the operations that read them."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from glisk.backends.ops import LoraRows
from glisk.backends.sources import (
    Activation,
    ActivationBits,
    DeltaSource,
    EmbeddingSource,
    ExpertsSource,
    LinearSource,
    LoraSource,
)
from glisk.backends.torch import plain
from glisk.backends.torch.handles import (
    LoraPair,
    TorchDeltaLayer,
    TorchExperts,
    TorchLinear,
    TorchNorm,
    TorchScoreTerms,
    WeightMatrix,
)
from glisk.backends.torch.staging import Staging
from glisk.backends.torch.weights import (
    concatenate_weights,
    dequantise,
    upload_codes,
    upload_floats,
)
from glisk.utils.types import Floats, Footprint

# Maximum bytes per weight, with a float16 scale and minimum for 32 4-bit codes, and a float32 scale
# for 128 FP8 codes.
INT4_BYTES = 5 / 8
FLOAT8_BYTES = 33 / 32


@contextlib.contextmanager
def _raising_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError from error


class TorchLayers:
    """The half of `TorchOps` that has weights. Only "triton" `kernels` suit CUDA graphs."""

    description: str  # `finish_loading` adds to these two.
    arithmetic: str

    def __init__(self, device: str, dtype: str, kernels: str) -> None:
        self.device = torch.device(device)
        self.dtype = getattr(torch, dtype)
        self.value_bytes: int = self.dtype.itemsize
        fused = kernels == "triton"
        self.kernels = importlib.import_module("glisk.backends.torch.kernels") if fused else plain
        self.staging = Staging(self.device)
        self._loras: list[tuple[dict[TorchLinear, LoraPair], slice]] = []
        self._matmul_kinds: set[str] = set()  # The kinds in use that torch lacks.
        self.chosen = torch.empty(0, device=self.device)  # The tokens of the last `start_sampling`.

    def weight_bytes(self, footprint: Footprint) -> int:
        floats = footprint.parameters - footprint.four_bit - footprint.float8
        codes = footprint.four_bit * INT4_BYTES + footprint.float8 * FLOAT8_BYTES
        return floats * self.value_bytes + round(codes)

    def begin_loading(self, name: str, stamp: str) -> None:
        pass

    def _floats(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def _matrix(
        self, source: LinearSource | EmbeddingSource, shape: tuple[int, int]
    ) -> WeightMatrix:
        if not (source.coding and source.codes):
            return upload_floats(source.blocks(), shape, self.dtype, self.device)
        self._matmul_kinds.add("weights in 4 bits" if source.coding.bits == 4 else "weights in FP8")
        return upload_codes(source.codes(), source.coding, shape, self.dtype, self.device)

    @_raising_memory_error()
    def load_linear(self, source: LinearSource) -> TorchLinear:
        is_exact = source.activation_bits == ActivationBits.EXACT
        dtype = torch.float32 if is_exact else self.dtype
        parts = []
        for part in source.parts or [source]:
            shape = (2 * part.outputs if part.gated else part.outputs, part.inputs)
            if is_exact:
                matrix = upload_floats(part.blocks(), shape, dtype, self.device)
            else:
                matrix = self._matrix(part, shape)
            bias = None if part.bias is None else self._floats(part.bias).to(dtype)
            parts.append(matrix._replace(bias=bias))
        return TorchLinear(parts, source.gated, dtype)

    def load_norm(
        self, weight: Floats, bias: Floats | None, eps: float, layer_norm: bool
    ) -> TorchNorm:
        offset = None if bias is None else self._floats(bias)
        return TorchNorm(self._floats(weight), offset, eps, layer_norm)

    @_raising_memory_error()
    def load_table(self, source: EmbeddingSource, tied: TorchLinear | None) -> WeightMatrix:
        return tied.parts[0] if tied else self._matrix(source, (source.rows, source.columns))

    def load_delta(self, source: DeltaSource, norm: TorchNorm) -> TorchDeltaLayer:
        kernel, rates, biases = map(self._floats, (source.convolution, source.rates, source.biases))
        shape = source.shape
        return TorchDeltaLayer(shape.key_heads, shape.key_size, kernel, rates, biases, norm)

    @_raising_memory_error()
    def load_experts(self, source: ExpertsSource) -> TorchExperts:
        """Stacks the experts and keeps nothing of `source`, so only one layer is held twice."""
        gate_up, down = (
            concatenate_weights([cast(TorchLinear, layer).parts[0] for layer in layers], self.dtype)
            for layers in zip(*source.mlps, strict=True)
        )
        if self.kernels is not plain:
            self._matmul_kinds.add("grouped experts")
        held = range(source.first, source.first + len(source.mlps))
        biases, gains = map(self._floats, (source.biases, source.gains))
        return TorchExperts(
            gate_up, down, held, source.activation, source.top_k, source.routing, biases, gains
        )

    def load_score_terms(self, sinks: Floats | None, slopes: Floats | None) -> TorchScoreTerms:
        terms = (None if term is None else self._floats(term) for term in (sinks, slopes))
        return TorchScoreTerms(*terms)

    def finish_loading(self) -> None:
        kinds = "".join(f", {name}" for name in sorted(self._matmul_kinds))
        self.description += kinds
        self.arithmetic += kinds

    def load_lora(self, sources: Sequence[LoraSource]) -> dict[TorchLinear, LoraPair]:
        return {
            cast(TorchLinear, layer): LoraPair(*(self._floats(m).to(self.dtype) for m in factors))
            for layer, *factors in sources
        }

    def token_ids(self, ids: Sequence[int]) -> Tensor:
        """Uploads the ids, and replaces any pending ones by the device's sampled tokens."""
        tokens = self.staging.add(ids).device
        if min(ids, default=0) >= 0:
            return tokens
        return torch.where(tokens < 0, self.chosen[(~tokens).clamp(min=0)], tokens)

    def lookup(self, table: WeightMatrix, ids: Sequence[int], scale: float) -> Tensor:
        rows = dequantise(table.rows(self.token_ids(ids)), self.dtype)
        return rows if scale == 1 else rows.mul_(scale)

    def norm(self, x: Tensor, norm: TorchNorm, *, add_to: Tensor | None = None) -> Tensor:
        result: Tensor = self.kernels.norm(x, norm, add_to)
        return result

    def norm_in_place(self, x: Tensor, norm: TorchNorm) -> None:
        x.copy_(self.norm(x, norm))

    def linear(
        self,
        x: Tensor,
        weights: TorchLinear,
        *,
        norm: TorchNorm | None = None,
        activation: Activation = Activation.IDENTITY,
        add_to: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        x = (self.norm(x, norm) if norm else x).to(weights.dtype)
        first, *others = weights.parts
        is_matrix = not (others or first.coding) and first.bias is None
        is_bare = is_matrix and not weights.gated and activation is Activation.IDENTITY
        if is_bare and add_to is not None and not self._loras:
            return add_to.addmm_(x, first.values.T)
        products: list[Tensor] = [self.kernels.linear(x, part) for part in weights.parts]
        y = torch.cat(products, 1) if others else products[0]
        for adapter, rows in self._loras:
            if factors := adapter.get(weights):
                y[rows].addmm_(x[rows] @ factors.down.T, factors.up.T)
        if weights.gated:
            y = self.kernels.act_and_mul(y, activation)
        else:
            y = plain.ACTIVATIONS[activation](y)
        if add_to is not None:
            return add_to.add_(y)
        return y if out is None else out.copy_(y)

    def use_adapters(self, adapted: Sequence[LoraRows]) -> None:
        self._loras = cast("list[tuple[dict[TorchLinear, LoraPair], slice]]", list(adapted))

    def add_experts(self, x: Tensor, logits: Tensor, experts: TorchExperts, add_to: Tensor) -> None:
        self.kernels.add_experts(x, logits, experts, add_to)
