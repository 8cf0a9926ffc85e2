"""Checkpoints as their makers publish them, where that is not how transformers saves them."""

import base64
import io
import itertools
import json
import shutil

import numpy as np
import pytest
import regex
import sentencepiece
from safetensors.numpy import load_file, save_file
from support.checkpoints import families
from support.checkpoints import tiny as tiny_checkpoints
from support.checkpoints.families import BYTES
from support.checkpoints.oracle import edit_json, greedy
from support.engines import block_sizes, runtime_of
from support.media.visual import encoded, image_part, movie, picture, user
from support.server.serving import serve

from glisk import LLM, ModelError, SamplingParams
from glisk.backends.sampling import SampledToken
from glisk.chat.formats import HERMES
from glisk.chat.reasoning import ReasoningParser
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf.vocabulary import KIMI
from glisk.debug.verification import answer_along, divergences
from glisk.models.layers.attention import KvSharingAttention
from glisk.prompt.tokenizer import Tokenizer


def test_ernie_in_baidus_layout(load, tiny, tmp_path):
    converted = shutil.copytree(tiny("ernie4_5_vl_moe"), tmp_path / "converted")
    (converted / "font.ttf").rename(converted / "Roboto-Regular.ttf")
    (converted / "video_preprocessor_config.json").write_text('{"min_frames": 16}')
    published = shutil.copytree(converted, tmp_path / "published")
    (published / "video_preprocessor_config.json").unlink()
    config = json.loads((converted / "config.json").read_text())
    config |= config.pop("text_config") | {
        "model_type": "ernie4_5_moe_vl",
        "im_patch_id": config.pop("image_token_id"),
        "moe_num_experts": [4, 4],
        "moe_num_shared_experts": 2,
        "moe_layer_interval": 1,
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [4, 3],
    }
    del config["video_token_id"], config["vision_config"]["intermediate_size"]
    config["vision_config"]["mlp_ratio"] = 1.5
    (published / "config.json").write_text(json.dumps(config))
    media = {
        f"{kind}_url": f"<|{name}_START_TOKEN|><|{kind}@placeholder|><|{name}_END_TOKEN|>"
        for kind, name in [("image", "IMAGE"), ("video", "VIDEO")]
    }
    template = families.chat_template("<|im_start|>", "<|im_end|>", "assistant", **media)
    (published / "chat_template.jinja").write_text(template)
    question = user(picture(90, 60), "and", movie(60, 40, 2, 2), "<|image@placeholder|>?")
    options = {"dtype": "float32", "max_image_tokens": 12}
    ours, theirs = (load(f, **options).chat(question, greedy(6))[0] for f in (published, converted))
    assert len(ours.prompt_token_ids) == len(theirs.prompt_token_ids)
    assert ours.outputs == theirs.outputs


def test_a_tokenizer_that_is_only_ranks(tmp_path):
    text = json.__doc__[:1500] + " DON'T camelCase汉字and 12345 naïve\n\n🙂"
    words = [word.encode() for word in regex.findall(KIMI, text, regex.V1)]
    assert {b" DON'T", b"Case", "汉字".encode(), b"and", b"123"} <= set(words)
    parts = (word[at : at + size] for size in (3, 2, 4) for word in words[::2] for at in range(3))
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *filter(None, parts)])
    ranks = {token: rank for rank, token in enumerate(tokens)}

    def merged(word):
        parts = [word] if word in ranks else [bytes([byte]) for byte in word]
        pairs = itertools.pairwise
        while unions := [
            (ranks[a + b], i) for i, (a, b) in enumerate(pairs(parts)) if a + b in ranks
        ]:
            _, at = min(unions)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [ranks[part] for part in parts]

    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {len(ranks) + 2: {"content": "<|media_pad|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    ours = Tokenizer(Checkpoint(tmp_path).tokenizer_json())
    expected = [token for word in words for token in merged(word)]
    assert ours.encode_marked(text + "<|media_pad|>", (), add_bos=False)[0] == [*expected, *added]


def test_ovis_in_its_makers_layout(load, tiny, tmp_path):
    """Their tokenizer ends before the delimiters, and their template writes <image>."""
    folder = shutil.copytree(tiny("ovis2_5"), tmp_path / "model")
    delimiters = range(BYTES + 5, BYTES + 9)

    def as_published(config):
        config["llm_config"] = config.pop("text_config")
        config["vit_config"] = config.pop("vision_config") | {"fullatt_block_indexes": "1"}
        del config["vit_config"]["layer_types"]

    def cut(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        tokenizer["model"]["vocab"] = {k: i for k, i in vocabulary.items() if i < delimiters.start}
        del tokenizer["added_tokens"][-len(delimiters) :]

    edit_json(folder / "config.json", as_published)
    edit_json(folder / "tokenizer.json", cut)
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("<ovis_", "<"))
    question = user(picture(120, 70), "Is <image> text?", movie(64, 48, 4, 2))
    ours, converted = (load(m).chat(question, greedy(5))[0] for m in (folder, "ovis2_5"))
    assert set(delimiters) <= set(ours.prompt_token_ids)
    assert ours.prompt_token_ids == converted.prompt_token_ids
    assert ours.outputs[0].logprobs == converted.outputs[0].logprobs


def test_latent_attention_caches_only_the_latent(load, device):
    """A layer's is 64 values and a rotary key of 16. Expanded, its four heads would take 288."""
    block_bytes, _ = block_sizes(load("deepseek_v3", device=device, dtype="float32"))
    values = block_bytes // (16 * 4 * 4)
    assert values == (2 * (80 + 1) if device == "cpu" else 80)


def test_a_tokenizer_that_is_only_sentencepiece(tmp_path):
    model = io.BytesIO()
    lines = [line for line in json.__doc__.splitlines() if line.strip()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        minloglevel=2,
    )
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "added_tokens.json").write_text('{"<|IMAGE_START|>": 500}')
    ours = Tokenizer(Checkpoint(tmp_path).tokenizer_json())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for text in [*lines, "  naïve 夢\n🙂 "]:
        assert ours.encode_marked(text, (), add_bos=False)[0] == theirs.encode(text)
    assert ours.encode_marked("<|IMAGE_START|>", (), add_bos=False)[0] == [500]


def test_an_end_token_that_only_text_config_lists(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    edit_json(
        folder / "config.json", lambda config: config["text_config"].update(eos_token_id=BYTES)
    )
    for token in (BYTES, BYTES + 2):  # The second is the tokenizer's.
        params = SamplingParams(logit_bias={token: 100}, max_tokens=5)
        assert load(folder).chat(user("Hi"), params)[0].outputs[0].finish_reason == "stop"


def test_a_marker_that_is_not_one_token_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("image_pad", "other"))
    with pytest.raises(ModelError, match=r"has no token for <\|image_pad\|>"):
        LLM(folder)


def test_glms_answer_and_box_tags_are_not_text(load, tmp_path, monkeypatch):
    tags = ["<think>", "</think>", "<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>"]
    family = families.glm()
    family.specials.extend(tags)
    tiny_checkpoints.write(family, tmp_path)

    def as_plain_tokens(tokenizer):
        for token in tokenizer["added_tokens"]:
            token["special"] = token["content"] not in tags

    edit_json(tmp_path / "tokenizer.json", as_plain_tokens)
    llm = load(tmp_path, speculation=False)
    text = "<think>Hm</think>\n<answer>It is <|begin_of_box|>4<|end_of_box|>.</answer>"
    tokens = runtime_of(llm).input_processor.tokenizer.encode_marked(text, (), add_bos=False)[0]

    def answer(**options):
        forced = iter(tokens)
        monkeypatch.setattr(
            runtime_of(llm).runner, "sample", lambda _: [SampledToken(next(forced))]
        )
        return llm.chat(user("?"), SamplingParams(max_tokens=len(tokens), **options))[0].outputs[0]

    assert (answer().reasoning, answer().text) == ("Hm", "It is 4.")
    assert answer(skip_special_tokens=False).text == "It is <|begin_of_box|>4<|end_of_box|>."


def test_each_images_resized_size_is_reported(load, tiny):
    images = [picture(300, 130), picture(60, 100)]
    output = load("qwen2_5_vl").chat(user(*images), greedy(1))[0]
    assert output.image_sizes == [(308, 140), (56, 112)]
    body = {"messages": user(*(image_part(encoded(each)) for each in images))}
    with serve(tiny("qwen2_5_vl")) as server:
        for path, more in [("/tokenize", {}), ("/v1/chat/completions", {"max_tokens": 1})]:
            reply = server.http.post(path, json=body | more).json()
            assert reply["image_sizes"] == [[308, 140], [56, 112]]


def test_large_norm_gains_cost_four_bit_weights_little(runtime, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    tensors = {
        name: tensor.copy() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    readers = {
        "input_layernorm": ["self_attn.q", "self_attn.k", "self_attn.v"],
        "post_attention_layernorm": ["mlp.gate", "mlp.up"],
    }
    for layer in range(4):
        for norm, names in readers.items():
            tensors[f"model.layers.{layer}.{norm}.weight"][::30] *= 32
            for name in names:
                tensors[f"model.layers.{layer}.{name}_proj.weight"][:, ::30] /= 32
    save_file(tensors, folder / "model.safetensors")
    exact = answer_along(
        runtime("qwen2", dtype="float32"), ["Tell me about the tides."], 60, range(60)
    )

    def divergence(model):
        ours = answer_along(
            runtime(model, dtype="int4"), ["Tell me about the tides."], 60, range(60)
        )
        return np.mean(divergences(exact.logprobs, ours.logprobs))

    assert divergence(folder) < 1.5 * divergence("qwen2")


def test_gemma_4s_thought_channel_is_reasoning():
    family = families.small_gemma4()
    family.specials.extend(["<|channel>", "<channel|>"])
    tokenizer = Tokenizer(tiny_checkpoints.build_tokenizer(family).to_str())
    follower = ReasoningParser(tokenizer, HERMES.reasoning_tags)
    tokens = tokenizer.encode_marked("<|channel>thought\nHm<channel|>Four", (), add_bos=False)[0]
    parts = [follower.split(token, tokenizer.token_bytes(token)) for token in tokens]
    assert "".join(text for text, _ in parts) == "Hm"
    assert b"".join(data for _, data in parts) == b"Four"


def test_a_prompt_skips_the_layers_that_share_a_cache(load, monkeypatch):
    rows = []
    project = KvSharingAttention.project_and_cache

    def counting(self, x, plan):
        rows.append(x.shape[0])
        return project(self, x, plan)

    monkeypatch.setattr(KvSharingAttention, "project_and_cache", counting)
    load("gemma4", max_num_batched_tokens=16).generate(
        "A prompt of several chunks. " * 3, greedy(1)
    )
    assert rows == [1, 1]
