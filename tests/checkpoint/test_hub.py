"""Models on the hub, whose client is a stand-in here with a folder as its repository."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from support.checkpoints.oracle import edit_json

from glisk import LLM, ModelError
from glisk.checkpoint.hub import locate

COMMIT = "a" * 40


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    source, repo = tiny("qwen3_vl"), tmp_path / "models--owner--tiny"
    hub = SimpleNamespace(snapshot=repo / "snapshots" / COMMIT, online=True, calls=0)
    hub.gives_no_tree = False
    hub.files = sorted(path.name for path in source.iterdir())

    def ask():
        hub.calls += 1
        if not hub.online:
            raise OSError("no network")

    def download(model, revision, allow_patterns):
        ask()
        if hub.gives_no_tree:  # The client then returns what is cached.
            return hub.snapshot
        hub.snapshot.mkdir(parents=True, exist_ok=True)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs" / "main").write_text(COMMIT)
        return [shutil.copy(source / name, hub.snapshot) for name in allow_patterns]

    def download_one(model, name, revision):
        download(model, revision, [] if (hub.snapshot / name).exists() else [name])
        return hub.snapshot / name

    def model_info(model, revision, timeout):
        ask()
        assert revision == COMMIT
        names = [*hub.files, "README.md", "onnx/config.json", "onnx/model_config.json"]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_one)
    hub.fill = lambda names: download("owner/tiny", None, names)
    hub.locate = lambda **options: locate("owner/tiny", None, lambda _: None, **options)
    hub.cached = lambda: sorted(path.name for path in hub.snapshot.iterdir())
    return hub


def test_weights_come_only_when_wanted_and_then_no_start_asks_the_hub(hub):
    hub.locate(weights=False)
    assert set(hub.files) - set(hub.cached()) == {"model.safetensors"}
    assert hub.locate() == hub.snapshot and hub.cached() == hub.files
    hub.calls = 0
    assert hub.locate() == hub.snapshot and hub.calls == 0


@pytest.mark.parametrize(
    "missing", ["chat_template.jinja", "generation_config.json", "video_preprocessor_config.json"]
)
def test_a_cache_that_another_program_filled_in_part_is_completed(hub, missing):
    hub.fill(set(hub.files) - {missing})
    hub.locate()
    assert hub.cached() == hub.files
    (hub.snapshot / missing).unlink()
    hub.online = False
    with pytest.raises(ModelError, match="cannot download owner/tiny: no network"):
        hub.locate()


@pytest.mark.parametrize(
    "missing", ["generation_config.json", "preprocessor_config.json", "model.safetensors"]
)
def test_a_download_that_fails_in_silence_is_an_error(hub, missing):
    hub.fill(set(hub.files) - {missing})
    hub.gives_no_tree = True
    with pytest.raises(ModelError, match=f"cannot download owner/tiny: .* did not send {missing}"):
        hub.locate()
    hub.gives_no_tree = False
    assert hub.locate() == hub.snapshot and hub.cached() == hub.files


def test_the_single_file_is_fetched_although_a_stale_index_is_beside_it(hub, load, monkeypatch):
    def read_header(model, file, revision):
        measured.append(file)
        return SimpleNamespace(tensors={})

    measured = []
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", read_header)
    hub.fill(["config.json"])
    hub.files.append("model.safetensors.index.json")
    (hub.snapshot / hub.files[-1]).write_text('{"weight_map": {"a": "model-1-of-2.safetensors"}}')
    load("owner/tiny")
    assert measured == ["model.safetensors"] and hub.cached() == sorted(hub.files)


def test_a_begun_snapshot_that_the_hub_has_dropped_is_passed_over(hub):
    hub.fill(["config.json"])
    hub.snapshot.rename(hub.snapshot.with_name("b" * 40))
    (hub.snapshot.parents[1] / "refs" / "main").write_text("b" * 40)
    assert hub.locate() == hub.snapshot and hub.cached() == hub.files


def test_without_a_network_an_unchecked_cache_is_used_with_a_warning(hub, caplog):
    hub.fill(hub.files)
    hub.online = False
    assert hub.locate() == hub.snapshot and "could not be checked" in caplog.text
    (hub.snapshot / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="no network"):
        hub.locate()


@pytest.mark.parametrize(
    ("changes", "billions", "message"),
    [
        ({"model_type": "t5"}, 1, "'t5' is not supported; these are: .*qwen3_vl"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, 1, "GGUF, AWQ, GPTQ"),
        ({"text_config": {"hidden_size": 8}}, 1, "is not usable: it lacks"),
        (
            {},
            10,
            r"needs 1\d\.\d GB .* 8\.0 GB is available; with --dtype int4 it needs [67]\.\d GB",
        ),
        ({}, 100, r"has 100\.0 billion parameters, and [67]\.\d would fit, or 1\d\.\d in 4 bits"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_its_weights_come(
    hub, monkeypatch, changes, billions, message
):
    hub.fill(["config.json"])
    edit_json(hub.snapshot / "config.json", lambda config: config.update(changes))
    tensor = SimpleNamespace(dtype="BF16", shape=[billions, 10**9], data_offsets=(0, 1))
    header = SimpleNamespace(tensors={"weight": tensor})
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", lambda *_, **__: header)
    monkeypatch.setattr("glisk.backends.cpu.ops.CpuOps.available_bytes", lambda _: 8 * 10**9)
    with pytest.raises(ModelError, match=message):
        LLM("owner/tiny", device="cpu")
    assert "model.safetensors" not in hub.cached()
