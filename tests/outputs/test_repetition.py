"""repetition_detection"""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines import runtime_of

from glisk import InputError, RepetitionDetectionParams, SamplingParams
from glisk.api.bodies import validate_body
from glisk.api.openai.protocol import ChatBody
from glisk.outputs.repetition import RepetitionDetector


@given(st.lists(st.integers(0, 1), max_size=40), st.integers(0, 3), st.integers(2, 4))
def test_the_detector_against_its_definition(tokens, smallest, count):
    params = RepetitionDetectionParams(
        min_pattern_size=smallest, max_pattern_size=5, min_count=count
    )
    detector = RepetitionDetector(params)
    for end, token in enumerate(tokens, 1):
        seen = tokens[:end]
        sizes = range(max(smallest, 1), 6)
        assert detector.push(token) == any(seen[-n * count :] == seen[-n:] * count for n in sizes)


@pytest.mark.parametrize(("least", "length"), [(0, 4), (9, 9)])
def test_a_loop_ends_the_answer(load, least, length):
    body = {"messages": [], "repetition_detection": {"max_pattern_size": 3, "min_count": 4}}
    body |= {"logit_bias": {"70": 100}, "min_tokens": least, "max_tokens": 30}
    llm = load("llama")
    params = validate_body(ChatBody, body).sampling_params(runtime_of(llm).sampling_defaults)
    answer = llm.generate("Hello", params)[0].outputs[0]
    assert answer.token_ids == [70] * length
    assert (answer.finish_reason, answer.stop_reason) == ("repetition", "repetition_detected")


@pytest.mark.parametrize(
    "wrong", [{"max_pattern_size": 3}, {"max_pattern_size": -1}, {"min_pattern_size": 2}]
)
def test_wrong_values_are_named(wrong):
    with pytest.raises(InputError, match="repetition_detection"):
        SamplingParams(repetition_detection=wrong)
