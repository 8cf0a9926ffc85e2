"""AWQ, GPTQ, W4A16 and W8A8 give what the floats that they stand for give."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.families import FAMILIES
from support.media import picture, user
from support.oracle import edit_json, greedy
from support.quantise import awq, compressed, gptq, gptq_v2, w8a8, write_pair

from glisk import LLM, ModelError

BY_ROW = {"bits": 8, "size": None, "symmetric": True}


def answer(llm):
    parts = [picture(90, 60)] if llm._runtime.network.encoders else []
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
    for device in (torch_device, "cpu"):
        ours, exact = (answer(load(f, dtype="float32", device=device)) for f in (packed, floats))
        assert ours == exact
    default = load(packed)
    assert ("4 bits" in default._runtime.network.ops.description) == keeps_codes
    # Rounding these weights to 4 bits again would move a logprob by 0.5 and more.
    near, wanted = answer(default).logprobs[0], exact.logprobs[0]
    assert max(abs(near[t].logprob - wanted[t].logprob) for t in near.keys() & wanted) < 0.2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(load, tiny, tmp_path, family):
    packed, floats = write_pair(tiny(family), tmp_path, compressed, size=16)
    assert answer(load(packed, dtype="float32")) == answer(load(floats, dtype="float32"))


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
