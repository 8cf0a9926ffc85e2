"""FP8 safetensors give exactly what their dequantised values give."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints.oracle import edit_json, greedy
from support.checkpoints.quantise import assert_alike, assert_stays_small
from support.engines import runtime_of
from support.media.visual import picture, user

from glisk.checkpoint.safetensors import open_folder
from glisk.utils.floats import from_float8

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
def test_scales(load, tiny, tmp_path, torch_device, family, kind, suffix, settings):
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
    asked = user(picture(90, 60), "?"), greedy(4)
    ours, expected = (load(folder).chat(*asked)[0] for folder in folders)
    assert ours.outputs == expected.outputs
    coded, exact = (load(folder, device=torch_device, dtype="float32") for folder in folders)
    assert_alike(*(llm.chat(*asked)[0].outputs[0] for llm in (coded, exact)), 0.002)
    assert_stays_small(coded, folders[0])
    assert "FP8" in runtime_of(coded).runner.ops.arithmetic


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scale_shape", [(), (2, 1, 1), (2, 2, 3), (2, 128, 1), (2, 1, 192)])
def test_a_shard_of_an_expert_keeps_its_codes(tmp_path, scale_shape, transposed):
    torch.manual_seed(0)
    stack = {
        "w": torch.randn(2, 128, 192).to(torch.float8_e4m3fn),
        "w_scale": torch.rand(scale_shape),
    }
    save_file(stack, tmp_path / "model.safetensors")
    matrix = open_folder(tmp_path, {}).take("w", 2, 128, 192).matrix(1, transposed)
    share = matrix.row_range(5, 90).column_range(32, 96)
    if scale_shape == ((2, 128, 1) if transposed else (2, 1, 192)):  # A scale for each input.
        assert share.quant_format is None
        return
    codes, scales = np.split(np.concatenate(list(share.blocks(codes=True))), [64], 1)
    values = from_float8(codes.astype(np.uint8), 4) * scales.repeat(32, 1)
    np.testing.assert_array_equal(values, matrix.floats()[5:90, 32:96])


def test_the_published_layout_of_stacked_experts(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_vl_moe"), tmp_path / "model")
    tensors = load_file(tiny("qwen3_vl_moe") / "model.safetensors")
    turned = {n: t.transpose(1, 2).contiguous() for n, t in tensors.items() if ".experts." in n}
    save_file(tensors | turned, folder / "model.safetensors")
    ours, expected = (load(m).generate("Hello", greedy(4))[0] for m in (folder, "qwen3_vl_moe"))
    assert turned and ours.outputs == expected.outputs
