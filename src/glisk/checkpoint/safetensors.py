"""Weights in safetensors files: floats, FP8 or int8 with scales, or packed integers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors

from glisk.checkpoint import packed_integers
from glisk.checkpoint.hub import weight_files
from glisk.checkpoint.scaled import scaled_by
from glisk.checkpoint.stored import FLOAT8_EXPONENT_BITS, ContiguousTensor
from glisk.checkpoint.tensors import Tensors
from glisk.checkpoint.weight_file import WeightFile
from glisk.errors import ModelError, one_line

LENGTH_BYTES = 8  # A file begins with the length of its header.
# Both multiply the stored values. The second is named for being the inverse of the quantiser's.
SCALE_SUFFIXES = ("_scale", "_scale_inv")
# These are ignored. They are for engines that also quantise activations or the KV cache.
OTHER_SCALES = tuple(
    "input_scale input_scale_ub input_zero_point activation_scale k_scale v_scale kv_scale".split()
)
METHODS = ("fp8", "fbgemm_fp8", "awq", "gptq", "auto-round", "compressed-tensors")
WEIGHT_FORMATS = {"float8", "int4", "int8"}  # Of compressed-tensors.


def require_readable(config: Mapping[str, Any]) -> None:
    """Raises if a config names a kind of quantised weights that cannot be read."""
    settings = _quantization(config)
    if not settings:
        return
    method = str(settings.get("quant_method") or "MLX").lower()
    formats = {
        f"{weights.get('type')}{weights.get('num_bits')}"
        for group in (settings.get("config_groups") or {}).values()
        if (weights := group.get("weights"))
    }
    unsupported = formats - WEIGHT_FORMATS
    if method == "awq" and str(settings.get("version", "gemm")).lower() != "gemm":
        unsupported.add(settings["version"])
    is_marlin = "marlin" in str(settings.get("checkpoint_format"))
    if is_marlin or settings.get("bits", 4) not in (2, 4, 8):
        layout = settings.get("checkpoint_format", "packed")
        unsupported.add(f"{settings.get('bits')} bits, {layout}")
    if settings.get("transform_config"):
        unsupported.add("rotated")
    if unsupported or (method not in METHODS and formats != {"float8"}):
        kinds = f" ({', '.join(sorted(unsupported))})" if unsupported else ""
        raise ModelError(
            f"weights quantised with {method}{kinds} are not supported; use the model's original "
            "weights with --dtype int4, or its GGUF, AWQ, GPTQ, W4A16, W8A8 or FP8 version"
        )


def _quantization(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = config.get("text_config") or {}
    return config.get("quantization_config") or text.get("quantization_config") or {}


def open_folder(folder: Path, config: Mapping[str, Any]) -> Tensors:
    """Opens a folder's weights. A quantised layer's values and scales become one tensor."""
    files = [_open(folder / name) for name in weight_files(folder)]
    dense = {name: tensor for file in files for name, tensor in _index(file).items()}
    settings = _quantization(config)
    sides = set(settings.get("weight_block_size") or ())
    block_side = sides.pop() if len(sides) == 1 else None
    joined = packed_integers.gather(dense, settings)
    named = {name: tensor for name, tensor in joined.items() if not name.endswith(OTHER_SCALES)}
    for name, values in dense.items():
        if values.dtype not in (*FLOAT8_EXPONENT_BITS, "I8"):
            continue
        for suffix in SCALE_SUFFIXES:
            scale = dense.get(name + suffix)
            if scale and scale.readable:
                del named[name + suffix]
                named[name] = scaled_by(values, scale, block_side)
    return Tensors(folder, files, named)


def open_file(path: Path) -> dict[str, ContiguousTensor]:
    return _index(_open(path))


def _open(path: Path) -> WeightFile:
    if not path.exists():
        raise ModelError(f"{path} is missing; Glisk reads weights from safetensors or GGUF files")
    try:
        with safetensors.safe_open(path, "np"):  # This validates the header.
            return WeightFile(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or unreadable: {one_line(error)}") from error


def _index(file: WeightFile) -> dict[str, ContiguousTensor]:
    length = int.from_bytes(file.read(0, LENGTH_BYTES).tobytes(), "little")
    header = json.loads(file.read(LENGTH_BYTES, length).tobytes())
    header.pop("__metadata__", None)
    start = LENGTH_BYTES + length
    return {
        name: ContiguousTensor(
            file, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0]
        )
        for name, entry in header.items()
    }
