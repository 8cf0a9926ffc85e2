"""Chunking, batching, caching, preemption and threads change no bit of an answer on the CPU back
end. On torch, where the order of sums follows the shapes, they move logprobs by float noise only.
"""

import functools
import random
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.engines import block_sizes, chat_at_once, runtime_of
from support.media.visual import VideoCase, movie, picture, user

from glisk import EngineError, SamplingParams
from glisk.backends.cpu import _kernels

FAMILIES = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
FAMILIES += ["qwen3_5", "qwen3_vl_moe", "ernie4_5_vl_moe", "glm4v"]
FAMILIES += ["qwen3_5_moe", "gemma4", "gemma4_moe", "gemma4_unified", "internvl"]
STILLS_ONLY = ["gemma3", "paddleocr_vl", "hunyuan_vl", "llama4", "dots_ocr", "kimi_vl"]
TEXT_ONLY = ["deepseek_v3", "granite_swa", "bloom"]
FRAME_BY_FRAME = ["ovis2_5", "Keye"]  # A small context would give them fewer frames of CLIP.
FAMILIES += [*FRAME_BY_FRAME, *STILLS_ONLY, *TEXT_ONLY]
PICTURES = [picture(150, 90, 1), picture(60, 200, 2), picture(40, 40, 3)]
CLIP = movie(100, 60, 8, 2)


def workload(rng, family, count):
    clip = VideoCase(CLIP.frames[:2], 2) if family in FRAME_BY_FRAME else CLIP
    media = PICTURES + [clip] * (family not in STILLS_ONLY)
    if family in TEXT_ONLY:
        media = ["A few words stand for a picture. ", "So do these."]
    conversations, params = [], []
    for _ in range(count):
        parts = [rng.choice(["", "Look. ", "A longer opening, shared by some. " * 9])]
        for _ in range(rng.randrange(3)):
            parts += [rng.choice(media), rng.choice(["", "\n", "and"])]
        conversations.append(user(*parts, rng.choice(["Why?", "What is it?"])))
        params.append(
            SamplingParams(
                temperature=rng.choice([0, 1]),
                seed=rng.randrange(99),
                presence_penalty=rng.choice([0, 0.5]),
                max_tokens=rng.randint(1, 90),
                logprobs=3,
            )
        )
    return conversations, params


def assert_same(outputs, expected, device):
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.prompt_token_ids == theirs.prompt_token_ids
        ours, theirs = ours.outputs[0], theirs.outputs[0]
        assert ours.token_ids == theirs.token_ids
        if device == "cpu":
            assert ours == theirs
        for token, a, b in zip(ours.token_ids, ours.logprobs, theirs.logprobs, strict=True):
            assert a[token].logprob == pytest.approx(b[token].logprob, abs=5e-4)


def check(load, family, dtype, seed, device="cpu"):
    load = functools.partial(load, device=device)
    rng = random.Random(seed)
    conversations, params = workload(rng, family, 8 if device == "cpu" else 4)
    simplest = {"enable_prefix_caching": False, "speculation": False, "threads": 1}
    plain = load(family, dtype=dtype, max_num_batched_tokens=4096, **simplest)
    expected = [plain.chat(*pair)[0] for pair in zip(conversations, params, strict=True)]
    block_bytes, state_bytes = block_sizes(plain)
    blocks = max(len(output.prompt_token_ids) + 91 for output in expected) // 16 + 1
    states = 0
    if state_bytes:  # They take half of the memory, and limit how many sequences run.
        states = blocks * block_bytes // state_bytes
    stressed = load(
        family,
        dtype=dtype,
        threads=rng.choice([2, 3, 8] if device == "cpu" else [1]),
        max_num_batched_tokens=rng.choice([3, 7, 33, 200] if device == "cpu" else [7, 13]),
        kv_cache_memory_bytes=blocks * block_bytes + states * state_bytes,
        encoder_cache_bytes=rng.choice([1, 20_000, 10**7]),
    )
    runtime_of(stressed).runner.ops.slice_operations = 1
    crowd = (
        [user(f"{i}") for i in range(12 if device == "cpu" else 8)],
        SamplingParams(temperature=0, max_tokens=70, ignore_eos=True, logprobs=0),
    )
    long_ones = chat_at_once(stressed, *crowd)
    assert_same(long_ones[-2:], [plain.chat(c, crowd[1])[0] for c in crowd[0][-2:]], device)
    for _ in range(2):
        assert_same(stressed.chat(conversations, params), expected, device)
    stats = runtime_of(stressed).engine.stats
    assert stats.prefix_hits > 0
    return stats.preemptions


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_to_the_bit(load, family, dtype):
    assert sum(check(load, family, dtype, seed) for seed in range(2)) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_on_torch(load, family, torch_device):
    assert check(load, family, "float32", 0, torch_device) > 0


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_8_bit_activations(load, monkeypatch, family):
    monkeypatch.setattr("glisk.backends.cpu.weights.MIN_W8A8_INPUTS", 0)
    assert check(load, family, "auto", 0) > 0


@pytest.mark.parametrize("dtype", ["int4", "int6"])
def test_narrow_weights(load, dtype):
    assert check(load, "qwen3_vl", dtype, 0) > 0


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "internvl", "ernie4_5_vl_moe"])
def test_64_threads_encode_pieces_together_and_decode_on_fewer(load, monkeypatch, family):
    monkeypatch.setattr("glisk.backends.cpu.weights.MIN_W8A8_INPUTS", 0)
    monkeypatch.setattr("glisk.models.vision.tolerance.MAX_ERROR", 1)
    monkeypatch.setattr("glisk.models.vision.tolerance.ERROR_BUDGET", 1)
    conversations, params = workload(random.Random(0), family, 8)
    expected = load(family, threads=1).chat(conversations, params)
    many = load(family, threads=64, decode_threads=24)
    (tower,) = runtime_of(many).runner.encoders.values()
    with mock.patch.object(tower, "encode", wraps=tower.encode) as encode:
        assert_same(chat_at_once(many, conversations, params), expected, "cpu")
    assert max(len(call.args[0]) for call in encode.call_args_list) > 1


@pytest.mark.parametrize("kernel_set", _kernels.runnable_sets()[1:])
def test_with_the_other_kernel_sets(load, monkeypatch, kernel_set):
    monkeypatch.setenv("GLISK_KERNELS", kernel_set)
    assert check(load, "qwen3_vl", "auto", 0) > 0


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_request_that_is_not_finite_fails_alone(load, tiny, tmp_path, device, poison):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][7] = poison
    save_file(weights, folder / "model.safetensors")
    llm, params = load(folder, dtype="float32", device=device), SamplingParams(seed=1, max_tokens=6)
    clean = {"prompt_token_ids": [1, 2, 3]}
    expected = llm.generate(clean, params)[0].outputs
    for ids in ([4] * 12 + [7], [4] * 12 + [7, 4, 4]):
        with pytest.raises(EngineError, match="no finite logit"):
            llm.generate({"prompt_token_ids": ids}, params)
        assert llm.generate(clean, params)[0].outputs == expected


def test_pausing_the_tower_changes_nothing(load):
    conversation, params = (
        user(picture(420, 400)),
        SamplingParams(temperature=0, max_tokens=3, logprobs=5),
    )
    whole, sliced = (load("qwen2_5_vl", mm_processor_kwargs={"max_pixels": 200_000}) for _ in "ab")
    runtime_of(sliced).runner.ops.slice_operations = 1
    assert (
        whole.chat(conversation, params)[0].outputs == sliced.chat(conversation, params)[0].outputs
    )
