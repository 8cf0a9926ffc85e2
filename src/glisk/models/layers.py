"""The parts of a decoder's layer: attention or DeltaNet, and an MLP."""

from collections.abc import Sequence

import numpy as np

from glisk.backends.ops import DeltaShape, DeltaSource, Handle, Ops, Tensor
from glisk.models.config import DecoderConfig
from glisk.models.loader import Loader


def rms_norm(load: Loader, c: DecoderConfig, name: str | None, width: int = 0) -> Handle | None:
    if name is None:
        return None
    return load.norm(name, width or c.width, c.eps, layer_norm=False, offset=c.norm_offset)


def _add(ops: Ops, x: Tensor, source: Tensor, weights: Handle, norm: Handle | None) -> None:
    if norm is None:
        ops.linear(source, weights, add_to=x)
    else:
        ops.norm(ops.linear(source, weights), norm, add_to=x)


class Attention:
    def __init__(self, layer: Loader, c: DecoderConfig) -> None:
        self.ops, self._config, load = layer.ops, c, layer.under("self_attn")
        queries, keys = c.heads * c.head_size, c.kv_heads * c.head_size
        parts = {"q_proj": queries << c.attention_gate, "k_proj": keys, "v_proj": keys}
        weights, biases = load.parts(parts, c.width, bias=c.qkv_bias)
        if c.attention_gate:  # The gates move to the end.
            for stored in filter(None, (weights, biases)):
                stored[0], gates = stored[0].alternating(c.head_size)
                stored.append(gates)
        self._qkv = load.layer("qkv", weights, biases, activation_bits=c.activation_bits.qkv)
        self._qkv_width = queries + 2 * keys
        self._out = load.linear(
            {"o_proj": c.width}, queries, bias=c.out_bias, activation_bits=c.activation_bits.out
        )
        self._head_norms = [rms_norm(load, c, name, c.head_size) for name in c.norms.heads or ()]
        self._norm = rms_norm(layer, c, "input_layernorm")
        self._out_norm = rms_norm(layer, c, c.norms.after_attention)
        self.cache: Handle = None

    def allocate(self, blocks: int, states: int) -> None:
        self.cache = self.ops.kv_cache(self._config.kv_heads, self._config.head_size, blocks)

    def project_and_cache(self, x: Tensor, plan: Handle, rotation: Handle) -> Tensor:
        """Caches the keys and values of x, and returns what `attend_and_add` needs of each row."""
        projected = self.ops.linear(x, self._qkv, norm=self._norm)
        self.ops.store_kv(
            projected[:, : self._qkv_width], self.cache, plan, rotation, *self._head_norms
        )
        return projected

    def attend_and_add(self, x: Tensor, projected: Tensor, plan: Handle) -> None:
        ops, c = self.ops, self._config
        seen = ops.attend(projected[:, : self._qkv_width], self.cache, plan, c.attention_scale)
        if c.attention_gate:
            ops.gate(seen, projected[:, self._qkv_width :])
        _add(ops, x, seen, self._out, self._out_norm)


class DeltaNet:
    """It has `Attention`'s methods."""

    def __init__(self, layer: Loader, c: DecoderConfig, shape: DeltaShape) -> None:
        self.ops, self._shape, load = layer.ops, shape, layer.under("linear_attn")
        heads, values = shape.value_heads, shape.value_heads * shape.value_size
        parts = {"qkv": shape.channels, "z": values, "b": heads, "a": heads}
        self._in = load.linear(
            {f"in_proj_{n}": rows for n, rows in parts.items()}, c.width, bias=False
        )
        self._out = load.linear({"out_proj": c.width}, values, bias=False)
        self._norm = rms_norm(layer, c, "input_layernorm")
        taps = load.take("conv1d.weight", shape.channels, 1, shape.taps).floats()
        source = DeltaSource(
            shape,
            np.ascontiguousarray(taps[:, 0].T),
            np.exp(load.take("A_log", heads).floats()),
            load.take("dt_bias", heads).floats(),
            load.norm("norm", shape.value_size, c.eps, layer_norm=False),
        )
        self._layer = self.ops.load_delta(source)
        self.cache: Handle = None

    def allocate(self, blocks: int, states: int) -> None:
        self.cache = self.ops.state_cache(self._shape.state_values, states)

    def project_and_cache(self, x: Tensor, plan: Handle, rotation: Handle) -> Tensor:
        projected = self.ops.linear(x, self._in, norm=self._norm)
        return self.ops.delta_rule(projected, self._layer, self.cache, plan)

    def attend_and_add(self, x: Tensor, recalled: Tensor, plan: Handle) -> None:
        self.ops.linear(recalled, self._out, add_to=x)


class Mlp:
    def __init__(self, load: Loader, c: DecoderConfig, width: int, out_norm: Handle = None) -> None:
        self._ops, self._activation, self._out_norm = load.ops, c.activation, out_norm
        up = {"gate_proj": width, "up_proj": width}
        up = {"gate_up_proj": 2 * width} if load.has("gate_up_proj.weight") else up
        bits, bias = c.activation_bits, c.mlp_bias
        self.up = load.linear(up, c.width, bias=bias, gated=True, activation_bits=bits.up)
        self.down = load.linear({"down_proj": c.width}, width, bias=bias, activation_bits=bits.down)

    def add(self, x: Tensor, norm: Handle, ids: Sequence[int]) -> None:
        hidden = self._ops.linear(x, self.up, norm=norm, activation=self._activation)
        _add(self._ops, x, hidden, self.down, self._out_norm)


class Layer:
    def __init__(self, load: Loader, c: DecoderConfig, index: int) -> None:
        recurrent = c.delta if c.layers[index].rotary is None else None
        self.mixer = DeltaNet(load, c, recurrent) if recurrent else Attention(load, c)
        self._norm, mlp = rms_norm(load, c, c.norms.before_mlp), load.under("mlp")
        mixture = c.mixture(mlp, c, index) if c.mixture else None
        self._mlp = mixture or Mlp(mlp, c, c.mlp_width, rms_norm(load, c, c.norms.after_mlp))

    def attend_and_add(
        self, x: Tensor, remembered: Tensor, plan: Handle, ids: Sequence[int]
    ) -> None:
        self.mixer.attend_and_add(x, remembered, plan)
        self._mlp.add(x, self._norm, ids)
