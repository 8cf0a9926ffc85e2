"""Files from llama.cpp's converter, which scripts/test fetches. LLAMA_CPP names another copy."""

import json
import os
import shutil
import subprocess
import sys
import unicodedata
from dataclasses import replace
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from support.checkpoints import families, tiny
from support.checkpoints.adapters import adapted_oracle
from support.checkpoints.audio_families import audio
from support.checkpoints.llama_cpp import SOURCE
from support.checkpoints.oracle import assert_matches, greedy
from support.engines import runtime_of
from support.media.visual import movie, picture, user
from support.paths import SUPPORT

from glisk import LLM, InputError, LoRARequest, ModelError, SamplingParams
from glisk.checkpoint.gguf import file, hub, vocabulary
from glisk.checkpoint.gguf.checkpoint import GgufCheckpoint
from glisk.cli.commands.sample import draw_ticket
from glisk.engine.drafts.proposer import DraftBackoff
from glisk.models.families import GGUF_SUPPORT
from glisk.models.mtp_head import MtpHead
from glisk.prompt.tokenizer import Tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = [
    pytest.mark.skipif(not SOURCE.is_dir(), reason=f"llama.cpp's source is not in {SOURCE}"),
    pytest.mark.xdist_group("gguf"),
]
VIDEO = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
VIDEO += ["gemma4", "gemma4_moe", "gemma4_unified", "glm4v", "glm_ocr"]
VISION = [*VIDEO, "gemma3", "paddleocr_vl", "hunyuan_vl"]
TEXT = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "gemma3_text": "Gemma3"}
TEXT |= {"qwen3_moe": "Qwen3Moe", "glm4": "Glm4"}
RERANKERS = {  # The converter knows them by name.
    "Qwen3-Reranker-0.6B": ("qwen3", True),
    "Qwen3-Reranker-8B": ("qwen3", False),
    "Qwen3-VL-Reranker-2B": ("qwen3_vl", True),
}
COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.4] * 3}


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
    elif name.startswith("gemma4"):
        processors = family.files["processor_config"]
        processors["image_processor"]["max_soft_tokens"] = 280
        processors["video_processor"]["num_frames"] = 32
    elif name in ("glm4v", "glm_ocr"):
        pixels |= COLOURS
        pixels["size"] = {"shortest_edge": 12_544, "longest_edge": 9_633_792}
        family.files["video_preprocessor_config"]["size"] = {
            "shortest_edge": 12_544,
            "longest_edge": 47_040_000,
        }
    elif name in ("paddleocr_vl", "hunyuan_vl"):
        pixels |= COLOURS | {"min_pixels": 6000, "max_pixels": 50_000}
        config["vision_config"]["num_hidden_layers"] = 3  # The converter numbers others by these.
        if name == "paddleocr_vl":
            config["vision_config"]["architectures"] = ["PaddleOCRVisionModel"]
    elif name.startswith(("qwen3_vl", "qwen3_5")):
        decoder.pop("mlp_only_layers", None)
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
    for name, (family, is_tied) in RERANKERS.items():
        reranker = replace(as_gguf_assumes(family), merges=[("n", "o"), ("y", "e"), ("ye", "s")])
        config = reranker.files["config"]
        for section in (config, config.get("text_config", {})):
            section["tie_word_embeddings"] = is_tied
        folders[name] = root / f"{name}-f32"
        tiny.write(reranker, folders[name])
    as_published = load_file(folders["qwen3_vl_moe"] / "model.safetensors")
    as_published |= {
        n: t.swapaxes(1, 2).copy() for n, t in as_published.items() if ".experts." in n
    }
    save_file(as_published, folders["qwen3_vl_moe"] / "model.safetensors")
    folders["bf16"] = shutil.copytree(folders["qwen3_vl"], root / "tiny-bf16")
    folders["q8_0"] = shutil.copytree(folders["qwen3_vl"], root / "tiny-q8_0")
    real = huggingface_hub.snapshot_download(
        SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    folders["real"] = shutil.copytree(real, root / "SmolVLM-f16", copy_function=os.symlink)
    script = SUPPORT / "checkpoints/llama_cpp.py"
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
    parts += [picture(300, 230)] * (family in VISION) + [movie(90, 70, 8, 2)] * (family in VIDEO)
    parts += [audio(0.7)] * (family == "gemma4_unified")
    ours, theirs = (
        load(model, dtype="float32", device=device).chat(user(*parts), greedy(8))[0]
        for model in (converted[family] / "model.gguf", converted[family])
    )
    assert_near(ours, theirs, 0.02 if family == "gemma3" else 1e-3)  # Its projection is always F16.


@pytest.mark.parametrize("name", RERANKERS)
def test_a_reranker_scores_as_its_original_does(load, converted, name):
    documents = ["Tides follow the moon.", "no", *[picture(300, 230)] * ("VL" in name)]
    ours, theirs = (
        load(model, dtype="float32") for model in (converted[name] / "model.gguf", converted[name])
    )
    scores, expected = (
        [result.outputs.score for result in llm.score("Why are there tides?", documents)]
        for llm in (ours, theirs)
    )
    assert scores == pytest.approx(expected, abs=1e-4) and np.ptp(expected) > 0.005
    with pytest.raises(InputError, match="only embeds or scores"):
        ours.chat(user("Hello"))


@pytest.mark.parametrize("family", ["llama", "glm4v", "glm4", "qwen3_5"])
def test_an_adapter_follows_the_rows_that_the_converter_moved(load, converted, tmp_path, family):
    oracle = adapted_oracle(
        converted[family], tmp_path, target_modules=r"(?!.*visual).*_proj(_\w+)?"
    )
    llm = load(converted[family] / "model.gguf", dtype="float32", enable_lora=True)
    output = llm.chat(user("Tell me."), greedy(4), lora_request=LoRARequest("own", 1, tmp_path))[0]
    assert_matches(output, oracle.answer(["Tell me."], 4), 0.002)


@pytest.mark.parametrize("family", VISION)
def test_without_its_projector_a_model_takes_text(load, converted, tmp_path, family):
    alone = shutil.copy(converted[family] / "model.gguf", tmp_path)
    ours, theirs = (
        load(model, dtype="float32").chat(user("Why?"), greedy(4))[0]
        for model in (alone, converted[family])
    )
    assert_near(ours, theirs, 1e-3)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "glm_ocr"])
def test_mtp_heads_are_kept(load, converted, monkeypatch, family):
    def first_logits(model):
        seen = []
        monkeypatch.setattr(
            MtpHead, "logits", lambda head, x: seen.append(logits(head, x)) or seen[-1]
        )
        load(model, dtype="float32", speculative_config={"method": "mtp"}).chat(
            user("Why?"), greedy(4)
        )
        return seen[0]

    logits = MtpHead.logits
    monkeypatch.setattr(DraftBackoff, "plan", lambda *_: 1)
    ours, theirs = map(first_logits, (converted[family] / "model.gguf", converted[family]))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe"])
def test_four_bit_files_keep_their_codes_through_any_reordering(
    load, converted, tmp_path, torch_device, family
):
    source = converted[family] / "model.gguf"
    tensors = []
    for name, tensor in file.read_gguf(source).tensors.items():
        rounds = len(tensor.shape) > 1 and tensor.shape[-1] % 32 == 0 and "gate_inp" not in name
        kind = "Q4_0" if rounds else "F32"
        tensors.append(
            (name, gguf.quants.quantize(tensor.floats(), gguf.GGMLQuantizationType[kind]), kind)
        )
    rewrite(source, tmp_path / "q4.gguf", tensors)
    named = GgufCheckpoint(tmp_path / "q4.gguf", None, GGUF_SUPPORT).tensors()._all
    for name, tensor in named.items():
        if (
            name.endswith(("proj.weight", "proj_qkv.weight", "proj_z.weight"))
            and "router" not in name
        ):
            codes, scales = np.split(tensor.codes(0, tensor.shape[0]), [tensor.shape[1]], axis=1)
            np.testing.assert_array_equal((codes - 8) * scales.repeat(32, 1), tensor.floats())
    ours, exact = (load(tmp_path / "q4.gguf", dtype=dtype) for dtype in ("auto", "float32"))
    assert "4 bits" in runtime_of(ours).runner.ops.description
    assert_near(*(llm.chat(user("Why?"), greedy(1))[0] for llm in (ours, exact)), 0.4)
    on_torch = load(tmp_path / "q4.gguf", dtype="float32", device=torch_device)
    assert runtime_of(on_torch).runner.decoder.table.coding
    assert_near(*(llm.chat(user("Why?"), greedy(1))[0] for llm in (on_torch, exact)), 0.002)


def test_gemma_3_files_with_few_or_mistyped_markers(load, converted, tmp_path):
    """Google's quantisation-aware files lack one marker, and have typed the others as text."""
    source = converted["gemma3"] / "model.gguf"
    words = file.read_gguf(source).section("tokenizer.ggml")
    changes = {
        "tokenizer.ggml.tokens": [t.replace("image_soft_token", "unused") for t in words["tokens"]],
        "tokenizer.ggml.token_type": [
            1 if "_of_" in t else kind
            for t, kind in zip(words["tokens"], words["token_type"], strict=True)
        ],
    }
    rewrite(source, tmp_path / "qat.gguf", plain_tensors(source), changes=changes)
    question = user(picture(60, 60), "Hi")
    projector = converted["gemma3"] / "mmproj.gguf"
    ours, theirs = (
        load(m, mmproj=projector).chat(question, greedy(4))[0]
        for m in (tmp_path / "qat.gguf", source)
    )
    assert len(ours.prompt_token_ids) == len(theirs.prompt_token_ids)
    assert ours.outputs == theirs.outputs


def test_an_old_qwen2_vl_projector_with_a_dummy_table(load, converted, tmp_path):
    source = converted["qwen2_vl"] / "mmproj.gguf"
    dummy = ("v.position_embd.weight", np.zeros((10, 10), np.float32), None)
    rewrite(source, tmp_path / "old.gguf", [*plain_tensors(source), dummy])
    model = converted["qwen2_vl"] / "model.gguf"
    ours, theirs = (
        load(model, mmproj=p).chat(user(picture(60, 60)), greedy(2))[0]
        for p in (tmp_path / "old.gguf", source)
    )
    assert ours.outputs == theirs.outputs


@pytest.mark.parametrize(
    "kind", [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]
)
def test_every_type_that_the_gguf_package_decodes(converted, tmp_path, kind):
    quantisation = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[quantisation]
    rows = np.random.default_rng(0).integers(0, 60, (3, 512 // values * size), np.uint8)
    rewrite(converted["llama"] / "model.gguf", tmp_path / "a.gguf", [("w", rows, kind)])
    tensor = file.read_gguf(tmp_path / "a.gguf").tensors["w"]
    np.testing.assert_array_equal(tensor.floats(), gguf.quants.dequantize(rows, quantisation))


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
    assert ("4 bits" in runtime_of(llm).runner.ops.description) == (kind != "Q8_0")


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "gemma-4", "gpt-2", "llama-bpe", "llama-spm"])
def test_real_vocabularies_give_the_original_tokenizers_ids(name):
    """llama.cpp keeps each with texts, and with the ids that the model's own tokenizer gave."""
    path = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    words = file.read_gguf(path).section("tokenizer.ggml")
    tokenizer = Tokenizer(vocabulary.tokenizer_json(words))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for sample, line in zip(texts, lines, strict=False):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", sample):
            continue  # These ids are llama.cpp's own. The original composes accents first.
        ids = tokenizer.encode_marked(sample, (), add_bos=False)[0]
        assert ids == list(map(int, line.split()))
        assert tokenizer.decode(ids) == sample


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        *(
            (name, ["camelCase", "Ġ", "123", "4"])
            for name in ("llama3", "llama-v3", "falcon3", "glm4")
        ),
        ("deepseek-r1-qwen", ["camelCase", "Ġ", *"1234"]),
        ("tekken", ["camel", "Case", "Ġ", *"1234"]),
    ],
)
def test_other_names_of_pre_tokenizers(name, pieces):
    words = {"model": "gpt2", "pre": name, "tokens": ["a"], "token_type": [1], "bos_token_id": 0}
    splitter = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json(words)).pre_tokenizer
    assert [piece for piece, _ in splitter.pre_tokenize_str("camelCase 1234")] == pieces


def plain_tensors(path):
    return [(name, tensor.floats(), None) for name, tensor in file.read_gguf(path).tensors.items()]


def rewrite(source, target, tensors, options=(), changes=()):
    """A copy of a file's metadata, with these (name, bytes or floats, type)."""
    about = file.read_gguf(source).metadata | dict(changes)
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


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q4_K"])
def test_codes_spell_the_same_weights_as_the_gguf_package(converted, tmp_path, kind):
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (5, 512 // values, size), np.uint8)
    blocks[:, :, [1, 3]] &= 0xBF  # So that the scales are finite.
    rewrite(
        converted["llama"] / "model.gguf", tmp_path / "a.gguf", [("w", blocks.reshape(5, -1), kind)]
    )
    tensor = file.read_gguf(tmp_path / "a.gguf").tensors["w"]
    codes, scales, minimums = np.split(tensor.codes(1, 5), [512, 528], axis=1)
    offsets = 8 * scales if kind == "Q4_0" else minimums
    np.testing.assert_array_equal(
        codes * scales.repeat(32, 1) - offsets.repeat(32, 1), tensor.floats()[1:]
    )
    np.testing.assert_array_equal(tensor.take([3, 0]), tensor.floats()[[3, 0]])


def test_shards(load, converted, tmp_path):
    whole = converted["qwen3"] / "model.gguf"
    rewrite(whole, tmp_path / "m.gguf", plain_tensors(whole), {"split_max_tensors": 30})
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
    rewrite(model, path, [("token_embd.weight", np.zeros((2, 292), np.uint8), "Q8_K")])
    with pytest.raises(ModelError, match=r"bad\.gguf: token_embd\.weight has the type Q8_K"):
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
    text_only = load(model)
    assert not runtime_of(text_only).runner.encoders and "Not using" in caplog.text
    shutil.copy(converted["qwen3_vl"] / "mmproj.gguf", tmp_path / "mmproj-b.gguf")
    with_tower = load(model)
    assert runtime_of(with_tower).runner.encoders
    assert (
        text_only.chat(user("Hi"), greedy(4))[0].outputs
        == with_tower.chat(user("Hi"), greedy(4))[0].outputs
    )


def test_a_type_on_the_hub(runtime, converted, tmp_path, monkeypatch):
    """The hub's client is a stand-in here, with a folder as its repository."""
    repo = {"m-Q8_0.gguf": "model.gguf", "m-UD-Q8_0.gguf": None, "m-Q4_0.gguf": None}
    repo |= {"mmproj-m-Q8_0.gguf": None, "mmproj-m-f16.gguf": "mmproj.gguf"}
    files = [SimpleNamespace(rfilename=name, size=1) for name in repo]
    about = SimpleNamespace(siblings=files, gguf={"architecture": "qwen3vl", "total": 10**6})
    snapshot = tmp_path / "models--owner--repo" / "snapshots" / "main"

    def download(name, revision, allow_patterns):
        snapshot.mkdir(parents=True, exist_ok=True)
        for wanted in allow_patterns:
            shutil.copy(converted["q8_0"] / repo[wanted], snapshot / wanted)
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: about)
    assert runtime("owner/repo:q8_0").runner.encoders
    with pytest.raises(ModelError, match=r"no Q6_K file; its GGUF files are: m-Q4_0\.gguf"):
        LLM("owner/repo:Q6_K")
    about.gguf["total"] = 10**13
    with pytest.raises(ModelError, match=r"needs .* GB of memory.* would fit"):
        LLM("owner/repo:Q4_0")
    about.gguf["architecture"] = "mamba"
    with pytest.raises(ModelError, match="architecture mamba, which is not supported"):
        LLM("owner/repo:Q4_0")
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: json.loads("offline"))
    assert runtime("owner/repo:Q8_0").runner.encoders
    with pytest.raises(ModelError, match="cannot download owner/repo"):
        LLM("owner/repo:Q4_0")


def test_a_projector_that_cannot_load_is_refused_before_the_model_comes(
    load, converted, tmp_path, monkeypatch
):
    folder = converted["gemma4_unified"]
    repo = {name: (folder / name).read_bytes() for name in ("model.gguf", "mmproj.gguf")}
    repo["mmproj.gguf"] = repo["mmproj.gguf"].replace(b"gemma4uv", b"gemma9uv")
    about = SimpleNamespace(siblings=[SimpleNamespace(rfilename=n, size=1) for n in repo], gguf={})
    snapshot = tmp_path / "models--owner--repo" / "snapshots" / "main"
    sent = []

    def download(name, revision, allow_patterns):
        snapshot.mkdir(parents=True, exist_ok=True)
        for wanted in repo.keys() & allow_patterns:
            sent.append(wanted)
            (snapshot / wanted).write_bytes(repo[wanted])
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: about)
    with pytest.raises(ModelError, match=r"its type is gemma9uv.*--language-model-only loads"):
        LLM("owner/repo:model")
    assert sent == ["mmproj.gguf"]
    (snapshot / "mmproj.gguf").unlink()
    for _ in ("downloaded", "cached"):
        ours, theirs = (
            load(model, dtype="float32", language_model_only=True).chat(user("Why?"), greedy(4))[0]
            for model in ("owner/repo:model", folder)
        )
        assert_near(ours, theirs, 1e-3)
    assert sent == ["mmproj.gguf", "model.gguf"]
    (snapshot / "model.gguf").unlink()
    del repo["model.gguf"]
    with pytest.raises(ModelError, match=r"the hub did not send model\.gguf"):
        LLM("owner/repo:model", language_model_only=True)


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_K_M", "M-Q4_K_M-imat.gguf"),
        ("q8_0", "M.Q8_0.gguf"),
        ("", "M-Q4_K_M-imat.gguf"),
        ("UD-Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q4_K", None),
        ("F16", None),
    ],
)
def test_a_tag_is_a_whole_word_anywhere_in_a_models_name(tag, chosen):
    names = [
        "M-Q4_K_M-imat.gguf",
        "M.Q8_0.gguf",
        "M-UD-Q4_K_XL.gguf",
        "mtp-Q8_0.gguf",
        "mmproj-F16.gguf",
        "imatrix.gguf",
        "M-BF16.gguf",
    ]
    choice = hub.choose(names, tag)
    assert (choice and choice.shards[0]) == chosen
