"""FP8 safetensors give exactly what their dequantised values give."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.media import picture, user
from support.oracle import edit_json, greedy

from glisk.floats import from_float8

GROUPS = {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}}}


@pytest.mark.parametrize(("bits", "dtype"), [(4, torch.float8_e4m3fn), (5, torch.float8_e5m2)])
def test_every_code(bits, dtype):
    codes = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(from_float8(codes, bits), torch.tensor(codes).view(dtype).float())


def scales_for(weight, kind):
    """As stored, and for each value."""
    if kind == "tensor":
        return (weight.abs().max() / 448,) * 2
    if kind == "channel":
        return (weight.abs().amax(-1, keepdim=True) / 448,) * 2
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 64, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(64, -2).repeat_interleave(64, -1)
    return scales, spread[..., : weight.shape[-2], : weight.shape[-1]]


@pytest.mark.parametrize(
    ("family", "kind", "suffix", "settings"),
    [
        ("qwen2_5_vl", "tensor", "_scale", {"quant_method": "fp8"}),
        ("qwen2_5_vl", "channel", "_scale", {"quant_method": "compressed-tensors"} | GROUPS),
        ("qwen2_5_vl", "block", "_scale", {"quant_method": "compressed-tensors"} | GROUPS),
        ("qwen3_5", "block", "_scale_inv", {"quant_method": "fp8", "weight_block_size": [64, 64]}),
        ("qwen3_vl_moe", "block", "_scale_inv", {"quant_method": "fp8"}),
    ],
)
def test_scales(load, tiny, tmp_path, family, kind, suffix, settings):
    folders = [shutil.copytree(tiny(family), tmp_path / name) for name in ("fp8", "plain")]
    plain = load_file(tiny(family) / "model.safetensors")
    small = dict(plain)
    for name, weight in list(plain.items()):
        if "layers" in name and name.endswith(("proj.weight", "proj")):
            small[name + suffix], spread = scales_for(weight, kind)
            small[name] = (weight / spread).to(torch.float8_e4m3fn)
            small[name.removesuffix(".weight") + ".input_scale"] = torch.ones(1)
            plain[name] = small[name].float() * spread
    for folder, tensors in zip(folders, (small, plain), strict=True):
        save_file(tensors, folder / "model.safetensors")
    edit_json(folders[0] / "config.json", lambda c: c.update(quantization_config=settings))
    ours, expected = (load(f).chat(user(picture(90, 60), "?"), greedy(4))[0] for f in folders)
    assert ours.outputs == expected.outputs


def test_the_published_layout_of_stacked_experts(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_vl_moe"), tmp_path / "model")
    tensors = load_file(tiny("qwen3_vl_moe") / "model.safetensors")
    turned = {n: t.transpose(1, 2).contiguous() for n, t in tensors.items() if ".experts." in n}
    save_file(tensors | turned, folder / "model.safetensors")
    ours, expected = (load(m).generate("Hello", greedy(4))[0] for m in (folder, "qwen3_vl_moe"))
    assert turned and ours.outputs == expected.outputs
