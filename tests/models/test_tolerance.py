"""The measurement that chooses a tower's approximations at its first load."""

import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.engines import runtime_of

from glisk.backends.ops import Approximation
from glisk.config.settings import Settings
from glisk.loading.identity import model_fingerprint
from glisk.loading.load import load as load_model
from glisk.models.vision import tolerance
from glisk.models.vision.tolerance import ERROR_BUDGET, MAX_ERROR, Trial, choose

INT8, LONG = Approximation.INT8_ATTENTION, Approximation.LONG_SUMS


def has_int8_attention(llm):
    (choices,) = runtime_of(llm).runner.ops.approximate.choices
    return [INT8 in Approximation(int(block)) for block in choices]


def scaled(tiny, folder, factors):
    """Copies a checkpoint, with the tower's tensors that have these names multiplied."""
    shutil.copytree(tiny("smolvlm"), folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        for part, factor in factors.items():
            if "vision_model" in name and part in name:
                tensor *= factor
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_the_smallest_errors_are_taken_until_the_budget_is_spent():
    error = MAX_ERROR * 0.9
    affordable = int(ERROR_BUDGET / error)
    trials = [Trial(error, block, INT8) for block in range(affordable + 2)]
    trials += [Trial(0, 0, LONG), Trial(np.inf, 1, LONG)]
    assert choose(trials, affordable + 2) == [INT8 | LONG, *[INT8] * (affordable - 1), 0, 0]
    assert choose([Trial(1.1 * MAX_ERROR, 0, INT8)], 1) == [0]


def test_only_a_block_whose_attention_is_too_sharp_keeps_16_bits(load, tiny, tmp_path):
    assert all(has_int8_attention(load(scaled(tiny, tmp_path / "soft", {"q_proj": 0.1}))))
    sharp = scaled(tiny, tmp_path / "sharp", {"q_proj": 0.1, "layers.0.self_attn.k_proj": 3000})
    first, *rest = has_int8_attention(load(sharp))
    assert not first and all(rest)


@pytest.mark.parametrize("model", ["qwen3_vl", "openai/whisper-tiny"])
def test_a_tower_is_measured_once_and_alike_with_any_threads(load, monkeypatch, tmp_path, model):
    monkeypatch.setattr("glisk.backends.cpu.packed.MIN_FILE_BYTES", 0)
    with mock.patch.object(tolerance, "choose", wraps=choose) as chosen:
        for folder, threads in (("one", 1), ("one", 2), ("other", 3)):
            monkeypatch.setenv("GLISK_PACKED_DIR", str(tmp_path / folder))
            assert any(has_int8_attention(load(model, threads=threads)))
    first, other = chosen.call_args_list
    assert first == other


def test_the_choices_are_part_of_the_identity_of_caches(tiny, monkeypatch):
    def identity():
        model = load_model(Settings(model=str(tiny("qwen3_vl")), device="cpu"))
        return model_fingerprint(model.checkpoint, model.tensors, model.runner.ops)

    measured = identity()
    assert identity() == measured
    monkeypatch.setattr(tolerance, "MAX_ERROR", -1)
    assert identity() != measured


def test_float32_is_not_measured(load):
    with mock.patch.object(tolerance, "run_trials", side_effect=AssertionError):
        assert runtime_of(load("qwen3_vl", dtype="float32")).runner.ops.approximate is None
