"""A decoder's layer, and its dense MLPs."""

from collections.abc import Sequence
from typing import Any

from glisk.backends.ops import Norm, Ops, Tensor
from glisk.backends.sources import ActivationBits, Linear, MlpWeights, WeightSensitivity
from glisk.checkpoint.stored import StoredTensor
from glisk.models.config import DecoderConfig, EarlierMixers, FeedForward, LayerPlan, RowInputs
from glisk.models.loader import WeightLoader
from glisk.models.shard import UNSHARDED, Shard, unit_rows


def add_projection(
    ops: Ops,
    x: Tensor,
    source: Tensor,
    weights: Linear,
    norm: Norm | None,
    shard: Shard = UNSHARDED,
) -> None:
    """Adds a linear layer's result for `source` to x, after the norm if there is one. If the layer
    is a `shard`'s part, the result is summed over the ranks.
    """
    if norm is not None:
        ops.norm(shard.all_reduce(ops.linear(source, weights)), norm, add_to=x)
        return
    with shard.all_reduce_into(x):
        ops.linear(source, weights, add_to=x)


def gate_up_rows(shard: Shard, stacked: Sequence[StoredTensor], size: int) -> list[StoredTensor]:
    """Returns the shard's rows of the gate and then of the up projection, each `size` high."""
    units = shard.partition(size)
    return shard.rows(stacked, [units, unit_rows(units, 1, size)])


def load_mlp(load: WeightLoader, config: DecoderConfig, intermediate_size: int) -> MlpWeights:
    """Loads this rank's part of a gated MLP. The caller sums its results over the ranks."""
    shard = config.shard
    parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
    if load.has("gate_up_proj.weight"):
        parts = {"gate_up_proj": 2 * intermediate_size}
    bits = ActivationBits.MODERATE
    weights, biases = (
        gate_up_rows(shard, stacked, intermediate_size)
        for stacked in load.parts(parts, config.hidden_size, bias=config.mlp_bias)
    )
    gate_up = load.layer("+".join(parts), weights, biases, gated=True, activation_bits=bits)
    shape = (config.hidden_size, intermediate_size)
    units = shard.partition(intermediate_size)
    down = shard.load_row_parallel(
        load.after_gated(weights), "down_proj", shape, units, bits, bias=config.mlp_bias
    )
    return MlpWeights(gate_up, down)


class Mlp:
    """The default `FeedForward`: a gated MLP."""

    def __init__(self, layer: WeightLoader, config: DecoderConfig) -> None:
        self._ops = layer.ops
        self._shard = config.shard
        self._activation = config.activation
        normed = config.after_norm(layer, config.norms.before_mlp)
        self._input_norm = config.load_norm(layer, config.norms.before_mlp)
        self._weights = load_mlp(normed.under("mlp"), config, config.intermediate_size)
        self._output_norm = config.load_optional_norm(layer, config.norms.after_mlp)

    def result(self, x: Tensor) -> Tensor:
        """Returns what `add` would add."""
        result = self._shard.all_reduce(self._ops.linear(self._hidden(x), self._weights.down))
        return result if self._output_norm is None else self._ops.norm(result, self._output_norm)

    def add(self, x: Tensor, rows: RowInputs) -> None:
        down = self._weights.down
        add_projection(self._ops, x, self._hidden(x), down, self._output_norm, self._shard)

    def _hidden(self, x: Tensor) -> Tensor:
        gate_up = self._weights.gate_up
        return self._ops.linear(x, gate_up, norm=self._input_norm, activation=self._activation)


class PlainMlp:
    """A `FeedForward` of two layers with biases and no gate."""

    def __init__(self, layer: WeightLoader, config: DecoderConfig, index: int) -> None:
        size = config.hidden_size
        inner = config.intermediate_size
        bits = ActivationBits.MODERATE
        self._ops = layer.ops
        self._shard = shard = config.shard
        self._activation = config.activation
        self._norm = config.load_norm(layer, "final_layer_norm")
        units = shard.partition(inner)
        weights, biases = layer.parts({"fc1": inner}, size, bias=True)
        weights, biases = shard.rows(weights, [units]), shard.rows(biases, [units])
        self._up = layer.layer("fc1", weights, biases, activation_bits=bits)
        shape = (size, inner)
        self._down = shard.load_row_parallel(layer, "fc2", shape, units, bits, bias=True)

    def add(self, x: Tensor, rows: RowInputs) -> None:
        hidden = self._ops.linear(x, self._up, norm=self._norm, activation=self._activation)
        add_projection(self._ops, x, hidden, self._down, None, self._shard)


class DecoderLayer:
    def __init__(
        self, load: WeightLoader, config: DecoderConfig, index: int, earlier: EarlierMixers
    ) -> None:
        self.spec = config.layers[index]
        self.mixer = self.spec.load(load, config, earlier)
        if index == len(config.layers) - 1:
            load = load.at_least(WeightSensitivity.HIGH)
        custom = config.load_feed_forward(load, config, index) if config.load_feed_forward else None
        self.feed_forward: FeedForward = custom or Mlp(load, config)

    def attend_and_add(
        self, x: Tensor, projected: Tensor, plan: LayerPlan[Any], rows: RowInputs
    ) -> None:
        """Finishes the layer after the mixer's `project_and_cache`, in place on x."""
        self.mixer.attend_and_add(x, projected, plan)
        self.feed_forward.add(x, rows)
