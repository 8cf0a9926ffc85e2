"""The projector that most towers end in."""

from collections.abc import Callable
from typing import NamedTuple

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation
from glisk.models.loader import WeightLoader
from glisk.models.vision.blocks import VitConfig


class MergerNames(NamedTuple):
    norm: str = "pre_norm"
    up: str = "linear_1"
    down: str = "linear_2"


DEFAULT_NAMES = MergerNames()


def load_merger(
    load: WeightLoader,
    config: VitConfig,
    out_size: int,
    names: MergerNames = DEFAULT_NAMES,
    eps: float = 1e-5,
) -> Callable[[Tensor], Tensor]:
    """Loads a LayerNorm of each patch, and an MLP over a token's patches side by side."""
    ops = load.ops
    norm = load.layer_norm(names.norm, config.hidden_size, eps)
    up = load.linear({names.up: config.merged_size}, config.merged_size, bias=True)
    down = load.linear({names.down: out_size}, config.merged_size, bias=True)

    def merge(x: Tensor) -> Tensor:
        x = ops.join_rows(ops.norm(x, norm), config.patches_per_token)
        return ops.linear(ops.linear(x, up, activation=Activation.GELU), down)

    return merge
