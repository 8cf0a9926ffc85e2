"""Drafts from each source save steps, and change no bit of an answer."""

import json
import random
from dataclasses import replace

import openai
import pytest
from support.engines import block_sizes, chat_at_once, runtime_of
from support.media.visual import picture, user
from support.server.serving import serve

from glisk import LLM, InputError, ModelError, SamplingParams, StructuredOutputsParams
from glisk.cli.arguments import parse, settings_of
from glisk.models.runner import LocalModelRunner

LETTERS = StructuredOutputsParams(regex="[a-f ]+")  # So that text and tokens correspond.
SCHEMA = {
    "type": "object",
    "properties": {"shop_name": {"enum": ["north side", "south"]}, "is_paid": {"type": "boolean"}},
    "required": ["shop_name", "is_paid"],
    "additionalProperties": False,
}
QUESTIONS = [user(picture(60, 40, 1), "What?"), user("ab cd ab cd ab cd ab"), user("Why?")]


def stats_of(llm):
    return runtime_of(llm).engine.stats


def answers(outputs):
    return [output.outputs for output in outputs]


def with_errors(text, rng):
    return "".join(
        rng.choice(["", "z", letter + "y"]) if rng.random() < 0.06 else letter for letter in text
    )


def random_params(rng):
    return SamplingParams(
        n=rng.choice([1, 1, 2]),
        temperature=rng.choice([0, 1]),
        top_p=rng.choice([1, 0.9]),
        seed=rng.randrange(99),
        frequency_penalty=rng.choice([0, 0.5]),
        repetition_penalty=rng.choice([1, 1.3]),
        stop=rng.choice([None, "fa"]),
        min_tokens=30,
        max_tokens=rng.randint(30, 80),
        logprobs=2,
        structured_outputs=LETTERS,
    )


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize(
    "family", ["smolvlm", "qwen3_vl", "gemma3", "qwen3_5", "qwen3_vl_moe", "gemma4"]
)
def test_predictions_change_no_answer(load, family, dtype):
    rng = random.Random(family)
    questions = QUESTIONS * 3
    params = [random_params(rng) for _ in questions]
    plain = load(family, dtype=dtype, speculation=False)
    expected = plain.chat(questions, params)
    predicting = [
        replace(one, prediction=with_errors(output.outputs[0].text, rng))
        for one, output in zip(params, expected, strict=True)
    ]
    block_bytes, state_bytes = block_sizes(plain)
    blocks = max(len(output.prompt_token_ids) for output in expected) // 16 + 8
    roomy = load(family, dtype=dtype)
    tight = load(
        family,
        dtype=dtype,
        max_num_batched_tokens=13,
        kv_cache_memory_bytes=blocks * block_bytes * (2 if state_bytes else 1),
    )
    for llm in (roomy, tight):
        assert answers(chat_at_once(llm, questions, predicting)) == answers(expected)
        assert 50 < stats_of(llm).accepted_draft_tokens < stats_of(llm).draft_tokens
    assert stats_of(tight).preemptions or state_bytes
    assert stats_of(plain).drafts == 0


def test_a_right_prediction_takes_few_steps_and_ends_at_the_context(load, device):
    params = SamplingParams(temperature=1, seed=3, min_tokens=50, structured_outputs=LETTERS)
    options = {"device": device, "dtype": "float32", "max_model_len": 96}
    (expected,) = load("smolvlm", speculation=False, **options).generate("Go", params)[0].outputs
    llm = load("smolvlm", **options)
    (output,) = llm.generate("Go", replace(params, prediction=expected.text + "abc" * 9))
    assert output.outputs[0].token_ids == expected.token_ids
    assert stats_of(llm).accepted_draft_tokens > 0.8 * len(expected.token_ids)
    assert output.metrics.accepted_prediction_tokens > 0.9 * len(expected.token_ids)
    assert output.metrics.rejected_prediction_tokens >= 27


def test_tokens_that_a_grammar_forces_are_drafted(load):
    constraint = StructuredOutputsParams(json=SCHEMA)
    params = SamplingParams(n=3, seed=1, logprobs=1, structured_outputs=constraint)
    llm = load("smolvlm")
    (output,) = llm.chat(user("Which?"), params)
    assert [output.outputs] == answers(
        load("smolvlm", speculation=False).chat(user("Which?"), params)
    )
    assert set(json.loads(output.outputs[0].text)) == set(SCHEMA["required"])
    assert stats_of(llm).accepted_draft_tokens > 0.6 * stats_of(llm).generated_tokens


def test_an_answer_that_repeats_itself_is_drafted(load):
    params = SamplingParams(temperature=0, max_tokens=120, logit_bias={70: 100}, logprobs=1)
    llm = load("smolvlm")
    expected = load("smolvlm", speculation=False).generate("Go", params)
    assert answers(llm.generate("Go", params)) == answers(expected)
    assert stats_of(llm).accepted_draft_tokens > 90


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Tiny checkpoints all have one size. This makes a draft model count as a tenth of it."""
    monkeypatch.setattr(
        "glisk.loading.draft._size", lambda model: 10 if model.runner.encoders else 1
    )


@pytest.mark.parametrize("budget", [7, 256])
def test_a_draft_model_that_agrees_is_followed(load, tiny, cheap_drafts, device, budget):
    options = {"device": device, "dtype": "float32", "max_num_batched_tokens": budget}
    params = SamplingParams(temperature=0, max_tokens=70, ignore_eos=True)
    questions = [user("Why?"), user("A longer question, in several chunks.")]
    expected = load("qwen3_vl", speculation=False, **options).chat(questions, params)
    config = {"model": tiny("qwen3_vl"), "num_speculative_tokens": 4, "prompt_lookup_min": 60}
    llm = load("qwen3_vl", speculative_config=config, **options)
    for output, wanted in zip(llm.chat(questions, params), expected, strict=True):
        assert output.outputs[0].token_ids == wanted.outputs[0].token_ids
    stats = stats_of(llm)
    assert stats.accepted_draft_tokens == stats.draft_tokens > 70
    assert stats.draft_tokens <= 4 * stats.drafts


def test_a_draft_model_that_disagrees_is_rested(load, tiny, cheap_drafts):
    params = SamplingParams(seed=1, max_tokens=400, ignore_eos=True, logprobs=1)
    expected = load("smolvlm", speculation=False).chat(QUESTIONS[0], params)
    llm = load("smolvlm", speculative_config={"model": tiny("smolvlm", seed=1)})
    assert answers(llm.chat(QUESTIONS[0], params)) == answers(expected)
    assert 0 < stats_of(llm).draft_tokens < 50
    llm.close()


def test_a_draft_model_that_fails_or_is_full_fails_no_request(
    load, tiny, cheap_drafts, monkeypatch, caplog
):
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    expected = answers(load("smolvlm", speculation=False).chat(QUESTIONS, params))
    monkeypatch.setattr("glisk.loading.draft.DRAFT_CACHE_BYTES", 40_000)
    llm = load("smolvlm", speculative_config={"model": tiny("smolvlm")})
    draft_model = runtime_of(llm).engine._speculator._model
    assert answers(llm.chat(QUESTIONS, params)) == expected
    forward = LocalModelRunner.forward
    monkeypatch.setattr(
        LocalModelRunner, "forward", lambda n, c: forward(n, c) if n.encoders else 1 / 0
    )
    assert answers(llm.chat(QUESTIONS, params)) == expected
    assert "Drafting failed" in caplog.text
    llm.close()
    assert draft_model._pool.held == 0


def test_draft_models_that_cannot_work_are_refused(tiny):
    with pytest.raises(ModelError, match="has recurrent layers"):
        LLM(tiny("qwen3_5"), speculative_config={"model": tiny("qwen3_5")})
    with pytest.raises(ModelError, match="has another tokenizer"):
        LLM(tiny("smolvlm"), speculative_config={"model": "HuggingFaceTB/SmolLM2-135M-Instruct"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "eagle"}}, "draft_model or mtp, not 'eagle'"),
        ({"speculative_config": {"method": "draft_model"}}, "must name the draft model"),
        ({"speculative_config": {"method": "ngram", "model": "a/b"}}, "goes with the method"),
        ({"speculative_config": {"tree": 1}}, "has no tree"),
        ({"speculative_config": {"num_speculative_tokens": 0}}, "num_speculative_tokens"),
        ({"speculative_config": {"prompt_lookup_min": 3, "prompt_lookup_max": 2}}, "lookup_max"),
        ({"speculative_config": "ngram"}, "must be a mapping"),
        ({"speculative_config": {"method": "ngram"}, "speculation": False}, "speculation is off"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        LLM("never/loaded", **options)


def test_the_flags():
    assert not settings_of(parse(["serve", "--no-speculation"])).speculation
    flags = ["--speculative-config.model", "ngram", "--speculative_config.prompt_lookup_max", "4"]
    config = settings_of(parse(["serve", *flags])).speculative
    assert (config.method, config.model, config.prompt_lookup_max) == ("ngram", None, 4)


def test_openais_prediction_field(tiny):
    with serve(tiny("smolvlm")) as server:

        def ask(**fields):
            return server.openai.chat.completions.create(
                model=str(tiny("smolvlm")),
                messages=[{"role": "user", "content": "Go"}],
                seed=5,
                max_tokens=40,
                extra_body={"structured_outputs": {"regex": LETTERS.regex}, "min_tokens": 40},
                **fields,
            )

        plain = ask()
        text = plain.choices[0].message.content
        assert plain.usage.completion_tokens_details is None
        parts = [{"type": "text", "text": text}, {"type": "text", "text": "xyz"}]
        reply = ask(prediction={"type": "content", "content": parts})
        details = reply.usage.completion_tokens_details
        assert reply.choices[0].message.content == text
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (40, 3)
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = ask(prediction={"type": "content", "content": text + "xyz"}, **streamed)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert last.usage.completion_tokens_details == details
        assert server.metrics()["vllm:spec_decode_num_accepted_tokens_total"] > 60
        with pytest.raises(openai.BadRequestError, match=r"prediction\.type"):
            ask(prediction={"type": "other", "content": text})
