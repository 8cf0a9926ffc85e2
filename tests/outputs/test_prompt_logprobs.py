"""The logprobs of a prompt's own tokens."""

import openai
import pytest
import torch
from support.checkpoints.oracle import oracle_for
from support.engines import block_sizes
from support.media.visual import movie, picture, user
from support.server.serving import serve

from glisk import SamplingParams
from glisk.models.decoder import Decoder

QUESTION = "Which of these colours is the brightest, and why? " * 2
SCORED = SamplingParams(temperature=0, max_tokens=2, prompt_logprobs=3, logprobs=3)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_they_match_transformers(load, tiny, family, device):
    parts = [picture(70, 50), QUESTION]
    llm = load(family, dtype="float32", device=device, max_num_batched_tokens=90)
    output = llm.chat(user(*parts), SCORED)[0]
    oracle = oracle_for(tiny(family))
    with torch.no_grad():
        expected = oracle.model(**oracle.inputs(parts)).logits[0].log_softmax(-1)
    first, *rest = output.prompt_logprobs
    assert first is None
    for token, scores, row in zip(output.prompt_token_ids[1:], rest, expected[:-1], strict=True):
        assert {token, row.argmax().item()} <= scores.keys() and len(scores) in (3, 4)
        for candidate, score in scores.items():
            assert score.logprob == pytest.approx(row[candidate].item(), abs=0.002)
        assert scores[token].rank == pytest.approx(1 + (row > row[token]).sum().item(), abs=1)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_serving_changes_none(load, family):
    chats = [user(movie(64, 64, 8, 2, seed), QUESTION) for seed in (0, 0, 1)]
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, prompt_logprobs=1, n=2)
    common = {"video_pruning_rate": 0.5, "media_io_kwargs": {"video": {"num_frames": 4}}}
    whole = load(family, enable_prefix_caching=False, **common)
    expected = [whole.chat(chat, params)[0] for chat in chats]
    assert len(expected[0].prompt_logprobs) == len(expected[0].prompt_token_ids)
    block, state = block_sizes(whole)
    blocks = 2 * len(expected[0].prompt_token_ids) // 16 + 6
    tight = blocks * block + 4 * state
    llm = load(family, max_num_batched_tokens=23, kv_cache_memory_bytes=tight, **common)
    for _ in range(2):
        for output, alone in zip(llm.chat(chats, params), expected, strict=True):
            assert output.prompt_token_ids == alone.prompt_token_ids
            assert (output.prompt_logprobs, output.outputs) == (
                alone.prompt_logprobs,
                alone.outputs,
            )


def test_an_answer_scores_alike_as_a_prompt_and_in_slices(load, monkeypatch):
    llm = load("llama")
    first = llm.generate(QUESTION * 3, SCORED)[0]
    rows = []
    logits = Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, x: rows.append(len(x)) or logits(self, x))
    answer = first.outputs[0]
    again = llm.generate({"prompt_token_ids": first.prompt_token_ids + answer.token_ids}, SCORED)[0]
    assert again.prompt_logprobs == first.prompt_logprobs + answer.logprobs
    assert max(rows) == 64 < len(first.prompt_token_ids)
    assert llm.generate({"prompt_token_ids": [5]}, SCORED)[0].prompt_logprobs == [None]


def test_the_server_echoes_them(tiny, load):
    prompts = [[72, 105, 33, 20], [65, 66]]
    outputs = load("llama").generate([{"prompt_token_ids": ids} for ids in prompts], SCORED)
    with serve(tiny("llama"), "--device", "cpu") as server:

        def complete(**fields):
            fields = {"prompt": prompts, "echo": True, "logprobs": 3, "temperature": 0} | fields
            return server.openai.completions.create(model="", **fields)

        for count in (0, 2):
            reply = complete(max_tokens=count)
            assert reply.usage.completion_tokens == 2 * count
            for choice, output in zip(reply.choices, outputs, strict=True):
                answer = output.outputs[0]
                ids = output.prompt_token_ids + answer.token_ids[:count]
                steps = zip(ids, output.prompt_logprobs + answer.logprobs, strict=False)
                expected = [scores and scores[token].logprob for token, scores in steps]
                assert choice.logprobs.token_logprobs == expected
                assert choice.logprobs.top_logprobs[0] is None
                assert len(choice.logprobs.tokens) == len(choice.logprobs.text_offset) == len(ids)
        chunks = [chunk.choices[0] for chunk in complete(max_tokens=2, stream=True)]
        streamed = [value for each in chunks[2:] for value in each.logprobs.token_logprobs]
        assert streamed == reply.choices[1].logprobs.token_logprobs

        field = {"prompt_logprobs": 3}
        scores = complete(echo=False, extra_body=field).choices[1].prompt_logprobs
        assert scores[0] is None
        assert scores[1]["66"]["logprob"] == outputs[1].prompt_logprobs[1][66].logprob
        chat = server.openai.chat.completions.create(
            model="", messages=user("Hi"), max_tokens=1, extra_body=field
        )
        assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens
        with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
            complete(stream=True, extra_body=field)
