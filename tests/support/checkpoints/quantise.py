"""Writes weights in the layouts of AWQ, GPTQ and compressed-tensors."""

import json
import re
import shutil
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

from glisk.checkpoint.safetensors import open_folder
from glisk.utils.types import Footprint
from support.checkpoints.oracle import edit_json
from support.engines import runtime_of

QUANTISED = re.compile(r"layers\.\d+\..*(_proj|proj_qkv|proj_z)\.weight$")


class Rounded(NamedTuple):
    codes: np.ndarray  # [outputs, inputs]
    zeros: np.ndarray  # [outputs, groups], like the scales.
    scales: np.ndarray
    groups: np.ndarray  # Each input's.

    def floats(self):
        centred = (self.codes - self.zeros[:, self.groups]).astype(np.float32)
        return centred * self.scales[:, self.groups].astype(np.float32)


def rounded(weight, size=32, bits=4, symmetric=False, shuffled=False):
    rng = np.random.default_rng(0)
    groups = np.arange(weight.shape[1]) // (size or weight.shape[1])
    if shuffled:
        groups = rng.permutation(groups)
    middle = 2 ** (bits - 1)
    largest = np.stack([abs(weight[:, groups == g]).max(1) for g in range(groups.max() + 1)], 1)
    scales = (largest / middle).astype(np.float16)
    zeros = middle + (0 if symmetric else 1) * rng.integers(-1, 2, scales.shape)
    codes = (np.rint(weight / scales[:, groups]) + zeros[:, groups]).clip(0, 2 * middle - 1)
    return Rounded(codes.astype(int), zeros, scales, groups)


def words(codes, bits, order=None):
    """Packs each row, from the low bits up."""
    runs = codes.reshape(len(codes), -1, 32 // bits)
    if order:
        runs = runs[..., order]
    return (runs << np.arange(0, 32, bits)).sum(-1).astype(np.uint32).view(np.int32)


def awq(layer, bits):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(layer.codes.T, bits, order),
        "qzeros": words(layer.zeros.T, bits, order),
        "scales": layer.scales.T,
    }


def gptq_v2(layer, bits):
    return {
        "qweight": words(layer.codes, bits).T,
        "qzeros": words(layer.zeros.T, bits),
        "scales": layer.scales.T,
        "g_idx": layer.groups.astype(np.int32),
    }


def gptq(layer, bits):
    return gptq_v2(layer._replace(zeros=layer.zeros - 1), bits)


def compressed(layer, bits):
    tensors = {
        "weight_packed": words(layer.codes, bits),
        "weight_scale": layer.scales,
        "weight_shape": np.array(layer.codes.shape),
    }
    if layer.zeros.min() < layer.zeros.max():
        tensors["weight_zero_point"] = words(layer.zeros.T, bits).T
    if (np.diff(layer.groups) < 0).any():
        tensors["weight_g_idx"] = layer.groups.astype(np.int32)
    return tensors


def w8a8(layer, bits):
    return {
        "weight": (layer.codes - 128).astype(np.int8),
        "weight_scale": layer.scales,
        "input_scale": np.ones(1, np.float32),
    }


def settings_of(layout, bits):
    if layout in (compressed, w8a8):
        group = {"weights": {"type": "int", "num_bits": bits}}
        return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    if layout is awq:
        return {"quant_method": "awq", "version": "gemm", "bits": bits}
    return {"quant_method": "gptq", "bits": bits, "checkpoint_format": layout.__name__}


def write_pair(source, root, layout, **rounding):
    """Returns a quantised copy of a checkpoint, and one with the floats that it stands for."""
    bits = rounding.get("bits", 4)
    folders = [shutil.copytree(source, root / name) for name in ("packed", "floats")]
    floats = load_file(source / "model.safetensors")
    packed = dict(floats)
    for name in filter(QUANTISED.search, floats):
        layer = rounded(packed.pop(name), **rounding)
        floats[name] = layer.floats()
        packed |= {
            name.removesuffix("weight") + leaf: value for leaf, value in layout(layer, bits).items()
        }
    for folder, tensors in zip(folders, (packed, floats), strict=True):
        contiguous = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
        save_file(contiguous, folder / "model.safetensors")
    settings = settings_of(layout, bits)
    edit_json(
        folders[0] / "config.json", lambda config: config.update(quantization_config=settings)
    )
    return folders


def assert_alike(ours, theirs, tolerance):
    """Two answers have the same tokens, and nearly the same logprobs."""
    assert ours.token_ids == theirs.token_ids
    for a, b in zip(ours.logprobs, theirs.logprobs, strict=True):
        assert max(abs(a[token].logprob - b[token].logprob) for token in a.keys() & b) < tolerance


def matrices_of(value, seen=None):
    """Yields each of the torch back end's matrices that can be reached from a model."""
    from glisk.backends.torch.handles import WeightMatrix

    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, WeightMatrix):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from matrices_of(part, seen)
    elif type(value).__module__.startswith("glisk") and hasattr(value, "__dict__"):
        yield from matrices_of(vars(value), seen)


def tensors_of(folder):
    return open_folder(folder, json.loads((folder / "config.json").read_text()))


def assert_stays_small(llm, folder):
    """The file's codes are all held as codes, in about the room that was planned for them."""
    tensors = tensors_of(folder)
    tensors.skip("mtp.")
    _, four_bit, _, float8 = tensors.footprint()
    runner = runtime_of(llm).runner
    coded = [matrix for matrix in matrices_of(runner) if matrix.coding]
    assert sum(len(matrix.values) * matrix.inputs for matrix in coded) == four_bit + float8 > 0
    parts = [part for m in coded for part in (m.values, m.scales, m.minimums) if part is not None]
    planned = runner.ops.weight_bytes(Footprint(four_bit + float8, four_bit, 0, float8))
    assert 0.9 < sum(part.nbytes for part in parts) / planned < 1.1
