"""What is special to Qwen3.5: snapshots of its recurrent state, and its reasoning."""

import json
import shutil
from dataclasses import replace

import pytest
from support.checkpoints.families import BYTES
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.visual import picture, user
from support.server.serving import serve

from glisk import SamplingParams, StructuredOutputsParams
from glisk.chat.formats import HERMES
from glisk.chat.reasoning import ReasoningParser
from glisk.step import CacheKind

OPEN, CLOSE = BYTES + 7, BYTES + 8


def test_a_growing_conversation_resumes_from_snapshots(load):
    warm, cold = load("qwen3_5"), load("qwen3_5", enable_prefix_caching=False)
    messages, known = user(picture(200, 150), "What is this?"), 0
    for turn in range(3):
        output = warm.chat(messages, greedy(20))[0]
        assert output.outputs == cold.chat(messages, greedy(20))[0].outputs
        assert known - 24 < output.num_cached_tokens <= known
        known = len(output.prompt_token_ids)
        messages += [{"role": "assistant", "content": f"Answer {turn}."}, *user("And what else?")]


def test_another_question_about_an_image_resumes_near_its_end(load):
    llm, photo = load("qwen3_5"), picture(224, 224)
    llm.chat(user(photo, "A long first question, " * 4), greedy(2))
    assert llm.chat(user(photo, "Why?"), greedy(2))[0].num_cached_tokens == 48  # It ends at 56.


def test_an_answer_keeps_only_its_latest_snapshot(load):
    llm, ids = load("qwen3_5"), list(range(40))
    answer = llm.generate({"prompt_token_ids": ids}, greedy(100))[0].outputs[0].token_ids
    states = runtime_of(llm).engine.caches.groups[CacheKind.STATE]
    assert len(states.pool._cached) == 2  # And the prompt's.
    longer = llm.generate({"prompt_token_ids": [*ids, *answer]}, greedy(1))[0]
    assert longer.num_cached_tokens == 128


def test_a_shared_opening_gets_a_snapshot_where_prompts_part(load):
    llm = load("qwen3_5")
    prompts = [{"prompt_token_ids": [*range(70), *[last] * 60]} for last in range(3)]
    assert [llm.generate(p, greedy(1))[0].num_cached_tokens for p in prompts] == [0, 0, 64]


@pytest.mark.parametrize(
    ("prompt", "tokens", "reasoning", "answer"),
    [
        ([1, OPEN, 10], ["é", CLOSE, "\n\n", "b", OPEN], "é", "b<think>"),
        ([1], [OPEN, "\n", "a\n", CLOSE, "\n", " b"], "a\n", " b"),
        ([OPEN, 10, CLOSE, 10], ["\nb", CLOSE], "", "\nb</think>"),
        ([OPEN], ["cut short"], "cut short", ""),
    ],
)
def test_reasoning_is_told_from_the_answer(runtime, prompt, tokens, reasoning, answer):
    tokenizer = runtime("qwen3_5").input_processor.tokenizer
    follower = ReasoningParser(tokenizer, HERMES.reasoning_tags)
    follower.begin(prompt)
    parts = [
        follower.split(token, tokenizer.token_bytes(token))
        for given in tokens
        for token in (
            [given]
            if isinstance(given, int)
            else tokenizer.encode_marked(given, (), add_bos=False)[0]
        )
    ]
    assert "".join(text for text, _ in parts) == reasoning
    assert b"".join(data for _, data in parts).decode() == answer


@pytest.fixture
def thinker(tiny, tmp_path):
    """Its template opens the reasoning, as the real one does."""
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text(
        template.read_text().replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    )
    return folder


def test_a_schema_binds_only_what_follows_the_reasoning(load, thinker):
    params = SamplingParams(seed=1, max_tokens=400, logit_bias={CLOSE: 3})
    choice = StructuredOutputsParams(choice=["yes", "no"])
    answer = (
        load(thinker).chat(user("Well?"), replace(params, structured_outputs=choice))[0].outputs[0]
    )
    assert answer.reasoning and answer.text in ("yes", "no")


def test_the_server_returns_reasoning_apart(thinker):
    body = {"messages": user("Well?"), "seed": 1, "max_tokens": 200, "logit_bias": {CLOSE: 3}}
    body |= {"temperature": 1, "ignore_eos": True}
    with serve(thinker) as server:
        whole = server.http.post("/v1/chat/completions", json=body).json()
        events = server.http.post("/v1/chat/completions", json=body | {"stream": True}).text
    message = whole["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] and message["content"]
    deltas = [
        json.loads(line[6:])["choices"][0]["delta"]
        for line in events.split("\n")
        if "{" in line[6:7]
    ]
    for field in ("reasoning", "content"):
        assert "".join(delta.get(field, "") for delta in deltas) == message[field]
