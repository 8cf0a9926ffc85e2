"""A mixture of experts. Routing is done on the host, and each expert then takes its own rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from glisk.backends.ops import Activation, Floats, Ints, Linear, Norm, Ops, Tensor
from glisk.models.config import DecoderConfig
from glisk.models.layers import MlpWeights, load_mlp
from glisk.models.loader import Loader


@dataclass(frozen=True)
class ExpertPool:
    """Experts that share a router."""

    router: Linear
    experts: Sequence[MlpWeights]
    bias: Floats | float = 0.0  # It sways the choice of experts, but not their weights.


def load_experts(
    load: Loader, config: DecoderConfig, intermediate_size: int, numbers: range
) -> list[MlpWeights]:
    """Loads experts that are stored each as an MLP of its own, or stacked in two tensors."""
    if not load.has("experts.down_proj"):
        return [load_mlp(load.under(f"experts.{i}"), config, intermediate_size) for i in numbers]
    shapes = {
        "experts.gate_up_proj": (2 * intermediate_size, config.hidden_size),
        "experts.down_proj": (config.hidden_size, intermediate_size),
    }
    # Qwen publishes [experts, inputs, outputs]; transformers 5 saves the transpose.
    transposed = any(load.shape(name)[1:] != shape for name, shape in shapes.items())
    if transposed:
        shapes = {name: shape[::-1] for name, shape in shapes.items()}
    gate_up, down = (load.take(name, len(numbers), *shape) for name, shape in shapes.items())
    bits = config.activation_bits
    return [
        MlpWeights(
            load.layer(
                f"{index}.up",
                [gate_up.matrix(index, transposed)],
                gated=True,
                activation_bits=bits.up,
            ),
            load.layer(
                f"{index}.down", [down.matrix(index, transposed)], activation_bits=bits.down
            ),
        )
        for index in range(len(numbers))
    ]


@dataclass(frozen=True)
class MoE:
    """A `FeedForward`. Of two pools, the second serves `visual_token_ids` and the first the rest.
    The `shared` expert serves all tokens.
    """

    ops: Ops
    activation: Activation
    top_k: int
    pools: Sequence[ExpertPool]
    visual_token_ids: Collection[int] = ()
    shared: MlpWeights | None = None

    def add(self, x: Tensor, norm: Norm, token_ids: Sequence[int]) -> None:
        normed = self.ops.norm(x, norm)
        pool_numbers = np.isin(token_ids, list(self.visual_token_ids)).astype(int)
        for number, pool in enumerate(self.pools):
            rows = np.flatnonzero(pool_numbers == number).astype(np.int32)
            if len(rows):
                self._add_pool(x, normed, rows, pool)
        if self.shared:
            self.ops.assign(x, self._run(normed, self.shared), add=True)

    def _add_pool(self, x: Tensor, normed: Tensor, rows: Ints, pool: ExpertPool) -> None:
        choices, weights = self._route(self.ops.take(normed, rows), pool)
        for expert in np.unique(choices):  # In one order, whatever else is in the batch.
            chosen = choices == expert
            expert_rows = rows[chosen.any(1)]
            result = self._run(self.ops.take(normed, expert_rows), pool.experts[expert])
            self.ops.add_rows(x, expert_rows, result, weights[chosen])

    def _route(self, x: Tensor, pool: ExpertPool) -> tuple[NDArray[np.intp], Floats]:
        """Returns each row's experts and their weights, both [rows, top_k]."""
        logits = self.ops.numpy(self.ops.linear(x, pool.router)).astype(np.float64)
        probabilities = np.exp(logits - logits.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
        choices = np.argsort(-(probabilities + pool.bias), kind="stable")[:, : self.top_k]
        weights = np.take_along_axis(probabilities, choices, 1)
        weights /= weights.sum(1, keepdims=True).clip(1e-12)
        return choices, weights.astype(np.float32)

    def _run(self, x: Tensor, expert: MlpWeights) -> Tensor:
        hidden = self.ops.linear(x, expert.gate_up, activation=self.activation)
        return self.ops.linear(hidden, expert.down)
