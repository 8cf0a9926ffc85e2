"""A mixture of experts. Routing is done on the host, and each expert then takes its own rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from glisk.backends.ops import Activation, Floats, Handle, Ops, Tensor
from glisk.models.config import DecoderConfig
from glisk.models.layers import Mlp
from glisk.models.loader import Loader


@dataclass(frozen=True)
class Pool:
    router: Handle
    experts: Sequence[tuple[Handle, Handle]]  # Each one's gated layer and its output layer.
    bias: Floats | float = 0.0  # It sways the choice of experts, but not their weights.


def load_experts(
    load: Loader, c: DecoderConfig, width: int, numbers: range
) -> list[tuple[Handle, Handle]]:
    """They are stored each as an MLP of its own, or stacked in two tensors."""
    if not load.has("experts.down_proj"):
        mlps = [Mlp(load.under(f"experts.{i}"), c, width) for i in numbers]
        return [(mlp.up, mlp.down) for mlp in mlps]
    shapes = {"experts.gate_up_proj": (2 * width, c.width), "experts.down_proj": (c.width, width)}
    # Qwen publishes [experts, inputs, outputs]; transformers 5 saves the transpose.
    turned = any(load.shape(name)[1:] != shape for name, shape in shapes.items())
    up, down = (load.take(n, len(numbers), *(s[::-1] if turned else s)) for n, s in shapes.items())
    return [
        (
            load.layer(f"{i}.up", [up.matrix(i, turned)], gated=True),
            load.layer(f"{i}.down", [down.matrix(i, turned)]),
        )
        for i in range(len(numbers))
    ]


@dataclass(frozen=True)
class MoE:
    """With two pools, the second serves the `visual` tokens. The `shared` expert serves all."""

    ops: Ops
    activation: Activation
    chosen: int
    pools: Sequence[Pool]
    visual: Collection[int] = ()
    shared: tuple[Handle, Handle] | None = None

    def add(self, x: Tensor, norm: Handle, ids: Sequence[int]) -> None:
        ops, normed = self.ops, self.ops.norm(x, norm)
        members = np.isin(ids, list(self.visual))
        for number, pool in enumerate(self.pools):
            if len(rows := np.flatnonzero(members == number).astype(np.int32)):
                choices, weights = self._route(ops.take(normed, rows), pool)
                for expert in np.unique(choices):  # In one order, whatever else is in the batch.
                    picks = choices == expert
                    own = rows[picks.any(1)]
                    result = self._run(ops.take(normed, own), pool.experts[expert])
                    ops.add_rows(x, own, result, weights[picks])
        if self.shared:
            ops.assign(x, self._run(normed, self.shared), add=True)

    def _route(self, x: Tensor, pool: Pool) -> tuple[np.ndarray, Floats]:
        logits = self.ops.numpy(self.ops.linear(x, pool.router)).astype(np.float64)
        chances = np.exp(logits - logits.max(1, keepdims=True))
        chances /= chances.sum(1, keepdims=True)
        choices = np.argsort(-(chances + pool.bias), kind="stable")[:, : self.chosen]
        weights = np.take_along_axis(chances, choices, 1)
        return choices, (weights / weights.sum(1, keepdims=True).clip(1e-12)).astype(np.float32)

    def _run(self, x: Tensor, expert: tuple[Handle, Handle]) -> Tensor:
        return self.ops.linear(self.ops.linear(x, expert[0], activation=self.activation), expert[1])
