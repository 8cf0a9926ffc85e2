"""The sampler, the text stream, and their options through the library."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.media.visual import user

from glisk import InputError, SamplingParams, StructuredOutputsParams
from glisk.backends.cpu.sampler import sample
from glisk.backends.sampling import SamplingRule
from glisk.chat.detokenizer import IncrementalDetokenizer

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32)
LOGITS = np.log(CHANCES) + 2
HELLO, END = user("Hello"), 258
GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_p": 0.75}, [0, 40, 0, 30, 15]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),
        ({"min_p": 0.2}, [10, 40, 0, 30, 15]),
        ({"banned": {1}}, [10, 0, 5, 30, 15]),
        ({"banned": {3}}, [10, 40, 5, 0, 15]),
        ({"banned": {1}, "temperature": 0}, [0, 0, 0, 1, 0]),
        ({"banned": {3}, "temperature": 0}, [0, 1, 0, 0, 0]),
        ({"banned": {3}, "temperature": 0, "offsets": {3: 9}}, [0, 1, 0, 0, 0]),
        ({"offsets": {2: np.log(4)}}, [10, 40, 20, 30, 15]),
        ({"repetition_penalty": 2, "repeated": {1, 2}}, np.exp(LOGITS * [1, 0.5, 2, 1, 1])),
        ({"allowed": np.array([0b00101], np.uint8)}, [2, 0, 1, 0, 0]),
        ({"allowed": np.array([0b00100], np.uint8), "banned": {2}}, [0, 0, 1, 0, 0]),
    ],
)
def test_distribution(options, weights):
    rules = (
        SamplingRule(**{"temperature": 1} | options, draw=draw) for draw in np.arange(1000) / 1000
    )
    counts = np.bincount([sample(LOGITS, rule).token for rule in rules], minlength=5)
    np.testing.assert_allclose(counts / 1000, np.divide(weights, np.sum(weights)), atol=0.002)


def test_logprobs_are_the_models_own():
    scores = sample(LOGITS, SamplingRule(offsets={2: 100}, logprobs=2)).scores
    assert [(score.token, score.rank) for score in scores] == [(2, 5), (1, 1), (3, 2)]
    np.testing.assert_allclose(
        np.exp([score.logprob for score in scores]), [0.05, 0.4, 0.3], rtol=1e-5
    )


def test_not_a_number_is_not_a_token():
    assert sample(np.array([1, np.nan], np.float32), SamplingRule()) is None


@settings(max_examples=400, derandomize=True, database=None)
@given(
    text=st.text("ab夢🙂", max_size=12),
    stops=st.lists(st.text("ab夢🙂", min_size=1, max_size=3), max_size=3),
    size=st.integers(1, 6),
    include=st.booleans(),
)
def test_streamed_text_never_splits_a_character_or_leaks_a_stop(text, stops, size, include):
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(found)[0 if include else 1]] if found else text
    stream, data, shown = IncrementalDetokenizer(stops, include), text.encode(), ""
    for at in range(0, len(data), size):
        shown += stream.push(data[at : at + size], may_stop=True, last=at + size >= len(data))
        assert expected.startswith(shown)
        if stream.stopped_by:
            break
    assert shown == expected


def answer(llm, base=GREEDY, **changes):
    return llm.chat(HELLO, replace(base, **changes))[0].outputs[0]


def test_stopping(load):
    llm = load("llama")
    plain = answer(llm)
    assert (len(plain.token_ids), plain.finish_reason) == (30, "length")
    stop = re.search("[!-~]{2}", plain.text[3:])[0]
    cut = answer(llm, stop=stop)
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (
        plain.text.partition(stop)[0],
        "stop",
        stop,
    )
    assert answer(llm, stop=stop, include_stop_str_in_output=True).text == cut.text + stop
    token = plain.token_ids[5]
    by_id = answer(llm, stop_token_ids=[token])
    assert (by_id.token_ids, by_id.stop_reason) == (
        plain.token_ids[: plain.token_ids.index(token) + 1],
        token,
    )


def test_the_end_token(load):
    llm, eager = load("llama"), replace(GREEDY, logit_bias={END: 100}, ignore_eos=False)
    assert (answer(llm, eager).token_ids, answer(llm, eager).text) == ([END], "")
    assert answer(llm, eager, min_tokens=4).token_ids.index(END) == 4
    assert answer(llm, eager, ignore_eos=True).token_ids == [END] * 30
    assert (
        answer(llm, eager, ignore_eos=True, max_tokens=1, skip_special_tokens=False).text
        == "<|im_end|>"
    )


def test_seeds_and_choices(load):
    llm, params = load("llama"), SamplingParams(seed=5, n=3, max_tokens=20)
    first, again, other = llm.chat([HELLO] * 3, [params, params, replace(params, seed=6)])
    assert first.outputs == again.outputs != other.outputs
    assert len({tuple(choice.token_ids) for choice in first.outputs}) == 3


def test_penalties_count_the_answers_own_tokens(load):
    llm, biased = load("llama"), replace(GREEDY, logit_bias={65: 30, 66: 30})
    free = answer(llm, biased, logprobs=0)
    taxed = answer(llm, biased, frequency_penalty=2, presence_penalty=2)
    assert set(free.token_ids) <= {65, 66} and set(taxed.token_ids) > {65, 66}
    assert free.cumulative_logprob == pytest.approx(
        sum(s[t].logprob for s, t in zip(free.logprobs, free.token_ids, strict=True))
    )
    unique = answer(llm, repetition_penalty=1000).token_ids
    assert len(set(unique)) == 30


@pytest.mark.parametrize("tokens", [None, 8])
def test_characters_split_across_tokens(load, tokens):
    llm = load("llama")
    params = SamplingParams(
        max_tokens=tokens, structured_outputs=StructuredOutputsParams(regex="夢硯🙂ď")
    )
    deltas = [output.outputs[0].text for output in llm.stream_chat(HELLO, params)]
    assert (
        "".join(deltas)
        == llm.chat(HELLO, params)[0].outputs[0].text
        == ("夢硯\ufffd" if tokens else "夢硯🙂ď")
    )


@pytest.mark.parametrize(
    "wanted",
    [
        {"choice": ["\ud800"]},
        {"regex": "(" * 100_000 + ")" * 100_000},
        {"grammar": "start: " + "(" * 100_000 + '"a"' + ")" * 100_000},
        {"json": "[" * 100_000},
        {"json": {"$ref": "#/$defs/missing"}},
        {"json": {"$ref": "#"}},
    ],
)
def test_a_grammar_that_cannot_be_used_is_refused(load, wanted):
    with pytest.raises(InputError, match="schema or grammar"):
        answer(load("llama"), structured_outputs=StructuredOutputsParams(**wanted))


def test_a_control_token_in_a_schema_is_spelled_as_text(load):
    wanted = StructuredOutputsParams(json={"const": "<|im_end|>"})
    result = answer(load("llama"), structured_outputs=wanted)
    assert json.loads(result.text) == "<|im_end|>" and END not in result.token_ids


@pytest.mark.parametrize(
    "bad",
    [
        {"n": 0},
        {"max_tokens": 0},
        {"max_tokens": 2, "min_tokens": 3},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"stop": [""]},
        {"logprobs": 21},
        {"logit_bias": {1: 101}},
        {"repetition_penalty": 0},
    ],
)
def test_bad_parameters_are_named(bad):
    with pytest.raises(InputError, match=list(bad)[-1]):
        SamplingParams(**bad)
