"""A decoder's gated DeltaNet layers, which keep one recurrent state in place of keys and values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from glisk.backends.ops import Caches, Ops, StateCache, StatePlan, StateRun, Tensor
from glisk.backends.sources import DeltaShape, DeltaSource
from glisk.models.config import DecoderConfig, LayerPlan, LayerSpec, Mixer
from glisk.models.loader import Loader
from glisk.step import CacheKind, Chunk

STATE_VALUE_BYTES = 4  # States are float32 on every back end.


@dataclass(frozen=True)
class DeltaSpec:
    """A `LayerSpec`."""

    shape: DeltaShape
    owns_cache = True
    window = None

    @property
    def cache(self) -> CacheKind:
        return CacheKind.STATE

    def block_bytes(self, caches: Caches) -> int:
        return STATE_VALUE_BYTES * self.shape.state_values

    def load(
        self, layer: Loader, config: DecoderConfig, earlier: Mapping[LayerSpec, Mixer]
    ) -> "DeltaNet":
        return DeltaNet(layer, config, self.shape)

    def plan(self, ops: Ops, chunks: Sequence[Chunk]) -> LayerPlan[StatePlan]:
        runs = []
        for chunk in chunks:
            *earlier, target = chunk.tables[CacheKind.STATE]
            source = earlier[-1] if earlier else None
            runs.append(StateRun(len(chunk.token_ids), source, target))
        return LayerPlan(ops.plan_states(runs))

    def plan_rows(
        self, ops: Ops, chunks: Sequence[Chunk], rows: Sequence[int]
    ) -> LayerPlan[StatePlan]:
        return self.plan(ops, chunks)  # `attend_and_add` does not read it.


class DeltaNet:
    """A `Mixer`."""

    cache: StateCache

    def __init__(self, layer: Loader, config: DecoderConfig, shape: DeltaShape) -> None:
        self._ops = layer.ops
        self._shape = shape
        load = layer.under("linear_attn")
        heads = shape.value_heads
        value_size = heads * shape.value_size
        parts = {
            "in_proj_qkv": shape.channels,
            "in_proj_z": value_size,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }
        bits = config.activation_bits
        normed = config.after_norm(layer, "input_layernorm").under("linear_attn")
        self._in = normed.linear(parts, config.hidden_size, bias=False, activation_bits=bits.qkv)
        self._out = load.linear(
            {"out_proj": config.hidden_size}, value_size, bias=False, activation_bits=bits.out
        )
        self._input_norm = config.load_norm(layer, "input_layernorm")
        convolution = load.take("conv1d.weight", shape.channels, 1, shape.taps).floats()
        source = DeltaSource(
            shape,
            convolution=np.ascontiguousarray(convolution[:, 0].T),
            rates=np.exp(load.take("A_log", heads).floats()),
            biases=load.take("dt_bias", heads).floats(),
        )
        head_norm = load.rms_norm("norm", shape.value_size, config.eps)
        self._layer = self._ops.load_delta(source, head_norm)

    def allocate(self, blocks: int) -> None:
        self.cache = self._ops.state_cache(self._shape.state_values, blocks)

    def free(self) -> None:
        del self.cache

    def project_and_cache(self, x: Tensor, plan: LayerPlan[StatePlan]) -> Tensor:
        projected = self._ops.linear(x, self._in, norm=self._input_norm)
        return self._ops.delta_rule(projected, self._layer, self.cache, plan.cache)

    def attend_and_add(self, x: Tensor, projected: Tensor, plan: LayerPlan[StatePlan]) -> None:
        self._ops.linear(projected, self._out, add_to=x)
