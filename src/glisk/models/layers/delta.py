"""A decoder's gated DeltaNet layers, which keep one recurrent state in place of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glisk.backends.ops import CacheOps, Ops, StateCache, StatePlan, StateRun, Tensor
from glisk.backends.sources import ActivationBits, DeltaShape, DeltaSource
from glisk.models.config import DecoderConfig, EarlierMixers, LayerPlan, Mixer
from glisk.models.layers.decoder_layer import add_projection
from glisk.models.loader import WeightLoader
from glisk.models.shard import Shard, unit_rows
from glisk.step import CacheKind, Chunk

STATE_VALUE_BYTES = 4  # States are float32 on every back end.


@dataclass(frozen=True)
class DeltaSpec:
    """The `LayerSpec` of a gated DeltaNet layer."""

    shape: DeltaShape
    cache = CacheKind.STATE
    owns_cache = True
    window = None

    def block_bytes(self, caches: CacheOps, shard: Shard) -> int:
        return STATE_VALUE_BYTES * _held_shape(self.shape, shard).state_values

    def load(self, layer: WeightLoader, config: DecoderConfig, earlier: EarlierMixers) -> Mixer:
        return DeltaNet(layer, config, self.shape)

    def plan(self, ops: Ops, chunks: Sequence[Chunk]) -> LayerPlan[StatePlan]:
        runs = []
        for chunk in chunks:
            *earlier, target = chunk.tables[CacheKind.STATE]
            source = earlier[-1] if earlier else None
            runs.append(StateRun(len(chunk.token_ids), source, target))
        return LayerPlan(ops.plan_states(runs))

    def plan_rows(self, ops: Ops, chunks: Sequence[Chunk], rows: Sequence[int]) -> LayerPlan[Any]:
        return self.plan(ops, chunks)  # `attend_and_add` does not read it.


def _held_shape(shape: DeltaShape, shard: Shard) -> DeltaShape:
    """Returns a rank's part of the shape: some key heads, with their value heads."""
    keys, values = (len(shard.heads(count)) for count in (shape.key_heads, shape.value_heads))
    return replace(shape, key_heads=keys, value_heads=values)


def _held_rows(shape: DeltaShape, shard: Shard) -> list[range]:
    """Returns a rank's rows of queries, keys, values, gates, write strengths and time steps."""
    keys = [(shape.key_heads, shape.key_size)] * 2
    values = [(shape.value_heads, size) for size in (shape.value_size, shape.value_size, 1, 1)]
    runs = []
    start = 0
    for heads, size in keys + values:
        runs.append(unit_rows(shard.heads(heads), size, start))
        start += heads * size
    return runs


class DeltaNet:
    """The `Mixer` of a gated DeltaNet layer."""

    cache: StateCache

    def __init__(self, layer: WeightLoader, config: DecoderConfig, shape: DeltaShape) -> None:
        self._ops = layer.ops
        self._shard = shard = config.shard
        self._shape = _held_shape(shape, shard)
        load = layer.under("linear_attn")
        heads = shape.value_heads
        value_size = heads * shape.value_size
        parts = {
            "in_proj_qkv": shape.channels,
            "in_proj_z": value_size,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }
        bits = ActivationBits.MODERATE
        normed = config.after_norm(layer, "input_layernorm").under("linear_attn")
        rows = _held_rows(shape, shard)
        own_heads = shard.heads(heads)
        weights = shard.rows(normed.parts(parts, config.hidden_size, bias=False)[0], rows)
        self._in = normed.layer("+".join(parts), weights, activation_bits=bits)
        inputs = unit_rows(own_heads, shape.value_size)
        size = (config.hidden_size, value_size)
        self._out = shard.load_row_parallel(load, "out_proj", size, inputs, bits, bias=False)
        self._input_norm = config.load_norm(layer, "input_layernorm")
        convolution = load.take("conv1d.weight", shape.channels, 1, shape.kernel_size).floats()
        source = DeltaSource(
            self._shape,
            convolution=np.ascontiguousarray(convolution[np.concatenate(rows[:3]), 0].T),
            rates=np.exp(load.take("A_log", heads).floats()[own_heads]),
            biases=load.take("dt_bias", heads).floats()[own_heads],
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
        add_projection(self._ops, x, projected, self._out, None, self._shard)
