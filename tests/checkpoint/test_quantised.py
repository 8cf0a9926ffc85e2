"""AWQ, GPTQ, W4A16 and W8A8 give what the floats that they stand for give."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints.families import FAMILIES
from support.checkpoints.oracle import assert_matches, edit_json, greedy
from support.checkpoints.quantise import (
    assert_alike,
    assert_stays_small,
    awq,
    compressed,
    gptq,
    gptq_v2,
    tensors_of,
    w8a8,
    write_pair,
)
from support.engines import runtime_of
from support.media.visual import picture, user

from glisk import LLM, LoRARequest, ModelError
from glisk.checkpoint.stored import TensorOrigin

BY_ROW = {"bits": 8, "size": None, "symmetric": True}


def answer(llm):
    parts = [picture(90, 60)] if runtime_of(llm).runner.encoders else []
    return llm.chat(user(*parts, "What is it?"), greedy(4))[0].outputs[0]


@pytest.mark.parametrize(
    ("layout", "rounding", "keeps_codes"),
    [
        (awq, {}, True),
        (awq, {"size": 64}, True),
        (gptq, {}, True),
        (gptq, {"symmetric": True}, True),
        (gptq, {"size": None}, True),
        (gptq, {"shuffled": True}, False),
        (gptq, {"bits": 8}, False),
        (gptq_v2, {}, True),
        (compressed, {}, True),
        (compressed, {"symmetric": True}, True),
        (compressed, {"shuffled": True}, False),
        (compressed, {"size": 16}, False),
        (compressed, BY_ROW, False),
        (w8a8, BY_ROW, False),
    ],
)
def test_each_layout(load, tiny, tmp_path, torch_device, layout, rounding, keeps_codes):
    packed, floats = write_pair(tiny("qwen2_5_vl"), tmp_path, layout, **rounding)
    ours, exact = (answer(load(f, dtype="float32")) for f in (packed, floats))
    assert ours == exact
    on_torch = load(packed, dtype="float32", device=torch_device)
    assert_alike(answer(on_torch), exact, 0.002)
    assert ("4 bits" in runtime_of(on_torch).runner.ops.arithmetic) == keeps_codes
    default = load(packed)
    assert ("4 bits" in runtime_of(default).runner.ops.description) == keeps_codes
    # Rounding these weights to 4 bits again would move a logprob by 0.5 and more.
    near, wanted = answer(default).logprobs[0], exact.logprobs[0]
    assert max(abs(near[t].logprob - wanted[t].logprob) for t in near.keys() & wanted) < 0.2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(load, tiny, tmp_path, family):
    packed, floats = write_pair(tiny(family), tmp_path, compressed, size=16)
    assert answer(load(packed, dtype="float32")) == answer(load(floats, dtype="float32"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_codes_stay_small_on_torch(load, tiny, tmp_path, torch_device, family):
    packed, _ = write_pair(tiny(family), tmp_path, awq)
    llm = load(packed, device=torch_device, dtype="float16")
    assert_stays_small(llm, packed)


def test_a_model_of_codes_in_triton(load, tiny, tmp_path, torch_device, monkeypatch):
    packed, floats = write_pair(tiny("qwen3_moe"), tmp_path, awq)
    asked = {"prompt_token_ids": [5, 6, 7]}, greedy(2)
    exact = load(floats, dtype="float32").generate(*asked)[0].outputs[0]
    monkeypatch.setenv("GLISK_KERNELS", "triton")
    llm = load(packed, device=torch_device, dtype="float32")
    assert_alike(llm.generate(*asked)[0].outputs[0], exact, 0.002)
    assert "grouped experts, weights in 4 bits" in runtime_of(llm).runner.ops.arithmetic


def test_an_adapter_over_codes_on_torch(load, tiny, tmp_path, torch_device):
    packed, floats = write_pair(tiny("llama"), tmp_path, gptq)
    adapters = pytest.importorskip("support.checkpoints.adapters")
    expected = adapters.adapted_oracle(floats, tmp_path / "adapter").answer(["Why?"], 3)
    llm = load(packed, device=torch_device, dtype="float32", enable_lora=True)
    adapter = LoRARequest("adapter", 1, tmp_path / "adapter")
    assert_matches(llm.chat(user("Why?"), greedy(3), lora_request=adapter)[0], expected, 0.002)


@pytest.mark.parametrize("layout", [awq, gptq, compressed])
def test_a_shard_of_a_matrix(tiny, tmp_path, layout):
    folder, _ = write_pair(tiny("llama"), tmp_path, layout)
    tensors = tensors_of(folder)
    name = "model.layers.0.mlp.up_proj.weight"
    whole = tensors.take(name, *tensors.shape(name))
    whole = replace(whole, origin=TensorOrigin(name, whole.shape))
    expected = whole.floats()[3:20, 32:64]
    share = whole.row_range(1, 30).column_range(32, 64).row_range(2, 19)
    np.testing.assert_array_equal(np.concatenate(list(share.blocks())), expected)
    np.testing.assert_array_equal(share.origin.rows(share.origin.columns(whole.floats())), expected)
    codes, scales, minimums = np.split(np.concatenate(list(share.blocks(codes=True))), [32, 33], 1)
    np.testing.assert_array_equal(codes * scales - minimums, expected)
    assert whole.column_range(16, 48).quant_format is None


def test_scales_that_do_not_fit_are_named(tiny, tmp_path):
    folder, _ = write_pair(tiny("llama"), tmp_path, gptq)
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.g_idx"
    save_file(tensors | {name: tensors[name] + np.int32(9)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"model\.safetensors: scales .* do not fit"):
        LLM(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, r"gptq \(3 bits"),
        ({"quant_method": "awq", "version": "gemv"}, r"awq \(gemv"),
        ({"group_size": 64, "bits": 4}, "mlx"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"type": "float", "num_bits": 4}}},
            },
            r"compressed-tensors \(float4",
        ),
    ],
)
def test_other_methods_are_refused_with_advice(tiny, tmp_path, settings, named):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    with pytest.raises(ModelError, match=f"{named}.*--dtype int4, or its GGUF"):
        LLM(folder)
