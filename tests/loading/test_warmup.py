"""What a GPU does before it serves, and what a decode step then costs its host. No kernel runs."""

import threading
from collections import Counter

import pytest
from support.checkpoints.audio_families import RATE, audio
from support.checkpoints.audio_models import audio_model
from support.checkpoints.oracle import greedy
from support.checkpoints.quantise import assert_alike, awq, write_pair
from support.engines import runtime_of
from support.media.visual import movie, picture, user

from glisk import LLM, EngineError, SamplingParams
from glisk.backends.batch_sizes import batch_sizes, padded_rows
from glisk.backends.torch.ops import TorchOps
from glisk.backends.torch.staging import Staging
from glisk.loading import draft
from glisk.models.runner import LocalModelRunner
from glisk.step import CacheKind, Chunk, Readout

DryRun = pytest.importorskip("support.kernels.launches").DryRun
LIMITS = {"max_num_seqs": 40, "max_num_batched_tokens": 100}


def text(length):
    return {"prompt_token_ids": [length] * length}


def serve_text(llm):
    """Batches shrink from 40 sequences to one, beside prompts of many lengths."""
    lengths = [1, 2, 3, 5, 9, 17, 33, 150, *[4] * 32]
    params = [SamplingParams(max_tokens=2 + i // 2, ignore_eos=True) for i in range(len(lengths))]
    llm.generate([text(length) for length in lengths], params)
    for length in (1, 2, 6, 70):
        llm.generate(text(length), SamplingParams(max_tokens=2, prompt_logprobs=1))


def serve_pictures(llm):
    for sizes in ([(20, 20)], [(64, 30)], [(300, 230)], [(40, 40), (90, 60), (33, 200)]):
        llm.chat(user(*(picture(*size) for size in sizes), "?"), greedy(1))


def serve_clips(llm):
    serve_pictures(llm)
    llm.chat(user(movie(90, 70, 8, 2), "?"), greedy(1))


def assert_adds_nothing(dry, serve):
    warmed, captures = set(dry.launches), list(dry.captures)
    dry.launches.clear()
    serve()
    assert dry.launches
    assert set(dry.launches) <= warmed
    assert dry.captures == captures


@pytest.mark.parametrize(
    ("family", "serve_media"),
    [
        ("qwen2_5_vl", serve_clips),
        ("qwen3_5_moe", serve_pictures),
        ("gemma4_moe", serve_pictures),
        ("ernie4_5_vl_moe", serve_pictures),
        ("deepseek_v3", lambda llm: None),
    ],
)
def test_serving_compiles_and_records_nothing(load, monkeypatch, family, serve_media):
    dry = DryRun(monkeypatch)
    llm = load(family, **LIMITS)
    assert_adds_nothing(dry, lambda: (serve_text(llm), serve_media(llm)))


def test_without_a_warm_up_it_does(load, monkeypatch):
    dry = DryRun(monkeypatch, warms_up=False)
    llm = load("llama", **LIMITS)
    llm.generate(text(100), greedy(2))
    with pytest.raises(AssertionError):
        assert_adds_nothing(dry, lambda: serve_text(llm))


@pytest.mark.parametrize("eager", [False, True])
def test_codes_compile_at_start(load, tiny, tmp_path, monkeypatch, eager):
    dry = DryRun(monkeypatch)
    packed, _ = write_pair(tiny("qwen3_moe"), tmp_path, awq)
    llm = load(packed, enforce_eager=eager, **LIMITS)
    assert dry.captures == ([] if eager else [48, 32, 24, 16, 8, 4, 2, 1])
    assert_adds_nothing(dry, lambda: serve_text(llm))


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_drafters_compile_at_start(load, tiny, monkeypatch, method):
    dry = DryRun(monkeypatch)
    # Tiny checkpoints all have one size, at which a draft model would not be worth asking.
    monkeypatch.setattr(draft, "_size", lambda model: 10 if model.runner.encoders else 1)
    monkeypatch.setattr(draft, "DRAFT_CACHE_BYTES", 1 << 20)
    config = {"method": "mtp"} if method == "mtp" else {"model": tiny("qwen3")}
    llm = load("qwen3_5" if method == "mtp" else "qwen3_vl", speculative_config=config, **LIMITS)
    drafted = []
    forward = LocalModelRunner.forward
    monkeypatch.setattr(
        LocalModelRunner, "forward", lambda n, c: drafted.append(n) or forward(n, c)
    )
    assert_adds_nothing(dry, lambda: llm.generate([text(3), text(70)], greedy(12)))
    assert len(set(drafted)) == 2


@pytest.mark.parametrize("name", ["qwen2_audio", "gemma4"])
def test_a_tower_for_sound_compiles_at_start(load, monkeypatch, name):
    dry = DryRun(monkeypatch)
    llm = load(audio_model(name), **LIMITS)
    asked = [user(audio(seconds), "?") for seconds in (0.15, 0.3, 3)]
    assert_adds_nothing(dry, lambda: [llm.chat(messages, greedy(1)) for messages in asked])


def test_whisper_compiles_at_start(load, monkeypatch):
    dry = DryRun(monkeypatch)
    llm = load(audio_model("whisper"), **LIMITS)
    assert_adds_nothing(dry, lambda: llm.transcribe((audio(1).samples, RATE)))


def test_an_embedding_model_compiles_at_start(load, monkeypatch):
    dry = DryRun(monkeypatch)
    llm = load("qwen3", runner="pooling", **LIMITS)
    assert not dry.captures
    assert_adds_nothing(dry, lambda: [llm.embed("a" * length) for length in (1, 3, 150)])


def test_sizes_of_batch():
    assert len(batch_sizes(1024)) == 17
    for most in (1, 3, 24, 25, 256, 1000):
        recorded = list(map(padded_rows, batch_sizes(most)))
        assert recorded == sorted(set(map(padded_rows, range(1, most + 1))), reverse=True)
        assert most == batch_sizes(most)[0] <= recorded[0] < 2 * most


def test_it_runs_on_the_engines_thread_and_changes_no_answer(load, monkeypatch):
    asked = user(picture(90, 60), "Why?"), greedy(4)
    options = {"device": "torch-cpu", "max_num_seqs": 4, "max_num_batched_tokens": 40}
    expected = load("qwen3_5", **options).chat(*asked)[0].outputs[0]
    threads, forward, make = set(), LocalModelRunner.forward, TorchOps.__init__

    def noting(runner, chunks):
        threads.add(threading.current_thread().name)
        return forward(runner, chunks)

    def needing(ops, *arguments):
        make(ops, *arguments)
        ops.needs_warm_up = True

    monkeypatch.setattr(LocalModelRunner, "forward", noting)
    monkeypatch.setattr(TorchOps, "__init__", needing)
    load("qwen3_5")
    assert not threads  # The CPU back end has nothing to compile.
    llm = load("qwen3_5", **options)
    assert threads == {"glisk-engine"}
    assert_alike(llm.chat(*asked)[0].outputs[0], expected, 0.002)


def test_its_failure_is_raised_by_the_constructor(tiny, monkeypatch):
    def fail(*_):
        raise RuntimeError("ptxas is missing")

    DryRun(monkeypatch)
    monkeypatch.setattr(TorchOps, "attend", fail)
    before = set(threading.enumerate())
    with pytest.raises(EngineError, match=r"could not start: .*ptxas is missing"):
        LLM(tiny("llama"))
    assert "glisk-engine" not in {thread.name for thread in set(threading.enumerate()) - before}


def decode_step(llm, sequences):
    tables = dict.fromkeys(CacheKind, (0,))
    chunk = Chunk(0, [5], runtime_of(llm).input_processor.text_positions(1), (), tables, Readout(1))
    runtime_of(llm).runner.forward([chunk] * sequences)


@pytest.mark.parametrize(
    "family", ["qwen3_vl_moe", "gemma4_moe", "llama4", "deepseek_v3", "ernie4_5_vl_moe"]
)
def test_a_decode_step_with_experts_never_waits(load, monkeypatch, family):
    """Tensors on the meta device have no values, so the host cannot read one without an error."""
    dry, uploads, send = DryRun(monkeypatch, "meta", warms_up=False), [], Staging.send
    llm = load(family, language_model_only=True)
    monkeypatch.setattr(Staging, "send", lambda staging: uploads.append(1) or send(staging))
    for sequences in (1, 30):
        decode_step(llm, sequences)
        dry.launches.clear()
        uploads.clear()
        decode_step(llm, sequences)
        counts = Counter(launch.kernel for launch in dry.launches)
        layers = counts["_route"]
        assert counts["_list_members"] == counts["_add_results"] == layers > 0
        assert counts["_multiply"] == 2 * layers
        assert len(uploads) == (2 if family == "llama4" else 1)  # Its queries' scales go too.
    assert dry.captures == [1, 32]


def test_the_meta_device_shows_a_wait(load, monkeypatch):
    DryRun(monkeypatch, "meta", "plain", warms_up=False)
    llm = load("qwen3_moe", enforce_eager=True)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        decode_step(llm, 1)
