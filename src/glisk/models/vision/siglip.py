"""SigLIP, the tower of SmolVLM, Gemma 3 and PaddleOCR-VL, as settings for the shared ViT."""

from collections.abc import Callable

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Json
from glisk.models.loader import Loader, activation_named
from glisk.models.vision.vit import Block, BlockNames, Head, Vit, VitConfig

DEFAULTS: Json = {
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
NAMES = BlockNames(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up=("mlp.fc1",),
    down="mlp.fc2",
)


def tower_config(vision: Json, pixels: Json, merge: int) -> VitConfig:
    """`vision` is the tower's config, `pixels` the processor's."""
    return VitConfig(
        width=vision["hidden_size"],
        mlp_width=vision["intermediate_size"],
        heads=vision["num_attention_heads"],
        layers=vision["num_hidden_layers"],
        patch=vision["patch_size"],
        merge=merge,
        eps=vision["layer_norm_eps"],
        activation=activation_named(vision["hidden_act"]),
        mean=pixels.get("image_mean", [0.5] * 3),
        std=pixels.get("image_std", [0.5] * 3),
    )


def load_siglip(
    load: Loader, c: VitConfig, vision: Json, project: Callable[[Tensor], Tensor], out_width: int
) -> Vit:
    """`project` follows the last norm."""
    side = vision["image_size"] // c.patch
    table = load.take("embeddings.position_embedding.weight", side * side, c.width).floats()
    blocks = [Block(load.under(f"encoder.layers.{i}"), NAMES, c) for i in range(c.layers)]
    norm = load.norm("post_layernorm", c.width, c.eps, layer_norm=True)
    head = Head(c.layers - 1, lambda x: project(load.ops.norm(x, norm)))
    patches = load.under("embeddings.patch_embedding")
    return Vit(c, patches, blocks, table.reshape(side, side, -1), [head], out_width)
