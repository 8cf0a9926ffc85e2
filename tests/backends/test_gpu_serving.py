"""What serving on a GPU needs beside right kernels: it survives or reports faults, gives memory
back, and keeps the host out of the loop. Without a GPU, counts stand in for times.
"""

import contextlib
import gc
import shutil
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.checkpoints.oracle import greedy
from support.engines import chat_at_once, runtime_of
from support.media.visual import picture, user
from torch.utils._python_dispatch import TorchDispatchMode

from glisk import LLM, EngineError, SamplingParams, StructuredOutputsParams
from glisk.backends.cpu import sampler as cpu_sampler
from glisk.backends.defaults import gpu_defaults
from glisk.backends.sampling import SamplingRule
from glisk.backends.torch import sampler
from glisk.backends.torch.ops import TorchOps
from glisk.backends.torch.staging import Staging
from glisk.cli.arguments import parse
from glisk.cli.commands import serve
from glisk.config.settings import Settings
from glisk.loading import memory
from glisk.models.encoder import run_to_end
from glisk.models.runner import LocalModelRunner
from glisk.models.vision.vit import Vit
from glisk.step import CacheKind

HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2"}


class Launches(TorchDispatchMode):
    """Notes each operation that is more than a view, with its first argument's shape."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not operation.is_view:
            shape = tuple(getattr(arguments[0], "shape", ())) if arguments else ()
            self.seen.append((operation.overloadpacket.__name__, shape))
        return operation(*arguments, **options or {})

    def shapes(self, name):
        return [shape for own, shape in self.seen if own == name]

    def count(self, *names):
        return sum(name in names for name, _ in self.seen)


@pytest.fixture
def events(monkeypatch):
    """The back end's steps, uploads and waits, in order."""
    seen = []

    def noting(name, function):
        return lambda *arguments: seen.append(name) or function(*arguments)

    download = sampler.start_download
    monkeypatch.setattr(sampler, "start_download", lambda x: noting("wait", download(x)))
    for owner, method, name in [
        (LocalModelRunner, "forward", "forward"),
        (Staging, "send", "upload"),
        (TorchOps, "synchronize", "wait"),
        (TorchOps, "numpy", "wait"),
    ]:
        monkeypatch.setattr(owner, method, noting(name, getattr(owner, method)))
    return seen


def test_a_fault_of_the_device_ends_the_engine(tiny, torch_device, monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with LLM(tiny("llama"), device=torch_device, kv_cache_memory_bytes=1 << 20) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(TorchOps, "attend", broken)
            patch.setattr(TorchOps, "synchronize", broken)
            with pytest.raises(EngineError, match=r"the engine died: .*illegal memory access"):
                llm.generate("Hello there", greedy(3))
        assert "illegal memory access" in str(runtime_of(llm).stopped)
        with pytest.raises(EngineError, match="the engine died"):
            llm.generate("a", greedy(3))


def test_closing_gives_the_memory_back(tiny, torch_device, monkeypatch):
    llm = LLM(tiny("qwen3_vl"), device=torch_device, kv_cache_memory_bytes=1 << 20)
    llm.chat(user(picture(64, 64), "What?"), greedy(3))
    runner = runtime_of(llm).runner
    held = [runner.decoder, runner.encoders["vision"], *runner.decoder.caches(CacheKind.FULL)]
    held = list(map(weakref.ref, held))
    del runner
    alive = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive.append([r() for r in held]))
    gc.disable()
    try:
        llm.close()
    finally:
        gc.enable()
    assert alive == [[None] * len(held)]


def test_a_model_that_overflows_float16_runs_in_bfloat16(
    load, tiny, tmp_path, torch_device, caplog
):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    name = next(name for name in weights if name.endswith("0.post_feedforward_layernorm.weight"))
    weights[name] += 1e5
    save_file(weights, folder / "model.safetensors")
    answers = [
        load(folder, device=torch_device, dtype=dtype).generate("Hi", greedy(4))[0].outputs
        for dtype in ("float16", "bfloat16")
    ]
    assert answers[0] == answers[1]
    assert "overflows float16, so it runs in bfloat16" in caplog.text
    assert runtime_of(load("llama", device=torch_device, dtype="float16")).runner.ops.dtype is (
        torch.float16
    )


def test_every_thread_that_runs_the_model_selects_its_device(load, torch_device, monkeypatch):
    selected = threading.local()
    on_device, linear, load_linear = TorchOps.on_device, TorchOps.linear, TorchOps.load_linear
    calls = []

    @contextlib.contextmanager
    def selecting(ops):
        selected.now = True
        with on_device(ops):
            yield
        selected.now = False

    def noting(function):
        return lambda *a, **k: calls.append(getattr(selected, "now", False)) or function(*a, **k)

    monkeypatch.setattr(TorchOps, "on_device", selecting)
    monkeypatch.setattr(TorchOps, "linear", noting(linear))
    monkeypatch.setattr(TorchOps, "load_linear", noting(load_linear))
    load("smolvlm", device=torch_device).chat(user(picture(40, 40), "What?"), greedy(2))
    assert set(calls) == {True}


@pytest.mark.parametrize(
    ("gibibytes", "expected"), [(24, (256, 2048, 768 << 20)), (80, (1024, 8192, 2560 << 20))]
)
def test_defaults_follow_the_card_unless_the_user_chose(gibibytes, expected):
    def limits(**options):
        settings = Settings.of("a/model", options)
        ops = SimpleNamespace(defaults=gpu_defaults(gibibytes << 30))
        return (
            memory.max_num_seqs(settings, ops),
            memory.step_tokens(settings, ops),
            memory.encoder_cache_bytes(
                settings, SimpleNamespace(is_encoder_decoder=False, transducer=None), ops
            ),
        )

    assert limits() == expected
    usual = {"max_num_seqs": 32, "max_num_batched_tokens": 256, "encoder_cache_bytes": 256 << 20}
    assert limits(**usual) == tuple(usual.values())


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_vl_moe"])
def test_a_step_is_queued_before_the_tokens_of_the_last_are_read(
    load, torch_device, events, family
):
    llm = load(family, device=torch_device, speculation=False)
    llm.generate("a", greedy(2))
    events.clear()
    llm.generate(
        {"prompt_token_ids": [5]}, SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    )
    steps = " ".join(events)
    assert steps == "forward upload " + "forward upload wait " * 3 + "wait"


def test_overlap_changes_no_answer_under_grammars_penalties_and_stops(load, torch_device):
    params = [
        SamplingParams(seed=1, max_tokens=40, repetition_penalty=1.4, frequency_penalty=0.7),
        SamplingParams(seed=2, max_tokens=40, stop="c", top_k=5, logit_bias={7: 2}),
        SamplingParams(seed=3, structured_outputs=StructuredOutputsParams(regex="[a-f]{9}!")),
        SamplingParams(seed=4, n=3, max_tokens=17, top_p=0.8),
    ]
    questions = [user(f"Question {number}") for number in range(len(params))]
    overlapping, waiting = (
        load("qwen3_vl", device=torch_device, dtype="float32", speculation=False) for _ in "ab"
    )
    assert runtime_of(overlapping).engine._executor.overlaps
    runtime_of(waiting).engine._executor.overlaps = False
    ours, theirs = (chat_at_once(llm, questions, params) for llm in (overlapping, waiting))
    assert [output.outputs for output in ours] == [output.outputs for output in theirs]


def test_drafts_are_still_checked_where_they_pay(load, torch_device):
    llm = load("llama", device=torch_device, dtype="float32")
    letters = StructuredOutputsParams(regex="[a-f ]+")
    params = {"seed": 1, "min_tokens": 60, "max_tokens": 60, "structured_outputs": letters}
    expected = llm.generate("a", SamplingParams(**params))[0].outputs[0]
    predicted = llm.generate("a", SamplingParams(**params, prediction=expected.text))[0].outputs[0]
    assert predicted.token_ids == expected.token_ids
    assert runtime_of(llm).engine.stats.accepted_draft_tokens > 20


def test_all_waiting_tiles_are_one_batch_with_one_wait(load, torch_device, events, monkeypatch):
    llm = load("smolvlm", device=torch_device, max_num_batched_tokens=2048)
    batches, encode = [], Vit.encode
    monkeypatch.setattr(Vit, "encode", lambda vit, p: batches.append(len(p)) or encode(vit, p))
    events.clear()
    questions = [user(picture(90, 60, seed), "What?") for seed in (1, 2)]
    runtime_of(llm).engine.caches._prefix_caching = False  # Or the second waits for the first.
    outputs = chat_at_once(llm, questions, greedy(1))
    tiles = sum(output.metrics.pieces_encoded for output in outputs)
    assert batches == [tiles] and tiles >= 8
    assert Counter(events)["forward"] == 2  # The text before the pictures, and then the rest.
    assert Counter(events)["wait"] == 2  # For the tower, and for the tokens.
    assert runtime_of(llm).engine.stats.piece_hits == 0


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl", "gemma4", "llama4"])
def test_a_batch_of_pieces_is_cut_on_the_device(load, torch_device, monkeypatch, family):
    llm = load(family, device=torch_device, dtype="float32")
    input_processor, runner = runtime_of(llm).input_processor, runtime_of(llm).runner
    runner.ops.slice_operations = 1e12
    pictures = [picture(150, 90, 1), picture(60, 200, 2), picture(64, 64, 3)]
    pieces = [
        pixels
        for image in pictures
        for pixels in input_processor.processor.image(image, input_processor.max_sizing).pixels
    ]
    alone = [run_to_end(runner.encode("vision", [piece]))[0] for piece in pieces]
    uploaded, add = [], Staging.add
    monkeypatch.setattr(Staging, "add", lambda *a: uploaded.append(add(*a)) or uploaded[-1])
    with Launches() as one:
        run_to_end(runner.encode("vision", pieces[:1]))
    uploaded.clear()
    with Launches() as all_together:
        together = run_to_end(runner.encode("vision", pieces))
    for ours, theirs in zip(together, alone, strict=True):
        np.testing.assert_allclose(ours.cpu(), theirs.cpu(), atol=2e-4, rtol=1e-4)
    products = "mm", "addmm", "addmm_"
    assert all_together.count(*products) == one.count(*products) > 0
    pixel_bytes = sum(piece.nbytes for piece in pieces)
    assert sum(s.host.nbytes for s in uploaded if s.host.dtype == np.uint8) == pixel_bytes
    assert sum(staged.host.nbytes for staged in uploaded) < 4 * pixel_bytes  # Floats alone are 4.


def test_a_piece_that_fails_in_a_batch_fails_alone(load, torch_device, monkeypatch):
    llm = load("qwen2_vl", device=torch_device, dtype="float32", enable_prefix_caching=False)
    small, large = (user(picture(side, side), "What?") for side in (56, 168))
    encode = Vit.encode

    def limited(vit, pieces):
        if any(piece.shape[1] > 100 for piece in pieces):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return encode(vit, pieces)

    monkeypatch.setattr(Vit, "encode", limited)
    engine = runtime_of(llm).engine
    with pytest.raises(EngineError, match="out of memory"):
        chat_at_once(llm, [small, large], greedy(3))
    assert (engine.stats.pieces_encoded, engine.stats.generated_tokens) == (1, 3)


def test_the_sampler_sorts_only_rows_that_have_top_p_alone(torch_device):
    ops = TorchOps(torch_device.removeprefix("torch-"), "float32", "plain")
    size = 5000
    values = 3 * np.random.default_rng(0).standard_normal((5, size), np.float32)
    mask = np.full(size // 8, 0b1010_1010, np.uint8)
    rules = [
        SamplingRule(allowed=mask),
        SamplingRule(temperature=1, draw=0.4),
        SamplingRule(temperature=1, top_k=20, top_p=0.8, draw=0.5),
        SamplingRule(temperature=2, top_p=0.9, draw=0.6),
        SamplingRule(temperature=1, top_k=50, draw=0.7),
    ]
    logits = ops.tensor(values)
    with Launches() as launches:
        samples = ops.sample(logits, rules)
    assert samples == list(map(cpu_sampler.sample, values, rules))
    assert (launches.shapes("sort"), launches.shapes("topk")) == ([(1, size)], [(2, size)])
    assert not launches.count(*HOST_READS)
    with Launches() as launches:
        ops.sample(logits, [SamplingRule()] * 5)
    assert not launches.count("sort", "topk", "cumsum", "exp")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], 256),
        (["--max-num-seqs", "1024"], 2048),
        (["--max-num-seqs", "1024", "--max-queued-requests", "9"], 9),
    ],
)
def test_the_servers_queue_can_fill_the_batch(tiny, monkeypatch, flags, expected):
    queues = []

    def create_app(runtime, names, keys, limits):
        runtime.close()
        queues.append(limits.max_queued_requests)

    monkeypatch.setattr(serve, "create_app", create_app)
    monkeypatch.setattr(serve.serving, "run", lambda *_: None)
    serve.run(parse(["serve", str(tiny("llama")), "--device", "cpu", "--port", "0", *flags]))
    assert queues == [expected]
