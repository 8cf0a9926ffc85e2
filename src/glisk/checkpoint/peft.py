"""A LoRA adapter, as PEFT saves one."""

import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glisk.checkpoint import hub
from glisk.checkpoint.folder import read_json
from glisk.checkpoint.safetensors import open_file
from glisk.checkpoint.stored import StoredTensor
from glisk.errors import ModelError
from glisk.utils.types import Floats, Json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
BASE_COPY = ".base_layer.weight"  # PEFT saves the head's own weights beside its factors.
# Settings that are honoured, that only the tensors need, or that mean nothing after training.
# Any other that is switched on is refused.
UNDERSTOOD = """
    alpha_pattern auto_mapping base_model_name_or_path ensure_weight_tying eva_config
    exclude_modules inference_mode layers_pattern layers_to_transform lora_alpha lora_dropout
    megatron_core modules_to_save peft_version qalora_group_size r rank_pattern revision
    runtime_config target_modules task_type use_rslora
""".split()
# Other ways to initialise an adapter change the base model too.
DEFAULTS: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class LoraFactors(NamedTuple):
    """One layer's LoRA matrices. The adapter adds up @ down to the layer's weights."""

    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank], with the adapter's scale.


class LoraCheckpoint(NamedTuple):
    modules: Mapping[str, LoraFactors]  # By the names that they had in training.
    base: str  # The model that it was trained on, if it says.
    digest: bytes


def locate(name: str) -> Path:
    """Returns the folder of a path or a hub name."""
    from huggingface_hub import hf_hub_download

    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ModelError(f"there is no folder {name}, and it is not a hub name (owner/adapter)")
    folder = hub.cached_folder(name, None) or folder
    if not all((folder / file).exists() for file in (CONFIG, WEIGHTS)):
        with hub.hub_errors(name):
            folder = Path(hf_hub_download(name, CONFIG)).parent
            hf_hub_download(name, WEIGHTS, revision=folder.name)
    return folder


def read(folder: Path) -> LoraCheckpoint:
    """Reads an adapter's folder. Raises if it uses any option of PEFT's that is not supported."""
    config = read_json(folder / CONFIG)
    for name, value in config.items():
        if value and name not in UNDERSTOOD and value not in DEFAULTS.get(name, ()):
            raise ModelError(f"its option {name} is not supported, and is {value!r:.60}")
    stored: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in open_file(folder / WEIGHTS).items():
        if found := FACTOR.fullmatch(name):
            stored.setdefault(found[1], {})[found[2]] = tensor
        elif not name.endswith(BASE_COPY):
            raise ModelError(
                f"its tensor {name} is no factor of a linear layer; embeddings and "
                "modules_to_save are not supported"
            )
    if not stored:
        raise ModelError("it has no tensors")
    modules = {name: _factors(name, stored[name], config) for name in sorted(stored)}
    digest = hashlib.sha256()
    for name, (down, up) in modules.items():
        digest.update(f"{name} {down.shape} {up.shape}".encode() + down.tobytes() + up.tobytes())
    base = str(config.get("base_model_name_or_path") or "")
    return LoraCheckpoint(modules, base, digest.digest())


def _factors(name: str, stored: Mapping[str, StoredTensor], config: Json) -> LoraFactors:
    are_matrices = all(len(tensor.shape) == 2 and tensor.readable for tensor in stored.values())
    if len(stored) < 2 or not are_matrices or stored["A"].shape[0] != stored["B"].shape[1]:
        raise ModelError(f"its factors of {name} are not two matrices of floats with one rank")
    down, up = (stored[side].floats() for side in "AB")
    if not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise ModelError(f"its factors of {name} are not finite")
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for end, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", name))
    alpha = next(own, config.get("lora_alpha", 8))
    scale = alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))
    return LoraFactors(down, up * np.float32(scale))
