"""ERNIE-4.5-VL's experts, of which text has one pool and media another."""

import numpy as np

from glisk.backends.ops import Floats, Tensor
from glisk.backends.sources import ActivationBits, Linear
from glisk.checkpoint.folder import Json
from glisk.models.config import DecoderConfig, RowInputs
from glisk.models.layers.decoder_layer import load_mlp
from glisk.models.layers.experts import SharedExpert, load_experts, load_router, zeros_like
from glisk.models.loader import WeightLoader

ROUTING_BIAS = "moe_statics.e_score_correction_bias"


def _load_routing(
    load: WeightLoader, config: DecoderConfig, count: int
) -> list[tuple[WeightLoader, Linear, Floats]]:
    """Returns each pool's module, router and biases. As published, the pools share a module."""
    if load.has("text_moe.gate.weight"):
        modules = [load.under("text_moe"), load.under("vision_moe")]
        routers = [load_router(module, "gate", count, config) for module in modules]
        biases = [each.take(f"gate.{ROUTING_BIAS}", 1, count).floats()[0] for each in modules]
        return list(zip(modules, routers, biases, strict=True))
    routers = []
    for name in ("gate.weight", "gate.weight_1"):
        weight = load.take(name, config.hidden_size, count).transposed()
        routers.append(load.layer(name, [weight], activation_bits=ActivationBits.EXACT))
    both = load.take(ROUTING_BIAS, 2, count).floats()
    return list(zip([load, load], routers, both, strict=True))


class ModalityMoE:
    """A `FeedForward`. A token's id decides which pool it may choose from."""

    def __init__(self, layer: WeightLoader, config: DecoderConfig, text: Json) -> None:
        self.is_replayable = layer.ops.replays_assign
        self._ops = layer.ops
        self._config = config
        load = config.after_norm(layer, config.norms.before_mlp).under("mlp")
        self._norm = config.load_norm(layer, config.norms.before_mlp)
        count = text["moe_num_experts"]
        sizes = text.get("moe_intermediate_size") or [1536, 512]
        self._pools = []
        for pool, (module, router, biases) in enumerate(_load_routing(load, config, count)):
            numbers = range(pool * count, (pool + 1) * count)
            experts = load_experts(
                module, config, sizes[pool], numbers, text["moe_k"], biases=biases
            )
            self._pools.append((router, experts))
        self._shared = None
        if shared_size := sizes[0] * text["moe_num_shared_experts"]:
            self._shared = SharedExpert(load_mlp(load.under("shared_experts"), config, shared_size))

    def add(self, x: Tensor, rows: RowInputs) -> None:
        normed = self._ops.norm(x, self._norm)
        with self._config.shard.adding_to(x):
            self._add_routed(x, normed, rows)
            if self._shared:
                self._shared.add(self._ops, self._config, normed, x)

    def _add_routed(self, x: Tensor, normed: Tensor, rows: RowInputs) -> None:
        ops = self._ops
        visual_ids = self._config.rerouted_tokens
        if visual_ids.isdisjoint(rows.token_ids):  # As in any step that may be replayed.
            ops.assign(x, self._sums(normed, 0), add=True)
            return
        pools = np.isin(rows.token_ids, list(visual_ids)).astype(int)
        for pool in np.unique(pools):
            numbers = np.flatnonzero(pools == pool).astype(np.int32)
            ops.add_rows(x, numbers, self._sums(ops.take(normed, numbers), pool))

    def _sums(self, normed: Tensor, pool: int) -> Tensor:
        router, experts = self._pools[pool]
        sums = zeros_like(self._ops, normed)
        self._ops.add_experts(normed, self._ops.linear(normed, router), experts, sums)
        return sums
