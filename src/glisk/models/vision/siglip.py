"""SigLIP, the tower of SmolVLM, Gemma 3 and PaddleOCR-VL, as settings for the shared ViT."""

from dataclasses import replace

from glisk.checkpoint.gguf.support import ProjectorFile
from glisk.models.loader import WeightLoader, activation_named
from glisk.models.vision.blocks import BlockNames, VitConfig, load_blocks
from glisk.models.vision.vit import Projector, Vit
from glisk.utils.types import Json

DEFAULTS: Json = {
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
SO400M = DEFAULTS | {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
}
NAMES = BlockNames(
    attention_norm="layer_norm1",
    mlp_norm="layer_norm2",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up=("mlp.fc1",),
    down="mlp.fc2",
)
DECODER_LIKE_NAMES = replace(  # Those of a tower whose blocks are named as Llama's layers are.
    NAMES,
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    out="self_attn.o_proj",
)
GGUF_BLOCK_NAMES = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def tower_config(vision: Json, pixels: Json, merge_size: int) -> VitConfig:
    """Returns a tower's settings from its `vision` config and its image processor's `pixels`."""
    return VitConfig(
        hidden_size=vision["hidden_size"],
        intermediate_size=vision["intermediate_size"],
        heads=vision["num_attention_heads"],
        layers=vision["num_hidden_layers"],
        patch_size=vision["patch_size"],
        merge_size=merge_size,
        eps=vision["layer_norm_eps"],
        activation=activation_named(vision["hidden_act"]),
        mean=pixels.get("image_mean", [0.5] * 3),
        std=pixels.get("image_std", [0.5] * 3),
    )


def load_siglip(
    load: WeightLoader, config: VitConfig, image_size: int, projector: Projector, out_size: int
) -> Vit:
    """Loads a tower that was trained at `image_size`. `projector` follows its final norm."""
    size = config.hidden_size
    side = image_size // config.patch_size
    table = load.take("embeddings.position_embedding.weight", side * side, size).floats()
    blocks = load_blocks(load.under("encoder.layers"), NAMES, config)
    norm = config.load_norm(load, "post_layernorm")
    positions = config.position_embedding(table, side)
    patch_embedding = load.under("embeddings.patch_embedding")
    return Vit(config, patch_embedding, blocks, projector, out_size, positions, final_norm=norm)


def gguf_config(projector: ProjectorFile) -> Json:
    """Returns an mmproj file's `vision_config`.

    It leaves the epsilon to `DEFAULTS`, which is the one that was trained with. The file has the
    converter's default where the original had none.
    """
    return projector.vision_config | {
        "image_size": projector.settings["image_size"],
        "num_hidden_layers": projector.settings["block_count"],
        "num_attention_heads": projector.settings["attention.head_count"],
    }


def gguf_modules(projector: ProjectorFile, prefix: str) -> dict[str, str]:
    """Maps the names of an mmproj file's modules to those of a tower under `prefix`."""
    return projector.block_names(GGUF_BLOCK_NAMES, f"{prefix}.encoder.layers") | {
        "v.patch_embd": f"{prefix}.embeddings.patch_embedding",
        "v.position_embd": f"{prefix}.embeddings.position_embedding",
        "v.post_ln": f"{prefix}.post_layernorm",
    }
