"""A decoder's layer, and its dense MLP."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from glisk.backends.ops import Linear, Norm, Ops, Tensor
from glisk.models.config import DecoderConfig, FeedForward, LayerPlan
from glisk.models.loader import Loader


def add_projection(ops: Ops, x: Tensor, source: Tensor, weights: Linear, norm: Norm | None) -> None:
    """Adds a linear layer's result for `source` to x, after the norm if there is one."""
    if norm is None:
        ops.linear(source, weights, add_to=x)
    else:
        ops.norm(ops.linear(source, weights), norm, add_to=x)


class MlpWeights(NamedTuple):
    gate_up: Linear
    down: Linear


def load_mlp(load: Loader, config: DecoderConfig, intermediate_size: int) -> MlpWeights:
    parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
    if load.has("gate_up_proj.weight"):
        parts = {"gate_up_proj": 2 * intermediate_size}
    bits = config.activation_bits
    gate_up = load.linear(
        parts, config.hidden_size, bias=config.mlp_bias, gated=True, activation_bits=bits.up
    )
    down = load.linear(
        {"down_proj": config.hidden_size},
        intermediate_size,
        bias=config.mlp_bias,
        activation_bits=bits.down,
    )
    return MlpWeights(gate_up, down)


class Mlp:
    """A `FeedForward`."""

    def __init__(self, layer: Loader, config: DecoderConfig) -> None:
        self._ops = layer.ops
        self._activation = config.activation
        self._weights = load_mlp(layer.under("mlp"), config, config.intermediate_size)
        self._output_norm = config.load_optional_norm(layer, config.norms.after_mlp)

    def add(self, x: Tensor, norm: Norm, token_ids: Sequence[int]) -> None:
        hidden = self._ops.linear(x, self._weights.gate_up, norm=norm, activation=self._activation)
        add_projection(self._ops, x, hidden, self._weights.down, self._output_norm)


class Layer:
    def __init__(self, load: Loader, config: DecoderConfig, index: int) -> None:
        self.spec = config.layers[index]
        self.mixer = self.spec.load(load, config)
        self._mlp_norm = config.load_norm(load, config.norms.before_mlp)
        moe = config.load_moe(load.under("mlp"), config, index) if config.load_moe else None
        self._mlp: FeedForward = moe or Mlp(load, config)

    def attend_and_add(
        self, x: Tensor, projected: Tensor, plan: LayerPlan[Any], token_ids: Sequence[int]
    ) -> None:
        """Finishes the layer after the mixer's `project_and_cache`, in place on x."""
        self.mixer.attend_and_add(x, projected, plan)
        self._mlp.add(x, self._mlp_norm, token_ids)
