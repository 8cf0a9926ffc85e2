"""What a request gets where it does not say how to sample, and which tokens its text shows."""

import json
import shutil

import pytest
from support.checkpoints.oracle import edit_json, greedy
from support.engines import runtime_of
from support.media.visual import user
from support.server.serving import PATH, serve

from glisk import InputError, SamplingParams
from glisk.api.bodies import validate_body
from glisk.api.openai.protocol import ChatBody


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """checkpoint(**settings) is a model whose generation_config.json has those."""

    def make(**settings):
        folder = shutil.copytree(tiny("llama"), tmp_path / "model")
        edit_json(folder / "generation_config.json", lambda config: config.update(settings))
        return folder

    return make


@pytest.mark.parametrize(
    ("settings", "options", "fields", "temperature"),
    [
        ({}, {}, {}, 0),
        ({}, {}, {"n": 1, "top_p": 1, "top_k": -1, "min_p": 0, "seed": 3}, 0),
        ({}, {}, {"n": 2}, 1),
        ({}, {}, {"top_p": 0.9}, 1),
        ({}, {}, {"top_k": 40}, 1),
        ({}, {}, {"min_p": 0.1}, 1),
        ({}, {}, {"temperature": 0.3}, 0.3),
        ({"temperature": 0.7, "top_p": 0.8}, {}, {}, 0),
        ({"temperature": 0.7, "do_sample": False}, {}, {"n": 2}, 0.7),
        ({"temperature": 0.7, "do_sample": True}, {}, {}, 0.7),
        ({"do_sample": True}, {}, {}, 1),
        ({"temperature": 0.7}, {"generation_config": "vllm"}, {}, 1),
        ({}, {"override_generation_config": {"temperature": 0.2}}, {}, 0.2),
        ({}, {"override_generation_config": {"max_new_tokens": 9}}, {}, 0),
        ({"do_sample": True}, {"override_generation_config": {"do_sample": False}}, {}, 0),
    ],
)
def test_the_temperature_of_a_request(load, checkpoint, settings, options, fields, temperature):
    llm = load(checkpoint(**settings), **options)
    body = validate_body(ChatBody, {"messages": [], **fields})
    assert body.sampling_params(runtime_of(llm).sampling_defaults).temperature == temperature
    assert fields or llm.get_default_sampling_params().temperature == temperature
    assert SamplingParams().temperature == 1


def test_no_dialect_samples_unasked_and_a_callers_fault_is_400(tiny, load):
    llm = load("llama", override_generation_config={"max_new_tokens": 12})
    expected = llm.chat(user("Hi"), greedy(12))[0].outputs[0].text
    assert llm.chat(user("Hi"))[0].outputs[0].text == expected
    messages = [{"role": "user", "content": "Hi"}]
    chat = {"model": "m", "messages": messages, "max_tokens": 12}
    bodies = {
        PATH: chat,
        "/v1/messages": chat,
        "/v1/responses": {"model": "m", "input": "Hi", "max_output_tokens": 12},
        "/api/chat": {"messages": messages, "stream": False, "options": {"num_predict": 12}},
    }
    with serve(tiny("llama"), "--served-model-name", "m") as server:
        for route, body in bodies.items():
            reply = json.dumps(server.http.post(route, json=body).json())
            assert json.dumps(expected) in reply, route
        clash = {"allowed_token_ids": [1], "structured_outputs": {"regex": "z"}}
        refusal = server.http.post(PATH, json=chat | clash)
        assert refusal.status_code == 400 and "allowed_token_ids has no token" in refusal.text
        null = {"structured_outputs": {"json": None}, "response_format": {"type": "json_object"}}
        assert server.http.post(PATH, json=chat | null).status_code == 200


def test_tokens_that_a_grammar_excludes_are_the_callers_fault(load):
    params = SamplingParams(allowed_token_ids=[1], structured_outputs={"regex": "z"})
    with pytest.raises(InputError, match="allowed_token_ids has no token"):
        load("llama").generate("a", params)


def test_a_checkpoints_suppressed_tokens_are_never_chosen(load, checkpoint):
    params = SamplingParams(temperature=0, max_tokens=1, logit_bias={5: 100, 6: 60})
    llm = load(checkpoint(suppress_tokens=[5]))
    assert llm.generate("a", params)[0].outputs[0].token_ids == [6]


def test_markup_survives_skipping_special_tokens(load, checkpoint, script):
    def rename(tokenizer):
        spare = [token for token in tokenizer["added_tokens"] if "vision" in token["content"]]
        for token, text in zip(spare, ["<doctag>", "</doctag>"], strict=False):
            vocabulary = tokenizer["model"]["vocab"]
            if token["content"] in vocabulary:
                vocabulary[text] = vocabulary.pop(token["content"])
            token["content"] = text

    folder = checkpoint()
    edit_json(folder / "tokenizer.json", rename)
    script.say("<doctag>a<|im_end|></doctag>")
    params = SamplingParams(skip_special_tokens=True, ignore_eos=True, max_tokens=4)
    assert load(folder).chat(user("Hi"), params)[0].outputs[0].text == "<doctag>a</doctag>"
