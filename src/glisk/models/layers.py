"""A decoder's layer, and its dense MLPs."""

from collections.abc import Mapping
from typing import Any

from glisk.backends.ops import Norm, Ops, Tensor
from glisk.backends.sources import Linear, MlpWeights
from glisk.models.config import DecoderConfig, FeedForward, LayerPlan, LayerSpec, Mixer, Rows
from glisk.models.loader import Loader


def add_projection(ops: Ops, x: Tensor, source: Tensor, weights: Linear, norm: Norm | None) -> None:
    """Adds a linear layer's result for `source` to x, after the norm if there is one."""
    if norm is None:
        ops.linear(source, weights, add_to=x)
    else:
        ops.norm(ops.linear(source, weights), norm, add_to=x)


def load_mlp(load: Loader, config: DecoderConfig, intermediate_size: int) -> MlpWeights:
    parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
    if load.has("gate_up_proj.weight"):
        parts = {"gate_up_proj": 2 * intermediate_size}
    bits = config.activation_bits
    gate_up = load.linear(
        parts, config.hidden_size, bias=config.mlp_bias, gated=True, activation_bits=bits.up
    )
    down = load.without_gains().linear(
        {"down_proj": config.hidden_size},
        intermediate_size,
        bias=config.mlp_bias,
        activation_bits=bits.down,
    )
    return MlpWeights(gate_up, down)


class Mlp:
    """A `FeedForward`."""

    is_replayable = True

    def __init__(self, layer: Loader, config: DecoderConfig) -> None:
        self._ops = layer.ops
        self._activation = config.activation
        normed = config.after_norm(layer, config.norms.before_mlp)
        self._input_norm = config.load_norm(layer, config.norms.before_mlp)
        self._weights = load_mlp(normed.under("mlp"), config, config.intermediate_size)
        self._output_norm = config.load_optional_norm(layer, config.norms.after_mlp)

    def result(self, x: Tensor) -> Tensor:
        """Returns what `add` would add."""
        result = self._ops.linear(self._hidden(x), self._weights.down)
        return result if self._output_norm is None else self._ops.norm(result, self._output_norm)

    def add(self, x: Tensor, rows: Rows) -> None:
        add_projection(self._ops, x, self._hidden(x), self._weights.down, self._output_norm)

    def _hidden(self, x: Tensor) -> Tensor:
        gate_up = self._weights.gate_up
        return self._ops.linear(x, gate_up, norm=self._input_norm, activation=self._activation)


class PlainMlp:
    """A `FeedForward` without a gate."""

    is_replayable = True

    def __init__(self, layer: Loader, config: DecoderConfig, index: int) -> None:
        size = config.hidden_size
        inner = config.intermediate_size
        bits = config.activation_bits
        self._ops = layer.ops
        self._activation = config.activation
        self._norm = config.load_norm(layer, "final_layer_norm")
        self._up = layer.linear({"fc1": inner}, size, bias=True, activation_bits=bits.up)
        self._down = layer.linear({"fc2": size}, inner, bias=True, activation_bits=bits.down)

    def add(self, x: Tensor, rows: Rows) -> None:
        hidden = self._ops.linear(x, self._up, norm=self._norm, activation=self._activation)
        self._ops.linear(hidden, self._down, add_to=x)


class Layer:
    def __init__(
        self, load: Loader, config: DecoderConfig, index: int, earlier: Mapping[LayerSpec, Mixer]
    ) -> None:
        self.spec = config.layers[index]
        self.mixer = self.spec.load(load, config, earlier)
        own = config.load_feed_forward(load, config, index)
        self.feed_forward: FeedForward = own or Mlp(load, config)

    def attend_and_add(
        self, x: Tensor, projected: Tensor, plan: LayerPlan[Any], rows: Rows
    ) -> None:
        """Finishes the layer after the mixer's `project_and_cache`, in place on x."""
        self.mixer.attend_and_add(x, projected, plan)
        self.feed_forward.add(x, rows)
