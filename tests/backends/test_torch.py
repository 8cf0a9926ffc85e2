"""The torch back end around its kernels: sampling, copies, memory, and how it is chosen."""

import inspect
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.visual import picture, user

from glisk import LLM, EngineError, InputError, ModelError
from glisk.backends import selector
from glisk.backends.cpu import sampler
from glisk.backends.cpu.ops import CpuOps
from glisk.backends.defaults import gpu_defaults
from glisk.backends.ops import Backend
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.backends.torch import memory
from glisk.backends.torch.graphs import GraphRunner
from glisk.backends.torch.ops import TorchOps
from glisk.loading import load as loading
from glisk.models.vision.vit import Vit
from glisk.step import CacheKind


def random_rule(rng, size):
    def sometimes(value, otherwise):
        return value if rng.random() < 0.4 else otherwise

    some = rng.choice(size, 9, replace=False).tolist()
    allowed = np.isin(np.arange(size), sometimes(some[6:], some))
    return SamplingRule(
        temperature=sometimes(0, rng.uniform(0.3, 2)),
        top_k=sometimes(int(rng.integers(1, 2 * size)), 0),
        top_p=sometimes(rng.random(), 1),
        min_p=sometimes(rng.random(), 0),
        draw=rng.random(),
        repetition_penalty=1.7,
        repeated=sometimes(some[:4], ()),
        offsets=sometimes(dict.fromkeys(some[2:7], 2.5), {}),
        banned=sometimes(some[5:], ()),
        allowed=sometimes(np.packbits(allowed, bitorder="little"), None),
        logprobs=sometimes(int(rng.integers(6)), None),
    )


def test_the_sampler_agrees_with_the_cpus(torch_device):
    ops, rng = (
        TorchOps(torch_device.removeprefix("torch-"), "float32", "plain"),
        np.random.default_rng(0),
    )
    for _ in range(200):
        logits = 2 * rng.standard_normal((rng.integers(1, 6), 43), np.float32)
        rules = [random_rule(rng, 43) for _ in logits]
        expected = map(sampler.sample, logits, rules)
        for ours, theirs in zip(ops.sample(ops.tensor(logits), rules), expected, strict=True):
            assert ours.token == theirs.token
            near = [replace(s, logprob=pytest.approx(s.logprob, abs=1e-5)) for s in theirs.scores]
            assert list(ours.scores) == near
    rows = ops.tensor(np.array([[1, np.nan], [0, 1]]))
    assert ops.sample(rows, [SamplingRule(temperature=1), SamplingRule()]) == [
        None,
        SampledToken(1),
    ]


@pytest.mark.parametrize("where", ["tower", "decoder"])
def test_running_out_of_memory_fails_one_request(load, torch_device, monkeypatch, where):
    llm = load("qwen2_vl", device=torch_device, dtype="float32")
    ops, small = runtime_of(llm).runner.ops, user("Hello")
    expected, attend = llm.chat(small, greedy(40))[0].outputs[0].token_ids, ops.attend

    def limited(qkv, *rest):
        if len(qkv) > 100:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return attend(qkv, *rest)

    monkeypatch.setattr(ops, "attend", limited)
    stream = llm.stream_chat(small, greedy(40))
    first = next(stream)
    with pytest.raises(EngineError, match="out of memory"):
        llm.chat(user(picture(224, 224) if where == "tower" else "long " * 40), greedy(2))
    assert [output.outputs[0].token_ids[0] for output in [first, *stream]] == expected


class TestSizingThePool:
    """CUDA's memory counters are stand-ins here, for a card of 8 GiB."""

    PEAK, OURS = 700 << 20, 1 << 30

    @pytest.fixture(autouse=True)
    def _card(self, monkeypatch):
        def choose(device, dtype, threads, utilization, eager, decode_threads):
            ops = TorchOps("cpu", "float32", "plain")
            ops.defaults, ops.memory = (
                gpu_defaults(8 << 30),
                memory.GpuMemory(ops.device, utilization),
            )
            return ops

        self.free, self.pieces, encode = 7 << 30, [], Vit.encode
        monkeypatch.setattr(loading, "create_backend", choose)
        monkeypatch.setattr(
            Vit, "encode", lambda v, p: self.pieces.append(p[0].shape) or encode(v, p)
        )
        for name, function in {
            "mem_get_info": lambda _: (self.free, 8 << 30),
            "memory_reserved": lambda _: self.OURS,
            "max_memory_reserved": lambda _: self.OURS + self.PEAK,
            "reset_peak_memory_stats": lambda _: None,
            "empty_cache": lambda: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def pool_bytes(self, llm):
        pool = runtime_of(llm).engine.caches.groups[CacheKind.FULL].pool
        return pool.size * runtime_of(llm).runner.block_bytes(CacheKind.FULL)

    def test_it_gets_what_the_profile_run_leaves(self, load):
        llm = load("qwen2_5_vl", gpu_memory_utilization=0.5, max_num_batched_tokens=64)
        assert self.pool_bytes(llm) == (4 << 30) - self.OURS - self.PEAK - memory.RESERVE_BYTES
        assert set(self.pieces) == {(1, 224, 224, 3)}  # 64 embeddings, the checkpoint's limit.

    def test_other_programs_memory_is_left_alone(self, load):
        self.free = 2 << 30
        llm = load("smolvlm", max_num_batched_tokens=64)
        assert self.pool_bytes(llm) == self.free - self.PEAK - memory.RESERVE_BYTES
        assert set(self.pieces) == {(1, 32, 32, 3)}  # One tile, not the picture with its markers.

    def test_the_largest_graph_is_recorded_for_the_measurement(self, load, monkeypatch):
        sizes = []
        graphs = GraphRunner(lambda: lambda step: sizes.append(len(step())) or step)
        monkeypatch.setattr(TorchOps, "graphs", property(lambda _: graphs, lambda *_: None), False)
        load("llama", max_num_seqs=20, max_num_batched_tokens=64)
        assert sizes == [24]
        assert not graphs._graphs

    def test_too_small_a_share_is_named(self, tiny):
        with pytest.raises(ModelError, match="raise gpu_memory_utilization"):
            LLM(tiny("llama"), gpu_memory_utilization=0.2, max_num_batched_tokens=64)


@pytest.mark.parametrize("ops_class", [CpuOps, TorchOps])
def test_each_back_end_has_the_protocols_methods(ops_class):
    """`choose` casts, so mypy does not check this."""
    for name, method in inspect.getmembers(Backend, inspect.isfunction):
        if not name.startswith("_"):
            wanted = inspect.signature(method).parameters
            assert list(inspect.signature(getattr(ops_class, name)).parameters) == list(wanted)


def test_choosing_a_device(monkeypatch):
    monkeypatch.setattr(selector, "_has_driver", lambda: False)
    assert selector.resolve_device("auto", "auto") == "cpu"
    with pytest.raises(InputError, match="no NVIDIA driver"):
        selector.create_backend("cuda", "auto", None, 0.9, False)
    with pytest.raises(InputError, match="int4 is for device cpu"):
        selector.create_backend("torch-cpu", "int4", None, 0.9, False)
    monkeypatch.setattr(selector, "_has_driver", lambda: True)
    monkeypatch.setattr(selector, "cuda_unavailable_reason", lambda: None)
    assert [selector.resolve_device("auto", dtype) for dtype in ("auto", "int8")] == ["cuda", "cpu"]


def test_the_cpu_back_end_never_imports_torch(tiny):
    program = (
        "import sys, glisk; glisk.LLM(sys.argv[1], device='cpu'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny("llama")]) == b"False\n"
