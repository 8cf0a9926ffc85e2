"""The projector that most towers end in."""

from glisk.backends.ops import Norm, Tensor
from glisk.backends.sources import Activation
from glisk.models.loader import WeightLoader
from glisk.models.vision.blocks import VitConfig
from glisk.models.vision.vit import Projector


def load_merger(
    load: WeightLoader,
    config: VitConfig,
    out_size: int,
    norm: Norm,
    names: tuple[str, str] = ("linear_1", "linear_2"),
    *,
    postshuffle_norm: bool = False,
) -> Projector:
    """Loads a two-layer MLP over a token's patches, side by side. The `norm` applies to each patch,
    or with `postshuffle_norm` to all of a token's together.
    """
    ops = load.ops
    up = load.linear({names[0]: config.merged_size}, config.merged_size, bias=True)
    down = load.linear({names[1]: out_size}, config.merged_size, bias=True)

    def merge(x: Tensor) -> Tensor:
        x = ops.join_rows(x if postshuffle_norm else ops.norm(x, norm), config.patches_per_token)
        x = ops.linear(x, up, norm=norm if postshuffle_norm else None, activation=Activation.GELU)
        return ops.linear(x, down)

    return merge
