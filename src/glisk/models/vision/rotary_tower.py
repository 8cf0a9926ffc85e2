"""The tower of Qwen-VL, GLM-4.1V and ERNIE-4.5-VL, as settings for the shared ViT."""

from glisk.checkpoint.folder import Json
from glisk.models.loader import activation_named
from glisk.models.rotary import tower_rotary
from glisk.models.vision.grids import CLIP_MEAN, CLIP_STD
from glisk.models.vision.vit import VitConfig


def tower_config(
    vision: Json, pixels: Json, *, width: int, mlp_width: int, eps: float
) -> VitConfig:
    """`vision` is the tower's config, `pixels` the processor's."""
    return VitConfig(
        width=width,
        mlp_width=mlp_width,
        heads=vision["num_heads"],
        layers=vision["depth"],
        patch=vision["patch_size"],
        merge=vision["spatial_merge_size"],
        eps=eps,
        activation=activation_named(vision["hidden_act"]),
        mean=pixels.get("image_mean", CLIP_MEAN),
        std=pixels.get("image_std", CLIP_STD),
        rotary=tower_rotary(width // vision["num_heads"]),
    )
