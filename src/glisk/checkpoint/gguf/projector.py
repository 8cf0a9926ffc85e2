"""An mmproj file's settings and tensors, under transformers' names."""

import re
from dataclasses import dataclass

import numpy as np

from glisk.checkpoint.folder import Json
from glisk.checkpoint.gguf import text
from glisk.checkpoint.gguf.file import GgufFile
from glisk.checkpoint.stored import StoredTensor

# By projector type: the decoder's architecture, and the model's type.
KINDS = {
    "idefics3": ("llama", "idefics3"),
    "gemma3": ("gemma3", "gemma3"),
    "qwen2vl_merger": ("qwen2vl", "qwen2_vl"),
    "qwen2.5vl_merger": ("qwen2vl", "qwen2_5_vl"),
    "qwen3vl_merger": ("qwen3vl", "qwen3_vl"),
}
SIGLIP_LAYER = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    **{"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
}
QWEN_LAYER = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
QWEN_MLP = {
    "qwen2_vl": {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    "qwen2_5_vl": {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "qwen3_vl": {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
}


@dataclass(frozen=True)
class Vision:
    """What a projector adds to a text model."""

    config: Json
    image: Json  # The processors' settings.
    video: Json
    tensors: dict[str, StoredTensor]
    text_prefix: str


def mismatch(projector: GgufFile, model: GgufFile) -> str | None:
    """Why the two do not belong together, if that shows."""
    about, name = projector.metadata, text.architecture(model)
    kind = about.get("clip.projector_type") or about.get("clip.vision.projector_type")
    if about.get("general.architecture") != "clip":
        return "it is not a projector"
    if kind not in KINDS:
        return f"its type is {kind}, and these are supported: {', '.join(KINDS)}"
    if KINDS[kind][0] != name:
        return f"it is for a {KINDS[kind][0]} model, and this one is {name}"
    gives, takes = (
        about.get("clip.vision.projection_dim"),
        model.metadata[f"{name}.embedding_length"],
    )
    if gives != takes:
        return f"its embeddings have {gives} values, and the model's have {takes}"
    if kind == "idefics3" and "<image>" not in model.metadata["tokenizer.ggml.tokens"]:
        return "the model has no <image> token"
    return None


def vision(file: GgufFile, model: GgufFile) -> Vision:
    about, tensors = text.under(file.metadata, "clip.vision."), dict(file.tensors)
    kind = KINDS[file.metadata.get("clip.projector_type") or about["projector_type"]][1]
    if tensors["v.blk.0.ffn_down.weight"].shape[0] != about["embedding_length"]:
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}  # Early converters confused them.
        tensors = {re.sub("ffn_(up|down)", lambda m: swap[m[0]], n): t for n, t in tensors.items()}
    tower = {
        "hidden_size": about["embedding_length"],
        "intermediate_size": tensors["v.blk.0.ffn_up.weight"].shape[0],
        "patch_size": about["patch_size"],
    }
    pixels = {key: about[key] for key in ("image_mean", "image_std")}
    if kind in QWEN_MLP:
        return _qwen(kind, about, tower, pixels, tensors)
    if kind == "idefics3" and re.search(
        "smolvlm2|video", model.metadata.get("general.name", "").lower()
    ):
        kind = "smolvlm"  # The same network, trained on clips too.
    return _siglip(kind, about, tower, pixels, tensors)


def _renamed(tensors: dict[str, StoredTensor], modules: dict[str, str]) -> dict[str, StoredTensor]:
    parts = ((name.rpartition("."), tensor) for name, tensor in tensors.items())
    return {f"{modules.get(module, module)}.{leaf}": t for (module, _, leaf), t in parts}


def _layers(names: dict[str, str], count: int, prefix: str) -> dict[str, str]:
    return {f"v.blk.{i}.{a}": f"{prefix}.{i}.{b}" for i in range(count) for a, b in names.items()}


def _siglip(
    kind: str, about: Json, tower: Json, pixels: Json, tensors: dict[str, StoredTensor]
) -> Vision:
    gemma, size, depth = kind == "gemma3", about["image_size"], about["block_count"]
    tower |= {"image_size": size, "num_hidden_layers": depth}
    tower["num_attention_heads"] = about["attention.head_count"]
    merge = about.get("projector.scale_factor", 4 if gemma else 2)
    config = {"model_type": kind, "vision_config": tower, "scale_factor": merge}
    prefix = "vision_tower" if gemma else "model.vision_model"
    modules = _layers(SIGLIP_LAYER, depth, f"{prefix}.encoder.layers") | {
        "v.patch_embd": f"{prefix}.embeddings.patch_embedding",
        "v.position_embd": f"{prefix}.embeddings.position_embedding",
        "v.post_ln": f"{prefix}.post_layernorm",
        "mm.model.fc": "model.connector.modality_projection.proj",
    }
    # The epsilon in the file is the converter's default where the original had none. The family's
    # default is the one that was trained with.
    if not gemma:
        pixels["max_image_size"] = {"longest_edge": size}
        pixels["size"] = {"longest_edge": about.get("preproc_image_size", 4 * size)}
        return Vision(config, pixels, pixels, _renamed(tensors, modules), "model.text_model")
    config["mm_tokens_per_image"] = (size // about["patch_size"] // merge) ** 2
    projection = {
        "multi_modal_projector.mm_input_projection_weight": tensors.pop(
            "mm.input_projection.weight"
        ),
        "multi_modal_projector.mm_soft_emb_norm.weight": text.less_one(
            tensors.pop("mm.soft_emb_norm.weight")
        ),
    }
    return Vision(
        config, pixels, pixels, _renamed(tensors, modules) | projection, "language_model.model"
    )


def _joined(parts: list[StoredTensor], shape: tuple[int, ...], axis: int) -> StoredTensor:
    return parts[0].derived(shape, lambda: np.stack([part.floats() for part in parts], axis))


def _qwen(
    kind: str, about: Json, tower: Json, pixels: Json, tensors: dict[str, StoredTensor]
) -> Vision:
    """The file has neither pixel limits nor the rate of video positions: these are as published."""
    width, depth, third = tower["hidden_size"], about["block_count"], kind == "qwen3_vl"
    tower |= {"depth": depth, "num_heads": about["attention.head_count"]}
    frames = [tensors.pop("v.patch_embd.weight"), tensors.pop("v.patch_embd.weight.1")]
    tensors["v.patch_embd.weight"] = _joined(frames, (width, 3, 2, *frames[0].shape[2:]), 2)
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = _joined(
            parts, (3 * width, *parts[0].shape[1:]), 0
        )
    modules = _layers(QWEN_LAYER | QWEN_MLP[kind], depth, "visual.blocks")
    modules |= {"v.patch_embd": "visual.patch_embed.proj", "v.position_embd": "visual.pos_embed"}
    merger = ("norm", "linear_fc1", "linear_fc2")
    modules |= {
        a: f"visual.merger.{b}" for a, b in zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True)
    }
    if kind == "qwen2_vl":
        tower |= {"embed_dim": width, "mlp_ratio": tower["intermediate_size"] / width}
    elif kind == "qwen2_5_vl":
        every = about["n_wa_pattern"]
        tower["fullatt_block_indexes"] = list(range(every - 1, depth, every))
        tower |= {"window_size": about.get("window_size", 112), "tokens_per_second": 2}
    else:
        layers = [i for i, deep in enumerate(about.get("is_deepstack_layers", ())) if deep]
        tower["deepstack_visual_indexes"] = layers
        tower["num_position_embeddings"] = tensors["v.position_embd.weight"].shape[0]
        for number, layer in enumerate(layers):
            for a, b in zip(("norm", "fc1", "fc2"), merger, strict=True):
                modules[f"v.deepstack.{layer}.{a}"] = f"visual.deepstack_merger_list.{number}.{b}"
    image = pixels | {
        "min_pixels": about.get("image_min_pixels", 65_536 if third else 3136),
        "max_pixels": about.get("image_max_pixels", 16_777_216 if third else 12_845_056),
    }
    video = pixels | {"min_pixels": 4096, "max_pixels": 25_165_824} if third else image
    config = {"model_type": kind, "vision_config": tower}
    return Vision(config, image, video, _renamed(tensors, modules), "model")
