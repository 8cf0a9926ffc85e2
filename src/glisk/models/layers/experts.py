"""A decoder's mixtures of experts."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from glisk.backends.ops import Experts, Norm, Ops, Tensor
from glisk.backends.sources import ActivationBits, ExpertsSource, Linear, MlpWeights, Routing
from glisk.checkpoint.stored import StoredTensor
from glisk.models.config import DecoderConfig, RowInputs
from glisk.models.layers.decoder_layer import gate_up_rows, load_mlp
from glisk.models.loader import WeightLoader
from glisk.models.shard import UNSHARDED
from glisk.utils.types import Floats

SOFTMAX = Routing()


def load_router(load: WeightLoader, name: str, count: int, config: DecoderConfig) -> Linear:
    """Loads a router. It stays in float32, because a small error would choose another expert."""
    load = load.unadapted()
    bits = ActivationBits.EXACT
    return load.linear({name: count}, config.hidden_size, bias=False, activation_bits=bits)


def load_experts(
    load: WeightLoader,
    config: DecoderConfig,
    intermediate_size: int,
    numbers: range,
    top_k: int,
    *,
    biases: Floats | float = 0,
    gains: Floats | float = 1,
    routing: Routing = SOFTMAX,
) -> Experts:
    """Loads this rank's part of the experts that have these `numbers`. They may be stored as
    separate MLPs, or stacked. `biases` affect only the choice of experts, and `gains` multiply
    their weights.
    """
    load = load.unadapted()
    held = range(len(numbers))
    if config.shard.expert_parallel:
        held = config.shard.partition(len(numbers))
        config = replace(config, shard=UNSHARDED)
    if load.has("experts.down_proj"):
        mlps = _load_stacked(load, config, intermediate_size, len(numbers), held)
    else:
        own = numbers[held.start : held.stop]
        mlps = [load_mlp(load.under(f"experts.{i}"), config, intermediate_size) for i in own]
        for other in set(numbers).difference(own):
            load.skip(f"experts.{other}.")
    zeros = np.zeros(len(numbers), np.float32)
    source = ExpertsSource(
        mlps, config.activation, top_k, zeros + biases, zeros + gains, routing, held.start
    )
    return load.ops.load_experts(source)


def _load_stacked(
    load: WeightLoader, config: DecoderConfig, size: int, count: int, held: range
) -> list[MlpWeights]:
    shapes = {"experts.gate_up_proj": (2 * size, config.hidden_size)}
    if load.has("experts.up_proj"):
        shapes = dict.fromkeys(["experts.gate_proj", "experts.up_proj"], (size, config.hidden_size))
    shapes["experts.down_proj"] = (config.hidden_size, size)
    # Qwen3-VL is published as [experts, inputs, outputs]; transformers 5 saves the transpose.
    transposed = any(load.shape(name)[1:] != shape for name, shape in shapes.items())
    if transposed:
        shapes = {name: shape[::-1] for name, shape in shapes.items()}
    stacks = [load.take(name, count, *shape) for name, shape in shapes.items()]
    bits = ActivationBits.MODERATE
    units = config.shard.partition(size)

    def mlp(index: int, *matrices: StoredTensor) -> MlpWeights:
        gate_up = gate_up_rows(config.shard, matrices[:-1], size)
        down = matrices[-1].column_range(units.start, units.stop)
        return MlpWeights(
            load.layer(f"{index}.up", gate_up, gated=True, activation_bits=bits),
            load.after_gated(gate_up).layer(f"{index}.down", [down], activation_bits=bits),
        )

    return [mlp(i, *(stack.matrix(i, transposed) for stack in stacks)) for i in held]


@dataclass(frozen=True)
class SharedExpert:
    """An MLP for all tokens. The sigmoid of any `gate`'s one output multiplies its result."""

    weights: MlpWeights
    gate: Linear | None = None

    def add(self, ops: Ops, config: DecoderConfig, normed: Tensor, x: Tensor) -> None:
        hidden = ops.linear(normed, self.weights.gate_up, activation=config.activation)
        if self.gate:
            ops.gate(hidden, ops.linear(normed, self.gate))
        ops.linear(hidden, self.weights.down, add_to=x)


@dataclass(frozen=True)
class MoE:
    """A `FeedForward` that is a mixture of experts, with an optional shared expert."""

    ops: Ops
    config: DecoderConfig
    norm: Norm
    router: Linear
    experts: Experts
    shared: SharedExpert | None = None

    def add(self, x: Tensor, rows: RowInputs) -> None:
        normed = self.ops.norm(x, self.norm)
        logits = self.ops.linear(normed, self.router)
        with self.config.shard.all_reduce_into(x):
            self.ops.add_experts(normed, logits, self.experts, x)
            if self.shared:
                self.shared.add(self.ops, self.config, normed, x)


class MoENames(NamedTuple):
    """What a family calls the parts of its `mlp` module."""

    router: str = "gate"
    router_bias: str | None = None
    shared: str = "shared_expert"
    shared_gate: str | None = None


def load_moe(
    layer: WeightLoader,
    config: DecoderConfig,
    names: MoENames,
    *,
    count: int,
    size: int,
    top_k: int,
    shared_size: int | None,
    routing: Routing = SOFTMAX,
    gain: float = 1,
) -> MoE:
    """Loads a layer's norm, router, `count` experts of intermediate `size`, and any shared one."""
    load = config.after_norm(layer, config.norms.before_mlp).under("mlp")
    biases = load.take(names.router_bias, count).floats() if names.router_bias else 0
    experts = load_experts(
        load, config, size, range(count), top_k, biases=biases, gains=gain, routing=routing
    )
    shared = None
    if shared_size:
        gate = load_router(load, names.shared_gate, 1, config) if names.shared_gate else None
        shared = SharedExpert(load_mlp(load.under(names.shared), config, shared_size), gate)
    norm = config.load_norm(layer, config.norms.before_mlp)
    router = load_router(load, names.router, count, config)
    return MoE(load.ops, config, norm, router, experts, shared)
