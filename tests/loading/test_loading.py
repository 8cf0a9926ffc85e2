"""Checkpoints load strictly, and packed weights are kept safely."""

import gc
import logging
import os
import shutil
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints.oracle import edit_json, greedy
from support.engines import runtime_of
from support.media.visual import picture, user

from glisk import LLM, EngineError, InputError, ModelError
from glisk.backends.cpu import _kernels, machine, packed
from glisk.checkpoint.stored import StoredTensor


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def edit_weights(folder, change):
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda content: content.update(changes))


def index_only(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "part-2.safetensors"}}'
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (config(model_type="t5"), "'t5' is not supported"),
        (config(quantization_config={"quant_method": "hqq"}), "hqq"),
        (config(intermediate_size=161), r"gate_proj.weight is \(160, 128\)"),
        (config(num_hidden_layers=5), "no tensor model.layers.4"),
        (config(num_hidden_layers=3), "does not account for, such as model.layers.3"),
        (config(model_type="internvl_chat"), "whose name ends in -HF"),
        (config(hidden_act="mish"), "mish"),
        (
            lambda f: edit_json(f / "config.json", lambda c: c.pop("hidden_size")),
            "lacks 'hidden_size'",
        ),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").unlink(), "cannot read .*config.json"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "tokenizer.json is not valid"),
        (lambda f: os.truncate(f / "model.safetensors", 100_000), "model.safetensors is damaged"),
        (index_only, "part-2.safetensors is missing"),
        (
            lambda f: edit_weights(
                f, lambda t: t.update({"model.norm.weight": torch.ones(128).int()})
            ),
            "is I32",
        ),
    ],
)
def test_a_faulty_checkpoint_is_named(folder, damage, cause):
    damage(folder)
    with pytest.raises(ModelError, match=cause):
        LLM(folder)


def test_a_vision_model_needs_its_processor_settings(tiny, tmp_path):
    folder = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match="no preprocessor_config"):
        LLM(folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files(folder, load, dtype):
    edit_weights(
        folder, lambda tensors: tensors.update({k: v.to(dtype) for k, v in tensors.items()})
    )
    half = load(folder).generate("Hello", greedy(4))[0].outputs
    edit_weights(folder, lambda tensors: tensors.update({k: v.float() for k, v in tensors.items()}))
    assert load(folder).generate("Hello", greedy(4))[0].outputs == half


def test_memory_and_length_are_checked_before_loading(folder, monkeypatch, load):
    with pytest.raises(ModelError, match="limit is 4096"):
        LLM(folder, max_model_len=5000)
    with pytest.raises(ModelError, match="lower max_model_len"):
        LLM(folder, max_model_len=4000, kv_cache_memory_bytes=100_000)
    assert runtime_of(load(folder, kv_cache_memory_bytes=100_000)).input_processor.max_length == 80
    monkeypatch.setattr(machine, "available_bytes", lambda: 10**6)
    with pytest.raises(ModelError, match=r"needs 0\.1 GB of memory"):
        LLM(folder)


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "int3"},
        {"threads": 0},
        {"tensor_parallel_size": 2},
        {"video_pruning_rate": 1},
        {"media_limits": {"x": 1}},
    ],
)
def test_bad_options_are_named(folder, option):
    (name,) = option
    with pytest.raises(InputError, match=name):
        LLM(folder, **option)


def test_threads_follow_the_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    unlimited = machine.default_threads()
    (tmp_path / "cpu.max").write_text("max 100000")
    assert machine.default_threads() == unlimited
    (tmp_path / "cpu.max").write_text("50000 100000")
    assert machine.default_threads() == 1


MIB = 1 << 20
STAT = f"anon {1500 * MIB}\ninactive_file {300 * MIB}\nactive_file {100 * MIB}\n"


@pytest.mark.parametrize(
    ("own", "group", "limit", "usage", "stat"),
    [
        ("0::/", ".", "memory.max", "memory.current", STAT),
        ("0::/jobs/ours", "jobs", "memory.max", "memory.current", STAT),
        (
            "5:cpu:/other\n4:memory:/jobs",
            "memory/jobs",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            f"inactive_file 7\ntotal_inactive_file {400 * MIB}\n",
        ),
    ],
)
def test_all_of_a_cgroups_processes_use_its_memory(
    tmp_path, monkeypatch, own, group, limit, usage, stat
):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(own)
    (tmp_path / group).mkdir(parents=True, exist_ok=True)
    (tmp_path / group / limit).write_text(str(2048 * MIB))
    (tmp_path / group / usage).write_text(str(1900 * MIB))
    assert machine.available_bytes() == 148 * MIB
    (tmp_path / group / "memory.stat").write_text(stat)
    assert machine.available_bytes() == 548 * MIB


def test_a_loaded_model_outlives_its_folder_and_the_working_one(folder, load, monkeypatch):
    expected = load(folder).generate("Hello", greedy(4))[0].outputs
    monkeypatch.chdir(folder.parent)
    llm = load("model", cache_dir="cache")
    monkeypatch.chdir("/")
    shutil.rmtree(folder)
    assert (
        llm.generate("Hello" * 9, greedy(4))
        and llm.generate("Hello", greedy(4))[0].outputs == expected
    )
    llm.close()
    assert list((folder.parent / "cache").glob("entries/*/*"))


@pytest.mark.parametrize("size", [0, None])
def test_weights_that_are_overwritten_are_noticed(folder, load, size):
    path = folder / "model.safetensors"
    os.utime(path, (0, 0))
    llm = load(folder)
    llm.generate("Hello", greedy(4))
    path.write_bytes(path.read_bytes()[::-1][:size])
    with pytest.raises(ModelError, match=r"model\.safetensors has changed since it was loaded"):
        llm.generate("Other", greedy(4))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "ernie4_5_vl_moe", "hunyuan_vl"])
def test_closing_frees_the_model_at_once(tiny, device, tmp_path, family):
    gc.disable()
    try:
        llm = LLM(tiny(family), device=device, kv_cache_memory_bytes=64 << 20, cache_dir=tmp_path)
        stream = llm.stream_chat(user(picture(60, 60), "Hi"), greedy(1000))
        next(stream), next(stream)
        runner, engine = runtime_of(llm).runner, runtime_of(llm).engine
        parts = [runner.decoder, runner.ops, engine.embeddings, *runner.encoders.values()]
        references = list(map(weakref.ref, parts))
        del runner, engine, parts
        llm.close()
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
    with pytest.raises(EngineError, match="closed"):
        llm.generate("Hi")


def test_a_kernel_set_that_fails_its_check_is_passed_over(monkeypatch):
    monkeypatch.delenv("GLISK_KERNELS", raising=False)
    monkeypatch.setattr(machine, "_works", machine._works.__wrapped__)
    monkeypatch.setattr(_kernels, "self_check", lambda *_: "wrong")
    assert machine.kernel_set() == "portable"
    monkeypatch.setenv("GLISK_KERNELS", "abacus")
    with pytest.raises(InputError, match="this processor runs"):
        machine.kernel_set()


class TestPackedWeights:
    @pytest.fixture(autouse=True)
    def _watch(self, folder, load, tmp_path, monkeypatch):
        self.cache, self.reads = tmp_path / "packed", []
        monkeypatch.setenv("GLISK_PACKED_DIR", str(self.cache))
        monkeypatch.setattr(packed, "MIN_FILE_BYTES", 0)
        blocks = StoredTensor.blocks
        monkeypatch.setattr(
            StoredTensor, "blocks", lambda t, codes=False: self.reads.append(1) or blocks(t)
        )
        self.start = lambda: self.reads.clear() or load(folder).generate("Hi", greedy(4))[0].outputs
        self.expected = self.start()
        (self.file,) = self.cache.iterdir()

    def test_the_second_start_reads_no_weights(self):
        assert self.reads
        assert self.start() == self.expected and not self.reads

    @pytest.mark.parametrize("place", [7, 9, 17, 30, 100_000, -1, "empty", "cut"])
    def test_a_damaged_file_is_rebuilt(self, place):
        content = bytearray(self.file.read_bytes())
        if isinstance(place, int):
            content[place] ^= 1
        self.file.write_bytes({"empty": b"", "cut": content[:50_000]}.get(place, content))
        assert self.start() == self.expected and self.reads
        assert self.start() == self.expected and not self.reads

    def test_changed_weights_replace_it(self, folder):
        edit_weights(folder, lambda tensors: tensors["lm_head.weight"].neg_())
        assert self.start() != self.expected
        assert list(self.cache.iterdir()) == [self.file]

    def test_a_failed_write_leaves_nothing_and_only_warns(self, monkeypatch, caplog):
        def full(*_):
            raise OSError("No space left on device")

        self.file.unlink()
        monkeypatch.setattr(type(self.file), "replace", full)
        with caplog.at_level(logging.WARNING):
            assert self.start() == self.expected
        assert "No space left" in caplog.text and not list(self.cache.iterdir())


def test_the_prompter_takes_numpy_ids(load):
    llm = load("llama")
    input_processor = runtime_of(llm).input_processor
    ids = np.array(llm.get_tokenizer().encode("Hello", add_special_tokens=False))
    assert input_processor.detokenize(ids) == input_processor.detokenize(list(ids)) == "Hello"
    ours, theirs = llm.generate([{"prompt_token_ids": i} for i in (ids, ids.tolist())], greedy(2))
    assert ours.prompt_token_ids == ids.tolist() and ours.outputs == theirs.outputs
    for wrong in (np.array([1.0]), np.array([True]), [True], np.array([-1]), np.array([[1, 2]])):
        with pytest.raises(InputError, match="a token id in tokens must be a whole number"):
            input_processor.detokenize(wrong)
