"""Weights in safetensors files: plain floats, or FP8 with scales."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors

from glisk.checkpoint.hub import weight_files
from glisk.checkpoint.stored import FLOAT8_EXPONENT_BITS, DenseTensor, Scaled, StoredTensor
from glisk.checkpoint.tensors import Tensors
from glisk.errors import ModelError, one_line

# Both multiply the stored values. The second is named for being the inverse of the quantiser's.
SCALE_SUFFIXES = ("_scale", "_scale_inv")
# For engines that also round activations or their cache to FP8.
OTHER_SCALES = (
    "input_scale",
    "input_scale_ub",
    "activation_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)


def require_readable(config: Mapping[str, Any]) -> None:
    """Refuses quantised weights other than FP8."""
    settings = config.get("quantization_config") or {}
    method = settings.get("quant_method")
    formats = {
        f"{weights.get('type')}{weights.get('num_bits')}"
        for group in (settings.get("config_groups") or {}).values()
        if (weights := group.get("weights"))
    }
    if settings and method not in ("fp8", "fbgemm_fp8") and formats != {"float8"}:
        kinds = f" ({', '.join(sorted(formats))})" if formats else ""
        raise ModelError(
            f"weights quantised with {method}{kinds} are not supported; use the model's original "
            "weights with --dtype int4, or its GGUF or FP8 version"
        )


def open_folder(folder: Path, config: Mapping[str, Any]) -> Tensors:
    paths = [folder / name for name in weight_files(folder)]
    plain = {name: tensor for path in paths for name, tensor in _index(path).items()}
    sides = set((config.get("quantization_config") or {}).get("weight_block_size") or ())
    block = sides.pop() if len(sides) == 1 else None
    named: dict[str, StoredTensor] = {
        n: t for n, t in plain.items() if not n.endswith(OTHER_SCALES)
    }
    for name, tensor in plain.items():
        for scale in (name + suffix for suffix in SCALE_SUFFIXES):
            if tensor.dtype in FLOAT8_EXPONENT_BITS and scale in plain and plain[scale].readable:
                del named[scale]
                about = tensor.path, tensor.dtype, tensor.shape
                named[name] = Scaled(*about, tensor, plain[scale], block)
    return Tensors(folder, paths, named)


def _index(path: Path) -> dict[str, DenseTensor]:
    if not path.exists():
        raise ModelError(f"{path} is missing; Glisk reads weights from safetensors or GGUF files")
    try:
        with safetensors.safe_open(path, "np"), path.open("rb") as file:  # The first validates.
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or unreadable: {one_line(error)}") from error
    header.pop("__metadata__", None)
    return {
        name: DenseTensor(
            path, about["dtype"], (*about["shape"],), 8 + length + about["data_offsets"][0]
        )
        for name, about in header.items()
    }
