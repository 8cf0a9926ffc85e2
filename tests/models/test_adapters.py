"""LoRA adapters, against PEFT."""

import shutil

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import quantise
from support.checkpoints.adapters import adapted_oracle
from support.checkpoints.oracle import assert_matches, distance, edit_json, greedy, oracle_for
from support.engines import runtime_of
from support.media.visual import picture, user
from support.server.serving import serve

from glisk import InputError, LoRARequest, ModelError, SamplingParams

PARTS = [picture(70, 50), "What is this?"]
TEXT = ["Why is the sky blue, and the grass green?"]
ALL_BUT_EXPERTS = r"(?!.*(\.experts|patch_embed|router)).*(_proj|qkv|attn\.proj|fc[12])"


def request(folder):
    return LoRARequest(folder.name, 1, folder)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Three for one model, each with its oracle. Only the first two change the tower."""
    kinds = [
        {"target_modules": r".*(_proj|qkv|attn\.proj|fc[12]|lm_head)", "use_rslora": True},
        {"r": 18, "rank_pattern": {"k_proj": 5}, "alpha_pattern": {r"layers\.1\..*": 40}},
        {"target_modules": ["v_proj", "up_proj"]},
    ]
    folders = [tmp_path_factory.mktemp("adapter") for _ in kinds]
    return [
        (request(folder), adapted_oracle(tiny("qwen3_vl"), folder, seed, **options))
        for seed, (folder, options) in enumerate(zip(folders, kinds, strict=True))
    ]


def test_a_mixed_batch_matches_peft(load, tiny, adapters, device):
    llm = load("qwen3_vl", dtype="float32", device=device, enable_lora=True)
    loras, oracles = zip(*adapters, (None, oracle_for(tiny("qwen3_vl"))), strict=True)
    expected = [oracle.answer(PARTS, 6) for oracle in oracles]
    mixed = llm.chat([user(*PARTS)] * 4, greedy(6), lora_request=loras)
    for lora, output, answer in zip(loras, mixed, expected, strict=True):
        assert_matches(output, answer, 0.002)
        assert_matches(llm.chat(user(*PARTS), greedy(6), lora_request=lora)[0], answer, 0.002)
        assert lora is None or distance(output, expected[-1]) > 0.05
    assert runtime_of(llm).engine.stats.pieces_encoded == 3

    scored = SamplingParams(max_tokens=1, prompt_logprobs=0)
    output = llm.chat([user(*TEXT)] * 2, scored, lora_request=[None, loras[0]])[1]
    with torch.no_grad():
        rows = oracles[0].model(**oracles[0].inputs(TEXT)).logits[0].log_softmax(-1)
    for row, scores in zip(rows, output.prompt_logprobs[1:], strict=False):
        ((token, score),) = scores.items()
        assert score.logprob == pytest.approx(row[token].item(), abs=0.002)


@pytest.mark.parametrize(
    "family",
    "qwen2_5_vl qwen3_5_moe gemma3 gemma4 glm4v internvl smolvlm paddleocr_vl hunyuan_vl".split(),
)
def test_other_families_follow_their_own_row_orders(load, tiny, tmp_path, family):
    targets = r".*(language_model.*_proj|vision_tower.*\.linear)" if family == "gemma4" else None
    targets = targets or ALL_BUT_EXPERTS + r"(_qkv|_[zab])?"
    oracle = adapted_oracle(tiny(family), tmp_path, target_modules=targets)
    llm = load(family, dtype="float32", enable_lora=True)
    output, plain = llm.chat([user(*PARTS)] * 2, greedy(3), lora_request=[request(tmp_path), None])
    answer = oracle.answer(PARTS, 3)
    assert_matches(output, answer, 0.002)
    assert distance(plain, answer) > 0.05


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 0.35), ("int4", 1.5)])
def test_no_cache_or_batch_changes_an_answer(load, adapters, tmp_path, dtype, tolerance):
    loras = [*(lora for lora, _ in adapters), None]
    alone = load("qwen3_vl", dtype=dtype, enable_lora=True, enable_prefix_caching=False)
    expected = [alone.chat(user(*PARTS), greedy(9), lora_request=lora)[0] for lora in loras]
    assert (
        expected[-1].outputs
        == load("qwen3_vl", dtype=dtype).chat(user(*PARTS), greedy(9))[0].outputs
    )
    for output, (_, oracle) in zip(expected, adapters, strict=False):
        answer = oracle.answer(PARTS, 1)
        scores = output.outputs[0].logprobs[0]
        assert max(abs(s.logprob - answer.logprobs[0][t]) for t, s in scores.items()) < tolerance
    for order in ([3, 0, 1, 2], [2, 1, 0, 3]):  # The second engine finds the first's work on disk.
        options = {"max_num_batched_tokens": 11, "cache_dir": tmp_path}
        with load("qwen3_vl", dtype=dtype, enable_lora=True, **options) as llm:
            chosen = [loras[index] for index in order] * 2
            outputs = llm.chat([user(*PARTS)] * 8, greedy(9), lora_request=chosen)
        assert [each.outputs for each in outputs] == [expected[i].outputs for i in order] * 2
    assert all(output.num_cached_tokens for output in outputs)


def test_over_a_files_own_four_bits(load, tiny, tmp_path):
    packed, floats = quantise.write_pair(tiny("qwen2_5_vl"), tmp_path, quantise.awq)
    oracle = adapted_oracle(floats, tmp_path / "adapter")
    answer = oracle.answer(PARTS, 1)
    llm = load(packed, enable_lora=True)
    loras = [request(tmp_path / "adapter"), None]
    output, plain = llm.chat([user(*PARTS)] * 2, greedy(1), lora_request=loras)
    assert distance(output, answer) < distance(plain, answer) / 4


def test_files_that_change_are_read_again(load, adapters, tmp_path):
    llm = load("qwen3_vl", enable_lora=True)
    for lora, _ in adapters[:2]:
        shutil.copytree(lora.lora_path, tmp_path, dirs_exist_ok=True)
        ours, theirs = llm.chat(
            [user(*TEXT)] * 2, greedy(3), lora_request=[request(tmp_path), lora]
        )
        assert ours.outputs == theirs.outputs


def test_what_cannot_work_is_refused_by_name(load, adapters, tmp_path, monkeypatch):
    llm = load("qwen3_vl", enable_lora=True)
    good = adapters[2][0]
    tensors = load_file(good.lora_path / "adapter_model.safetensors")
    name = min(tensors)
    for config, changed, cause in [
        ({"use_dora": True}, {}, "option use_dora"),
        ({"bias": "all"}, {}, "option bias"),
        ({"init_lora_weights": "pissa"}, {}, "option init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "option peft_type"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "option target_parameters"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(2, 2)}, "modules_to_save"),
        ({}, {name: torch.ones(3, 64)}, "another base model"),
        ({}, {name: tensors[name] * np.nan}, "not finite"),
        ({}, {name.replace(".0.", ".9."): torch.ones(3, 64)}, "not two matrices"),
        ({}, {k.replace(".0.", ".9."): v.clone() for k, v in tensors.items()}, "layers.9"),
    ]:
        shutil.copytree(good.lora_path, tmp_path, dirs_exist_ok=True)
        edit_json(tmp_path / "adapter_config.json", lambda c, new=config: c.update(new))
        save_file(tensors | changed, tmp_path / "adapter_model.safetensors")
        with pytest.raises(ModelError, match=f"the adapter {tmp_path.name} .*{cause}"):
            llm.chat(user(*TEXT), lora_request=request(tmp_path))
    with pytest.raises(InputError, match="enable_lora"):
        load("qwen3_vl").chat(user(*TEXT), lora_request=good)

    shutil.copytree(good.lora_path, tmp_path, dirs_exist_ok=True)
    settings = runtime_of(llm).settings
    monkeypatch.setitem(vars(settings), "model", "owner/Small-Instruct-GGUF:Q8_0")
    edit_json(
        tmp_path / "adapter_config.json", lambda c: c.update(base_model_name_or_path="a/Small")
    )
    with pytest.raises(ModelError, match="trained on a/Small"):
        llm.chat(user(*TEXT), lora_request=request(tmp_path))
    copy = {"base_model_name_or_path": "unsloth/small-instruct-bnb-4bit"}
    edit_json(tmp_path / "adapter_config.json", lambda config: config.update(copy))
    assert llm.chat(user(*TEXT), greedy(1), lora_request=request(tmp_path))[0].finished


def test_each_dialect_chooses_by_the_models_name(load, tiny, adapters):
    lora = adapters[0][0]
    llm = load("qwen3_vl", enable_lora=True)
    plain, tuned = llm.chat([user(*TEXT)] * 2, greedy(8), lora_request=[None, lora])
    assert plain.outputs[0].text != (text := tuned.outputs[0].text)
    flags = ["--enable-lora", "--lora-modules", f"tuned={lora.lora_path}", "--max-lora-rank", 64]
    with serve(
        tiny("qwen3_vl"), "--device", "cpu", "--served-model-name", "base", *flags
    ) as server:
        assert [(m.id, m.parent) for m in server.openai.models.list()] == [
            ("base", None),
            ("tuned", "base"),
        ]
        body = {"model": "tuned", "messages": [{"role": "user", "content": TEXT[0]}]}
        limits = {"max_tokens": 8, "temperature": 0}
        reply = server.openai.chat.completions.create(**body, **limits)
        assert (reply.model, reply.choices[0].message.content) == ("tuned", text)
        reply = server.openai.chat.completions.create(**body | {"model": "base"}, **limits)
        assert reply.choices[0].message.content == plain.outputs[0].text
        reply = server.openai.completions.create(model="tuned", prompt=tuned.prompt, **limits)
        assert reply.choices[0].text == text
        reply = server.http.post("/v1/messages", json=body | limits).json()
        assert reply["content"][0]["text"] == text
        more = {"stream": False, "options": {"num_predict": 8, "temperature": 0}}
        assert server.http.post("/api/chat", json=body | more).json()["message"]["content"] == text
        reply = server.openai.responses.create(
            model="tuned", input=TEXT[0], max_output_tokens=8, temperature=0
        )
        assert reply.output_text == text
        with pytest.raises(openai.NotFoundError, match="base, tuned are"):
            server.openai.chat.completions.create(**body | {"model": "other"})


def test_factors_of_layers_that_share_a_cache_are_skipped(load, tiny, tmp_path):
    """transformers 5.5 still gave those layers a v_proj, which PEFT then adapted."""
    oracle = adapted_oracle(tiny("gemma4"), tmp_path, target_modules=r".*language_model.*[qv]_proj")
    path = tmp_path / "adapter_model.safetensors"
    factors = load_file(path)
    idle = {
        name.replace("layers.0.", "layers.5."): factor.clone()
        for name, factor in factors.items()
        if "layers.0.self_attn.v_proj" in name
    }
    assert len(idle) == 2 and not idle.keys() & factors.keys()
    save_file(factors | idle, path)
    llm = load("gemma4", dtype="float32", enable_lora=True)
    output = llm.chat(user(*TEXT), greedy(3), lora_request=request(tmp_path))[0]
    assert_matches(output, oracle.answer(TEXT, 3), 0.002)
    save_file(idle, path)
    with pytest.raises(ModelError, match="only layers that are never run"):
        llm.chat(user(*TEXT), greedy(3), lora_request=request(tmp_path))
