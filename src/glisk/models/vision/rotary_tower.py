"""The tower of Qwen-VL, GLM and ERNIE-4.5-VL, as settings for the shared ViT."""

from glisk.checkpoint.gguf.support import ProjectorFile
from glisk.models.layers.rotary import tower_rotary
from glisk.models.loader import activation_named
from glisk.models.vision.blocks import BlockNames, VitConfig
from glisk.models.vision.grids import CLIP_NORMALIZATION
from glisk.utils.types import Json

GGUF_BLOCK_NAMES = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}


def block_names(up: tuple[str, ...], down: str) -> BlockNames:
    """Returns the names of a block whose MLP has these. The others are the same in all families."""
    return BlockNames("norm1", "norm2", ("attn.qkv",), "attn.proj", up, down)


def tower_config(vision: Json, pixels: Json) -> VitConfig:
    """Returns a tower's settings from its `vision` config and its image processor's `pixels`."""
    pixels = CLIP_NORMALIZATION | pixels
    return VitConfig(
        hidden_size=vision["hidden_size"],
        intermediate_size=vision["intermediate_size"],
        heads=vision["num_heads"],
        layers=vision["depth"],
        patch_size=vision["patch_size"],
        merge_size=vision["spatial_merge_size"],
        eps=vision["rms_norm_eps"],
        activation=activation_named(vision["hidden_act"]),
        mean=pixels["image_mean"],
        std=pixels["image_std"],
        rotary=tower_rotary(vision["hidden_size"] // vision["num_heads"]),
    )


def gguf_config(projector: ProjectorFile) -> Json:
    """Returns an mmproj file's `vision_config`."""
    return projector.vision_config | {
        "depth": projector.settings["block_count"],
        "num_heads": projector.settings["attention.head_count"],
    }
