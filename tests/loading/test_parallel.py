"""One model on several ranks gives one process's answers, and no rank fails silently or stays."""

import json
import math
import multiprocessing
import random
import re
import shutil
import signal
from functools import partial

import psutil
import pytest
import torch
from engine.test_invariants import workload
from safetensors.numpy import load_file, save_file
from support.checkpoints.adapters import adapted_oracle
from support.checkpoints.oracle import greedy
from support.checkpoints.quantise import awq, write_pair
from support.engines import block_sizes, chat_at_once, runtime_of
from support.kernels import replaying
from support.media.visual import picture, user
from support.server import patches
from support.server.serving import ENDLESS, PATH, serve, until

from glisk import LLM, EngineError, InputError, LoRARequest, ModelError, SamplingParams
from glisk.backends.torch.ops import TorchOps
from glisk.checkpoint.weight_file import WeightFile
from glisk.loading.distributed.follower import follow
from glisk.loading.distributed.launch import LocalLauncher
from glisk.runtime import runtime
from glisk.step import CacheKind

TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
PIPELINE = {"pipeline_parallel_size": 2}
SPLITS = {"tensor": TENSOR, "expert": EXPERT, "pipeline": PIPELINE, "both": EXPERT | PIPELINE}
SPLITS["four"] = {"tensor_parallel_size": 4}


class Forked:
    """A `RankProcess` that need not import torch again."""

    program = staticmethod(follow)

    def __init__(self, rendezvous):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([follow.__module__, "glisk.backends.torch.collectives"])
        self.process = context.Process(target=self.program, args=[rendezvous])
        self.process.start()

    def has_ended(self):
        return not self.process.is_alive()

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def ranks(monkeypatch):
    """The processes that have been started. None may be left."""
    started = []

    class Forking(LocalLauncher):
        def launch(self, rendezvous):
            started.append(Forked(rendezvous))
            return started[-1]

    monkeypatch.setattr(runtime, "LocalLauncher", Forking)
    yield started
    assert all(rank.has_ended() for rank in started)


@pytest.fixture
def spread(ranks, load, torch_device):
    """`load`, on GPUs if the tests are to use them and there are enough."""

    def make(model, **options):
        count = math.prod(
            options.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline")
        )
        device = torch_device if torch.cuda.device_count() >= count else "torch-cpu"
        return load(model, device=device, dtype="float32", **options)

    return make


def assert_same(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        ours, theirs = ours.outputs[0], theirs.outputs[0]
        assert ours.token_ids == theirs.token_ids
        for token, a, b in zip(ours.token_ids, ours.logprobs, theirs.logprobs, strict=True):
            assert a[token].logprob == pytest.approx(b[token].logprob, abs=0.002)


@pytest.mark.parametrize(
    ("family", "split"),
    [
        *((family, "tensor") for family in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3")),
        *((family, "pipeline") for family in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3")),
        ("qwen3_vl_moe", "expert"),
    ],
)
def test_two_ranks_answer_as_one_process_does_under_preemption(spread, family, split):
    conversations, params = workload(random.Random(0), family, 3)
    crowd = [user(f"{number}") for number in range(6)]
    long = SamplingParams(temperature=0, max_tokens=70, ignore_eos=True, logprobs=0)
    whole = spread(family)
    expected = whole.chat(conversations, params)
    divided = spread(family, **SPLITS[split])
    assert_same(divided.chat(conversations, params), expected)
    runner = runtime_of(divided).runner
    sizes = {kind: runner.decoder.config.block_bytes(kind, runner.ops) for kind in CacheKind}
    room = 14 * (sizes[CacheKind.FULL] + sizes[CacheKind.SLIDING])
    room += min(room, 12 * sizes[CacheKind.STATE])
    tight = spread(family, kv_cache_memory_bytes=room, max_num_batched_tokens=13, **SPLITS[split])
    assert_same(chat_at_once(tight, crowd, long), whole.chat(crowd, long))
    assert runtime_of(tight).engine.stats.preemptions


@pytest.mark.parametrize(
    ("family", "split"),
    [
        *((family, "tensor") for family in ("qwen2_5_vl", "glm4v", "gemma4", "gemma4_moe")),
        *((family, "tensor") for family in ("llama4", "deepseek_v3", "granite_swa", "bloom")),
        *((family, "expert") for family in ("ernie4_5_vl_moe", "deepseek_v3", "gemma4_moe")),
        *((family, "pipeline") for family in ("ernie4_5_vl_moe", "bloom", "ovis2_5")),
        ("qwen3_5_moe", "both"),
        ("qwen3_vl", "four"),
    ],
)
def test_every_kind_of_layer_is_divided(spread, family, split):
    conversations, _ = workload(random.Random(1), family, 3)
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    expected = spread(family).chat(conversations, params)
    assert_same(spread(family, **SPLITS[split]).chat(conversations, params), expected)


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_prompt_logprobs_and_embeddings(spread, split):
    whole, divided = spread("llama"), spread("llama", **SPLITS[split])
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    ours, theirs = (llm.generate("Why is the sky blue?", params)[0] for llm in (divided, whole))
    for token, a, b in list(
        zip(ours.prompt_token_ids, ours.prompt_logprobs, theirs.prompt_logprobs, strict=True)
    )[1:]:
        assert a[token].logprob == pytest.approx(b[token].logprob, abs=0.002)
    ours, theirs = (
        spread("llama", runner="pooling", **options).embed("Blue.")[0].outputs.embedding
        for options in (SPLITS[split], {})
    )
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_ranks_warm_up_and_replay_padded_steps_together(ranks, load, torch_device, monkeypatch):
    if torch_device != "torch-cpu":
        pytest.skip("on a GPU every test records real graphs")
    prompts = [{"prompt_token_ids": [token]} for token in (5, 6, 7)]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    options = {"device": "torch-cpu", "max_num_seqs": 4, "max_num_batched_tokens": 4}
    expected = load("llama", **options).generate(prompts, params)
    monkeypatch.setattr(TorchOps, "__init__", replaying.init)
    monkeypatch.setattr(Forked, "program", staticmethod(replaying.follow))
    llm = load("llama", **options, **SPLITS["both"])
    assert len(runtime_of(llm).runner.ops.graphs._graphs) == 3
    assert_same(llm.generate(prompts, params), expected)


def test_four_bit_weights_are_divided_as_codes(spread, tiny, tmp_path):
    packed, _ = write_pair(tiny("llama"), tmp_path, awq)
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    divided = spread(packed, **TENSOR)
    assert_same(divided.chat(user("Why?"), params), spread(packed).chat(user("Why?"), params))
    assert "4 bits" in runtime_of(divided).runner.ops.arithmetic


def test_adapters_are_divided_too(spread, tiny, tmp_path):
    modules = r".*(_proj|qkv|attn\.proj|fc[12]|lm_head)"
    adapted_oracle(tiny("qwen3_vl"), tmp_path, target_modules=modules)
    questions = [user(picture(70, 50), "What is this?")] * 2
    loras = [LoRARequest("a", 1, tmp_path), None]
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    ours, theirs = (
        spread("qwen3_vl", enable_lora=True, **options).chat(questions, params, lora_request=loras)
        for options in (TENSOR, {})
    )
    assert_same(ours, theirs)
    assert ours[0].outputs[0].cumulative_logprob != ours[1].outputs[0].cumulative_logprob


def test_stored_blocks_are_found_again_by_the_same_split_alone(spread, tmp_path):
    question = user("A longer opening, of several blocks. " * 5)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    outputs = []
    for split in ("both", "both", "tensor"):
        with spread("qwen3_5", cache_dir=tmp_path, **SPLITS[split]) as llm:
            outputs += llm.chat(question, params)
    assert [output.num_cached_tokens > 0 for output in outputs] == [False, True, False]
    assert_same(outputs[1:], outputs[:1] * 2)


@pytest.mark.parametrize("split", ["tensor", "expert", "pipeline"])
def test_a_rank_reads_and_holds_only_its_share(spread, monkeypatch, split):
    held, read = [], []
    load_linear, read_bytes = TorchOps.load_linear, WeightFile.read
    monkeypatch.setattr(
        TorchOps, "load_linear", lambda o, s: held.append(s.inputs * s.outputs) or load_linear(o, s)
    )
    monkeypatch.setattr(WeightFile, "read", lambda f, *a: read.append(a[1]) or read_bytes(f, *a))
    totals = []
    for options in ({}, SPLITS[split]):
        llm = spread("qwen3_vl_moe", language_model_only=True, **options)
        runner = runtime_of(llm).runner
        blocks = runner.decoder.caches(CacheKind.FULL)
        totals.append((sum(held), sum(read), sum(cache[:, :1].numel() for cache in blocks)))
        held.clear()
        read.clear()
    weights, file_bytes, block = (part / whole for whole, part in zip(*totals, strict=True))
    assert weights < 0.7 and block <= 0.5
    assert file_bytes < 1 or split == "tensor"  # Columns are cut from whole rows.
    assert block_sizes(llm)[0] == 4 * totals[0][2]


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"tensor_parallel_size": 3}, "3 does not divide this model's 4 heads"),
        ("llama", {"pipeline_parallel_size": 5}, "layers cannot be divided among 5 stages"),
        ("gemma4", PIPELINE, "cannot be put in stages; use tensor_parallel_size"),
        ("llama", PIPELINE | {"enable_lora": True}, "not pipeline_parallel_size"),
        ("qwen3_5", TENSOR | {"speculative_config": {"method": "mtp"}}, "use a draft model"),
    ],
)
def test_what_cannot_be_divided_is_refused(spread, family, options, cause):
    with pytest.raises((InputError, ModelError), match=cause):
        spread(family, **options)


def test_a_rank_that_cannot_load_says_why(spread, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    last = json.loads((folder / "config.json").read_text())["num_hidden_layers"] - 1
    del weights[f"model.layers.{last}.mlp.down_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"rank 1 failed: .* has no tensor .*down_proj"):
        spread(folder, **PIPELINE)


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
@pytest.mark.parametrize(
    ("harm", "cause"), [(signal.SIGKILL, "rank 1 died"), (signal.SIGSTOP, "rank 1 is stuck")]
)
def test_a_dead_or_stuck_rank_fails_open_requests(tiny, ranks, monkeypatch, split, harm, cause):
    rank_group = runtime.RankGroup()
    monkeypatch.setattr(runtime, "RankGroup", lambda: rank_group)
    with LLM(tiny("llama"), device="torch-cpu", threads=1, **SPLITS[split]) as llm:
        start_sampling = TorchOps.start_sampling

        def harming(*arguments):
            psutil.Process(ranks[0].process.pid).send_signal(harm)
            rank_group.timeout = 300 if harm == signal.SIGKILL else 1
            return start_sampling(*arguments)

        monkeypatch.setattr(TorchOps, "start_sampling", harming)
        with pytest.raises(EngineError, match=f"the engine died: {cause}"):
            llm.generate("Hello", greedy(50))
        with pytest.raises(EngineError, match=cause):
            llm.generate("Hello", greedy(1))


def test_a_step_that_never_ends_is_noticed_though_every_rank_is_alive(tiny, ranks, monkeypatch):
    rank_group = runtime.RankGroup()
    monkeypatch.setattr(runtime, "RankGroup", lambda: rank_group)
    with LLM(tiny("llama"), device="torch-cpu", threads=1, **TENSOR) as llm:
        monkeypatch.setattr(
            rank_group, "tell", lambda *_: None
        )  # So rank 0 waits in a collective alone.
        rank_group.timeout = 3
        with pytest.raises(EngineError, match=r"stuck: .* 3 s \(distributed_timeout_seconds\)"):
            llm.generate("Hello", greedy(2))


def followers(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "follower" in " ".join(child.cmdline())]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


FLAGS = "--device", "torch-cpu", "--threads", 1, "--max-model-len", "auto"


def test_a_server_that_loses_a_rank_says_so_and_ends_with_the_others(tiny):
    slowly = partial(patches.slow_decoder, 0.05)
    with serve(tiny("llama"), *FLAGS, "-tp", 2, "-pp", 2, "-ep", patch=slowly) as server:
        others = followers(server)
        assert len(others) == 3
        with server.http.stream("POST", PATH, json=ENDLESS | {"stream": True}) as reply:
            lines = reply.iter_lines()
            next(lines)
            others[1].kill()
            assert re.search(r"the engine died: rank \d died", "".join(lines))
        assert server.process.wait(60) == 1
        assert re.search(r"rank \d died", server.log.read_text())
        assert all(map(is_gone, others))


@pytest.mark.parametrize("victim", [0, 1])
def test_no_process_outlives_a_kill_while_the_server_is_idle(tiny, victim):
    with serve(tiny("llama"), *FLAGS, "-tp", 2) as server:
        (follower,) = followers(server)
        (follower if victim else server.process).kill()
        assert server.process.wait(60) == (1 if victim else -signal.SIGKILL)
        until(lambda: is_gone(follower))
