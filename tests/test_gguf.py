"""Files from llama.cpp's converter, which scripts/test fetches. LLAMA_CPP names another copy."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from support import families, tiny
from support.llama_cpp import SOURCE
from support.media import movie, picture, user
from support.oracle import greedy

from glisk import LLM, ModelError, SamplingParams
from glisk.checkpoint.gguf import file, vocabulary
from glisk.cli.sample import draw_ticket
from glisk.prompt.tokenizer import Tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = [
    pytest.mark.skipif(not SOURCE.is_dir(), reason=f"llama.cpp's source is not in {SOURCE}"),
    pytest.mark.xdist_group("gguf"),
]
VISION = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3"]
TEXT = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "gemma3_text": "Gemma3"}


def as_gguf_assumes(name):
    """A tiny family, with the real models' values for what a GGUF file does not record."""
    family = families.FAMILIES[name]()
    config, pixels = family.files["config"], family.files.get("preprocessor_config", {})
    decoder = config.get("text_config", config)
    if name in TEXT:
        config["architectures"] = [f"{TEXT[name]}ForCausalLM"]
    if name == "llama":
        rope = {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        }
        config["rope_scaling"] = rope | {"original_max_position_embeddings": 64}
    elif name == "qwen2":
        config["use_sliding_window"] = False
    elif name.startswith("gemma3"):
        decoder |= {
            "query_pre_attn_scalar": 32,
            "sliding_window_pattern": 6,
            "num_hidden_layers": 6,
        }
        decoder["rope_local_base_freq"], pixels["image_seq_length"] = 10_000, 16
    elif name == "qwen3_vl":
        pixels["size"] = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
        family.files["video_preprocessor_config"]["size"]["longest_edge"] = 25_165_824
    elif name in VISION:
        pixels["max_pixels"], config["vision_config"]["window_size"] = 12_845_056, 112
        if name == "qwen2_vl":
            del config["vision_config"]["window_size"]
    return family


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    folders = {name: root / f"{name}-f32" for name in [*VISION, *TEXT]}
    for name, folder in folders.items():
        tiny.write(as_gguf_assumes(name), folder)
    folders["bf16"] = shutil.copytree(folders["qwen3_vl"], root / "tiny-bf16")
    folders["q8_0"] = shutil.copytree(folders["qwen3_vl"], root / "tiny-q8_0")
    real = huggingface_hub.snapshot_download(
        SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    folders["real"] = shutil.copytree(real, root / "SmolVLM-f16", copy_function=os.symlink)
    script = Path(__file__).parent / "support" / "llama_cpp.py"
    done = subprocess.run(
        [sys.executable, script, SOURCE, *folders.values()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return folders


def assert_near(ours, theirs, tolerance):
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    for a, b in zip(ours.outputs[0].logprobs, theirs.outputs[0].logprobs, strict=True):
        assert max(abs(a[token].logprob - b[token].logprob) for token in a.keys() & b) < tolerance


@pytest.mark.parametrize("family", [*VISION, *TEXT])
def test_tiny_files_match_their_safetensors(load, converted, device, family):
    parts = ["Tell me about the tides, at some length."]
    parts += [picture(300, 230)] * (family in VISION) + [movie(90, 70, 8, 2)] * ("_vl" in family)
    ours, theirs = (
        load(model, dtype="float32", device=device).chat(user(*parts), greedy(8))[0]
        for model in (converted[family] / "model.gguf", converted[family])
    )
    assert_near(ours, theirs, 0.02 if family == "gemma3" else 1e-3)  # Its projection is always F16.


@pytest.mark.parametrize("kind", ["bf16", "q8_0"])
def test_rounded_files_stay_near(load, converted, kind):
    ours, theirs = (
        load(model).chat(user(picture(300, 230)), greedy(1))[0]
        for model in (converted[kind] / "model.gguf", converted[kind])
    )
    assert_near(ours, theirs, 0.3)


def test_real_smolvlm_in_f16(load, converted):
    conversation = user(draw_ticket(4217), "What is the ticket number? 夢 12345")
    ours, theirs = (
        load(model, dtype="float32", max_image_tokens=64).chat(conversation, greedy(16))[0]
        for model in (converted["real"] / "model.gguf", SMOLVLM)
    )
    assert_near(ours, theirs, 0.02)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not on the PATH")
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_real_smolvlm_quantised(load, converted, tmp_path, kind):
    original, path = converted["real"], tmp_path / f"{kind}.gguf"
    subprocess.run(
        ["llama-quantize", original / "model.gguf", path, kind], check=True, capture_output=True
    )
    llm = load(path, mmproj=original / "mmproj.gguf", max_image_tokens=64)
    question = user(draw_ticket(4217), "What is the ticket number?")
    assert (
        "4217"
        in llm.chat(question, SamplingParams(temperature=0, max_tokens=16))[0].outputs[0].text
    )
    assert ("4 bits" in llm._runtime.network.ops.description) == (kind != "Q8_0")


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "llama-spm"])
def test_real_vocabularies_give_the_original_tokenizers_ids(name):
    """llama.cpp keeps each with texts, and with the ids that the model's own tokenizer gave."""
    path = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    words = file.read(path).section("tokenizer.ggml")
    tokenizer = Tokenizer(vocabulary.tokenizer_json(words))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for sample, line in zip(texts, lines, strict=False):
        ids = tokenizer.encode_marked(sample, (), add_bos=False)[0]
        assert ids == list(map(int, line.split()))
        assert tokenizer.decode(ids) == sample


def rewrite(source, target, tensors, options=()):
    """A copy of a file's metadata, with these (name, bytes or floats, type)."""
    import gguf

    about = file.read(source).metadata
    writer = gguf.GGUFWriter(target, about.pop("general.architecture"), **dict(options))
    for key, value in about.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K"])
def test_codes_spell_the_same_weights_as_the_gguf_package(converted, tmp_path, kind):
    import gguf

    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (5, 512 // values, size), np.uint8)
    blocks[:, :, [1, 3]] &= 0xBF  # So that the scales are finite.
    rewrite(
        converted["llama"] / "model.gguf", tmp_path / "a.gguf", [("w", blocks.reshape(5, -1), kind)]
    )
    tensor = file.read(tmp_path / "a.gguf").tensors["w"]
    codes, scales, minimums = np.split(tensor.codes(1, 5), [512, 528], axis=1)
    offsets = minimums if kind == "Q4_K" else 8 * scales
    np.testing.assert_array_equal(
        codes * scales.repeat(32, 1) - offsets.repeat(32, 1), tensor.floats()[1:]
    )
    np.testing.assert_array_equal(tensor.take([3, 0]), tensor.floats()[[3, 0]])


def test_shards(load, converted, tmp_path):
    whole = converted["qwen3"] / "model.gguf"
    tensors = [(name, t.floats(), None) for name, t in file.read(whole).tensors.items()]
    rewrite(whole, tmp_path / "m.gguf", tensors, {"split_max_tensors": 30})
    first, second = sorted(tmp_path.glob("m-*-of-00002.gguf"))
    ours, theirs = (load(model).generate("Hello", greedy(4))[0] for model in (first, whole))
    assert ours.outputs == theirs.outputs
    second.unlink()
    with pytest.raises(ModelError, match=r"m-00002-of-00002\.gguf is missing"):
        LLM(first)


def test_faulty_files_are_named(converted, tmp_path):
    model, path = converted["qwen3_vl"] / "model.gguf", tmp_path / "bad.gguf"
    for content, cause in [
        (model.read_bytes()[:-1000], "is truncated: .* ends at byte"),
        (model.read_bytes()[:900], "is truncated or damaged in its header"),
        (b"", "is not a GGUF file"),
        (b"GGUF\x09" + bytes(99), "is GGUF version 9"),
        ((converted["gemma3"] / "mmproj.gguf").read_bytes(), "is a projector"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ModelError, match=f"bad.gguf {cause}"):
            LLM(path)
    rewrite(model, path, [("token_embd.weight", np.zeros((2, 18), np.uint8), "IQ4_NL")])
    with pytest.raises(ModelError, match=r"bad\.gguf: token_embd\.weight has the type IQ4_NL"):
        LLM(path)
    with pytest.raises(
        ModelError, match=r"mmproj\.gguf is not a projector for model\.gguf: it is for a gemma3"
    ):
        LLM(model, mmproj=converted["gemma3"] / "mmproj.gguf")
    with pytest.raises(ModelError, match="mmproj goes with a GGUF model"):
        LLM(converted["gemma3"], mmproj=converted["gemma3"] / "mmproj.gguf")


def test_only_a_projector_that_fits_is_found_beside_the_model(load, converted, tmp_path, caplog):
    model = shutil.copy(converted["qwen3_vl"] / "model.gguf", tmp_path)
    shutil.copy(converted["gemma3"] / "mmproj.gguf", tmp_path / "mmproj-a.gguf")
    blind = load(model)
    assert not blind._runtime.network.encoders and "Not using" in caplog.text
    shutil.copy(converted["qwen3_vl"] / "mmproj.gguf", tmp_path / "mmproj-b.gguf")
    seeing = load(model)
    assert seeing._runtime.network.encoders
    assert (
        blind.chat(user("Hi"), greedy(4))[0].outputs
        == seeing.chat(user("Hi"), greedy(4))[0].outputs
    )


def test_a_type_on_the_hub(load, converted, tmp_path, monkeypatch):
    """The hub's client is a stand-in here, with a folder as its repository."""
    repo = {"m-Q8_0.gguf": "model.gguf", "m-UD-Q8_0.gguf": None, "m-Q4_0.gguf": None}
    repo |= {"mmproj-m-Q8_0.gguf": None, "mmproj-m-f16.gguf": "mmproj.gguf"}

    def download(name, revision, allow_patterns, local_files_only):
        for wanted in [] if local_files_only else allow_patterns:
            shutil.copy(converted["q8_0"] / repo[wanted], tmp_path / wanted)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: list(repo))
    assert load("owner/repo:q8_0")._runtime.network.encoders
    with pytest.raises(ModelError, match=r"no Q6_K file; its GGUF files are: m-Q4_0\.gguf"):
        LLM("owner/repo:Q6_K")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: json.loads("offline"))
    assert load("owner/repo:Q8_0")._runtime.network.encoders
    with pytest.raises(ModelError, match="cannot download owner/repo"):
        LLM("owner/repo:Q4_0")
