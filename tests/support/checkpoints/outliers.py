"""Copies a real checkpoint with outlier channels added, which change nothing in exact arithmetic.

python tests/support/checkpoints/outliers.py MODEL FOLDER
"""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

SIZE = 64  # A power of two, so that no weight is rounded.
CHANNELS = 3
QKV = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
# A module whose outputs grow, and those that read them.
READERS = {
    "input_layernorm": QKV,
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.up_proj": ["mlp.down_proj"],
    "layer_norm1": QKV,
    "layer_norm2": ["mlp.fc1"],
}


def with_outliers(model, folder):
    files = ["*.json", "*.jinja", "*.txt", "model.safetensors"]
    source = Path(snapshot_download(model, allow_patterns=files, ignore_patterns="*/*"))
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    random = torch.Generator().manual_seed(0)
    for module, readers in READERS.items():
        suffix = f"{module}.weight"
        for layer in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
            channels = torch.randperm(len(tensors[layer + suffix]), generator=random)[:CHANNELS]
            for name in {layer + suffix, f"{layer}{module}.bias"} & tensors.keys():
                tensors[name][channels] *= SIZE
            for reader in readers:
                tensors[f"{layer}{reader}.weight"][:, channels] /= SIZE
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})
    return folder


if __name__ == "__main__":
    with_outliers(*sys.argv[1:])
