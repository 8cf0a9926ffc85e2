"""What is kept in host memory or in a folder comes back the same, or not at all."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.visual import picture, user

from glisk import LLM, InputError
from glisk.engine.offload import folder as folders
from glisk.engine.offload.folder import FolderStore
from glisk.loading import identity
from glisk.utils.atomic import PARTIAL

PHOTO = picture(200, 150)
WRITER = """
import os, pathlib, signal, sys
from glisk.engine.offload.folder import FolderStore
tier = FolderStore(pathlib.Path(sys.argv[1]), 2_000_000)
"""


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def ask(load, tmp_path):
    """Asks a new engine on the same folder, as after a restart."""

    def once(model="qwen3_vl", question="What is it?", request=(), **options):
        with load(model, **{"cache_dir": tmp_path / "cache"} | options) as llm:
            return llm.chat(user(PHOTO, question), greedy(8), **dict(request))[0]

    return once


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "qwen3_5", "smolvlm"])
def test_a_restart_encodes_nothing_and_answers_the_same(ask, family, device):
    first, again = (ask(family, device=device) for _ in "ab")
    assert first.metrics.pieces_encoded and not again.metrics.pieces_encoded
    assert (
        not first.num_cached_tokens and again.num_cached_tokens > len(again.prompt_token_ids) - 26
    )
    assert again.outputs[0].token_ids == first.outputs[0].token_ids
    assert again.outputs == first.outputs or device != "cpu"


def test_a_picture_is_found_under_another_question_too(ask):
    ask()
    other = ask(question="Why?", enable_prefix_caching=False)
    assert (other.metrics.pieces_encoded, other.num_cached_tokens) == (0, 0)
    assert other.outputs == ask(question="Why?", cache_dir=None).outputs


def test_host_memory_keeps_what_the_pool_evicts(load, device):
    small = {"kv_cache_memory_bytes": 260_000, "encoder_cache_bytes": 1, "dtype": "float32"}
    llm = load("qwen3_vl", device=device, kv_offloading_size=0.01, **small)
    first, _, _, again = (llm.chat(user(picture(200, 150, n)), greedy(30))[0] for n in (0, 1, 2, 0))
    assert runtime_of(llm).engine.stats.blocks_loaded > 0 and not again.metrics.pieces_encoded
    assert again.outputs[0].token_ids == first.outputs[0].token_ids


@pytest.mark.parametrize("damage", ["magic", "checksum", "value", "cut", "empty", "swapped"])
def test_a_damaged_entry_is_a_miss_and_a_warning(ask, tmp_path, caplog, damage):
    first, paths = ask(), entries(tmp_path / "cache")
    contents = [bytearray(path.read_bytes()) for path in paths]
    for path, content, other in zip(paths, contents, contents[1:] + contents[:1], strict=True):
        if place := {"magic": 7, "checksum": 9, "value": -1}.get(damage):
            content[place] ^= 1
        path.write_bytes({"cut": content[:-4], "empty": b"", "swapped": other}.get(damage, content))
    again = ask()
    assert (again.outputs, again.num_cached_tokens, again.metrics.pieces_encoded) == (
        first.outputs,
        0,
        1,
    )
    assert "damaged or foreign entry" in caplog.text
    assert ask().num_cached_tokens > 0


def test_another_users_entry_is_not_trusted(ask, caplog, monkeypatch):
    ask()
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert ask().metrics.pieces_encoded == 1 and "another user" in caplog.text


def test_entries_are_private(ask, tmp_path):
    ask()
    paths = [tmp_path / "cache", *(tmp_path / "cache").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


def test_only_the_same_arithmetic_shares_entries(ask, tiny, tmp_path, monkeypatch):
    ask()
    copy = shutil.copytree(tiny("qwen3_vl"), tmp_path / "copy")
    assert ask(copy, threads=3).metrics.pieces_encoded == 0
    tensors = load_file(tiny("qwen3_vl") / "model.safetensors")
    tensors["model.visual.merger.linear_fc2.bias"] = (
        tensors["model.visual.merger.linear_fc2.bias"] + 1
    )
    save_file(tensors, copy / "model.safetensors")
    misses = [ask(copy), ask(dtype="float32"), ask(request={"cache_salt": "x"})]
    assert misses[0].outputs == ask(copy, cache_dir=None).outputs
    monkeypatch.setattr(identity, "RECIPE_VERSION", 0)
    misses.append(ask())
    assert [(o.metrics.pieces_encoded, o.num_cached_tokens) for o in misses] == [(1, 0)] * 4


def test_a_full_disk_is_a_warning(ask, tmp_path, caplog, monkeypatch):
    """Writes go to /dev/full, which fails as a full disk does."""
    real_open = os.open

    def on_a_full_disk(path, *args, **options):
        descriptor = real_open(path, *args, **options)
        if not (str(path).startswith(str(tmp_path)) and str(path).endswith(PARTIAL)):
            return descriptor
        os.close(descriptor)
        return real_open("/dev/full", os.O_RDWR)

    monkeypatch.setattr(os, "open", on_a_full_disk)
    assert ask().outputs == ask(cache_dir=None).outputs
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1 and not entries(tmp_path / "cache")


def test_a_folder_that_is_deleted_is_made_again(tmp_path, caplog):
    tier = FolderStore(tmp_path / "cache", 1000)
    shutil.rmtree(tmp_path / "cache")
    assert tier.get(b"key") is None and "has gone" in caplog.text
    tier.put(b"key", b"value")
    assert tier.get(b"key") == b"value"


def test_a_folder_that_cannot_be_made_is_named(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot use cache_dir"):
        LLM(tiny("llama"), cache_dir=tmp_path / "file")


def test_a_kill_in_mid_write_leaves_no_entry(tmp_path, monkeypatch):
    """The kernel kills the writer as its file passes 50,000 bytes."""
    program = WRITER + (
        "import resource\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
        "tier.put(b'key', bytes(100_000))"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGXFSZ
    (partial,), tier = entries(tmp_path), FolderStore(tmp_path, 10**6)
    assert partial.stat().st_size == 50_000 and tier.get(b"key") is None
    monkeypatch.setattr(folders, "ABANDONED_SECONDS", -1)
    tier.put(b"key", b"whole")
    assert tier.get(b"key") == b"whole" and not partial.exists()


def test_two_writers_never_read_a_wrong_value_and_keep_to_the_size(tmp_path):
    program = WRITER + (
        "import random\n"
        "hits = 0\n"
        "for _ in range(1500):\n"
        "    key = bytes([random.randrange(80)])\n"
        "    value = tier.get(key)\n"
        "    assert value in (None, key * 50_000)\n"
        "    hits += value is not None\n"
        "    tier.put(key, key * 50_000)\n"
        "assert 100 < hits < 1400"
    )
    command = [sys.executable, "-c", program, tmp_path]
    writers = [subprocess.Popen(command, stderr=subprocess.PIPE) for _ in "ab"]
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 2
    assert sum(path.stat().st_size for path in entries(tmp_path)) <= 2_100_000


def test_the_least_recently_used_goes_first(tmp_path):
    (tmp_path / "notes.txt").write_text("Not ours.")
    tier = FolderStore(tmp_path, 3500)
    for age, key in enumerate([b"a", b"b", b"c"]):
        tier.put(key, bytes(1000))
        os.utime(tier._path(key), (age, age))
    tier.get(b"a")
    tier.put(b"d", bytes(1000))
    assert [key for key in (b"a", b"b", b"c", b"d") if tier.get(key)] == [b"a", b"c", b"d"]
    assert (tmp_path / "notes.txt").exists()
