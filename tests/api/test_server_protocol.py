"""A real server process, through the openai SDK."""

import base64
import json
import re

import openai
import pydantic
import pytest
from support.checkpoints.oracle import greedy
from support.media.visual import data_url, encoded, image_part, movie, picture, user, video_part
from support.server.serving import serve, until, website

import glisk

PHOTO, CLIP = picture(120, 80), movie(64, 64, 12, 4)
QUESTION = user(image_part(PHOTO), {"type": "text", "text": "What is it?"})
GREEDY = {"temperature": 0, "max_tokens": 8}
UNIT = {"$defs": {"Unit": {"enum": ["C", "F"]}}, "properties": {"unit": {"$ref": "#/$defs/Unit"}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": UNIT | {"required": ["unit"], "additionalProperties": False},
        },
    },
    {"type": "function", "function": {"name": "now"}},
]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    PHOTO.save(folder / "photo.png")
    return folder


@pytest.fixture(scope="module")
def server(tiny, pictures):
    flags = [
        "--served-model-name",
        "tiny",
        "alias",
        "--api_key",
        "secret",
        "--allowed-media-domains",
        "127.0.0.1",
    ]
    with serve(
        tiny("qwen3_vl"), *flags, "--allowed-local-media-path", pictures, key="secret"
    ) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def chat(server):
    def create(messages=QUESTION, extra=None, **options):
        return server.openai.chat.completions.create(
            model="tiny", messages=messages, extra_body=extra, **options
        )

    yield create
    until(server.is_idle)


def scores(response):
    return [entry.logprob for entry in response.choices[0].logprobs.content]


def test_the_answer_is_the_librarys(chat, load):
    extra = {"ignore_eos": True, "return_token_ids": True, "return_metrics": True}
    response = chat(
        temperature=0, max_completion_tokens=8, logprobs=True, top_logprobs=3, extra=extra
    )
    expected = load("qwen3_vl").chat(QUESTION, greedy(8))[0]
    choice, answer = response.choices[0], expected.outputs[0]
    assert (response.prompt_token_ids, choice.token_ids) == (
        expected.prompt_token_ids,
        answer.token_ids,
    )
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        answer.text,
        "length",
    )
    assert scores(response) == [
        step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)
    ]
    assert all(len(entry.top_logprobs) == 3 for entry in choice.logprobs.content)
    assert (
        bytes(b for entry in choice.logprobs.content for b in entry.bytes).decode(errors="replace")
        == answer.text
    )
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        len(expected.prompt_token_ids),
        8,
    )
    assert response.metrics["pieces"] == 1


def test_streaming_several_choices(chat):
    options = {
        "n": 3,
        "seed": 1,
        "max_tokens": 20,
        "logprobs": True,
        "extra": {"return_token_ids": True},
    }
    whole = chat(**options)
    *chunks, last = chat(
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        **options,
    )
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        assert [entry for part in own for entry in part.logprobs.content] == choice.logprobs.content
        assert own[0].delta.role == "assistant"
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert [chunk.usage.completion_tokens for chunk in chunks[:3]] == [1, 2, 3]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_cached_tokens_grow_with_a_conversation_and_respect_the_salt(chat):
    messages, cached = [], []
    for turn in range(3):
        messages += user(image_part(picture(200, 150, 50 + turn)), "And this?")
        cached.append(chat(messages, **GREEDY).usage.prompt_tokens_details.cached_tokens)
        messages.append({"role": "assistant", "content": "Fine."})
    assert cached[0] == 0 < cached[1] < cached[2]
    salted = [
        chat(messages[:1], {"cache_salt": "a", "priority": -1, "return_metrics": True}, **GREEDY)
        for _ in "ab"
    ]
    assert [r.usage.prompt_tokens_details.cached_tokens for r in salted] == [0, cached[1]]
    assert salted[0].metrics["pieces_encoded"] == 1


def test_response_formats(server, chat):
    class Reading(pydantic.BaseModel):
        lit: bool
        level: int = pydantic.Field(ge=1, le=9)

    parsed = server.openai.chat.completions.parse(
        model="alias", messages=QUESTION, response_format=Reading
    )
    assert 1 <= parsed.choices[0].message.parsed.level <= 9
    closing = {ord(c) - 33: 20 for c in '"}'}
    text = (
        chat(response_format={"type": "json_object"}, logit_bias=closing, seed=0)
        .choices[0]
        .message.content
    )
    assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"[0-9]{3}-é"}, r"\d{3}-é"),
        ({"choice": ['a "b"', "夢\n"]}, 'a "b"|夢\n'),
        ({"json": {"enum": [[1], None]}}, r"\[1\]|null"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
        ({"grammar": 'start: "x" /[a-c]/'}, "x[a-c]"),
        ({"grammar": 'root ::= "y" [a-c]'}, "y[a-c]"),
    ],
)
def test_structured_outputs(chat, wanted, pattern):
    for choice in chat(n=3, extra={"structured_outputs": wanted}).choices:
        assert re.fullmatch(pattern, choice.message.content) and choice.finish_reason == "stop"


@pytest.mark.parametrize("how", ["named", "required", "auto"])
def test_tool_calls_whole_and_streamed(server, chat, how):
    options = {"tools": TOOLS, "seed": 3, "tool_choice": how, "parallel_tool_calls": False}
    if how == "named":
        options["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    # A random model calls nothing of its own accord, so it is made to write a call.
    written = 'Hm.<tool_call>{"name": "weather", "arguments": {"unit": "C"}}</tool_call>'
    extra = {"structured_outputs": {"choice": [written]}} if how == "auto" else None
    choice = chat(extra=extra, **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == (
        "tool_calls",
        "Hm." if how == "auto" else None,
    )
    valid = [("now", {})] * (how == "required") + [("weather", {"unit": unit}) for unit in "CF"]
    assert (call.function.name, json.loads(call.function.arguments)) in valid
    with server.openai.chat.completions.stream(
        model="tiny", messages=QUESTION, extra_body=extra, **options
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == (
        call.function.name,
        call.function.arguments,
    )
    history = [
        *QUESTION,
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "<|im_end|>"},
    ]
    final = chat(history, {"return_token_ids": True}, tools=TOOLS, tool_choice="none", **GREEDY)
    assert final.choices[0].message.tool_calls is None and final.prompt_token_ids.count(258) == 4


def test_every_kind_of_part(chat, pictures):
    def answer(*parts, extra=None):
        return scores(chat(user(*parts), extra, logprobs=True, **GREEDY))

    def link(url):
        return {"type": "image_url", "image_url": {"url": url}}

    still = answer(image_part(PHOTO))
    with website({"/a": encoded(PHOTO)}) as site:
        assert answer(link(f"{site.url}/a")) == still
    assert answer(link((pictures / "photo.png").as_uri())) == still
    assert answer(image_part(encoded(PHOTO, "WEBP", lossless=True))) == still
    inline = {
        "type": "input_video",
        "input_video": {"data": base64.b64encode(CLIP.content).decode()},
    }
    assert answer(video_part(CLIP.content)) == answer(inline) != still
    assert answer(inline, extra={"media_io_kwargs": {"video": {"fps": 4}}}) != answer(inline)
    document = data_url(
        encoded(PHOTO, "PDF", save_all=True, append_images=[picture(50, 90)]), "application/pdf"
    )
    part = {"type": "file", "file": {"filename": "a.pdf", "file_data": document}}
    assert chat(user(part), {"return_metrics": True}, **GREEDY).metrics["pieces"] == 2


def test_continuing_the_final_message(server, chat):
    messages = [*user("Hi"), {"role": "assistant", "content": "The"}]
    extra = {
        "continue_final_message": True,
        "add_generation_prompt": False,
        "return_token_ids": True,
    }
    ids = chat(messages, extra | {"chat_template_kwargs": {"x": 1}}, **GREEDY).prompt_token_ids
    assert (
        server.http.post("/detokenize", json={"tokens": ids})
        .json()["prompt"]
        .endswith("assistant\nThe")
    )


def test_completions(server):
    def complete(prompt, **options):
        return server.openai.completions.create(
            model="tiny", prompt=prompt, temperature=0, **options
        )

    one = complete("Once", logprobs=2).choices[0]
    assert (
        len(one.logprobs.tokens) == len(one.logprobs.text_offset) == 16
        and one.logprobs.top_logprobs[0]
    )
    ids = server.http.post("/tokenize", json={"prompt": "Once"}).json()["tokens"]
    assert complete(ids).choices[0].text == one.text
    assert complete([ids], echo=True).choices[0].text == "Once" + one.text
    many = complete(["Twice", "Once"], n=2)
    assert [(choice.index, choice.text == one.text) for choice in many.choices] == [
        (i, i > 1) for i in range(4)
    ]
    chunks = complete(["Twice", "Once"], stream=True)
    assert (
        "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == 1)
        == one.text
    )


def test_tokenize_counts_media_without_encoding_it(server, chat):
    messages, before = (
        user(image_part(picture(99, 77, 7))),
        server.metrics()["glisk:pieces_encoded_total"],
    )
    counted = server.http.post(
        "/tokenize", json={"messages": messages, "return_token_strs": True}
    ).json()
    assert server.metrics()["glisk:pieces_encoded_total"] == before
    assert (
        counted["count"]
        == chat(messages, **GREEDY).usage.prompt_tokens
        == len(counted["token_strs"])
    )


def test_models_version_and_metrics(server, chat):
    models = server.openai.models.list().data
    assert [model.id for model in models] == ["tiny", "alias"]
    assert server.openai.models.retrieve("alias").architecture["input_modalities"] == [
        "text",
        "image",
        "video",
    ]
    assert server.http.get("/version").json() == {"version": glisk.__version__}
    chat(**GREEDY)
    before = server.metrics()
    used = chat(user("Other words", image_part(PHOTO)), {"ignore_eos": True}, **GREEDY).usage
    change = {name: value - before[name] for name, value in server.metrics().items()}
    assert (change["vllm:prompt_tokens_total"], change["vllm:generation_tokens_total"]) == (
        used.prompt_tokens,
        8,
    )
    assert change["glisk:piece_hits_total"] == change["vllm:time_to_first_token_seconds_count"] == 1
    assert all(
        change[f"glisk:request_{stage}_time_seconds_count"] == 1
        for stage in ("fetch", "media_decode", "tower")
    )


def test_the_key_guards_all_but_monitoring(server):
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()
    anonymous = {"Authorization": ""}
    for path in ("/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"):
        assert server.http.post(path, json={}, headers=anonymous).status_code == 401
    assert all(
        server.http.get(path, headers=anonymous).is_success for path in ("/health", "/metrics")
    )


def test_fields_that_change_nothing_are_accepted(chat):
    idle = {
        "user": "u",
        "best_of": 1,
        "echo": False,
        "audio": None,
        "stop": None,
        "metadata": {"a": "b"},
    }
    assert chat(extra=idle, **GREEDY).choices == chat(**GREEDY).choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("extra", "status", "cause"),
    [
        ({"model": "other"}, 404, "other is not served"),
        ({"best_of": 2}, 400, "best_of is not supported"),
        ({"prompt_embeds": "a"}, 400, "prompt_embeds is not supported"),
        (
            {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
            400,
            "whitespace_pattern",
        ),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"max_tokens": 4090}, 400, "maximum context length is 4096"),
        ({"messages": "hi"}, 400, "messages"),
        ({"messages": user("a" * 5000)}, 400, "maximum context length is 4096"),
        (
            {"messages": user("a", image_part(b"junk"))},
            400,
            "messages[0].content[1]: it is not an image",
        ),
        ({"messages": user(image_part(picture(1093, 5)))}, 400, "200 times"),
        ({"messages": user(video_part(b"junk"))}, 400, "not a video"),
        (
            {"messages": user({"type": "image", "image": __file__})},
            400,
            "neither a URL",
        ),
        (
            {"messages": user({"type": "image_url", "image_url": f"file://{__file__}"})},
            400,
            "outside the folder",
        ),
        ({"messages": user({"type": "file", "file": {"file_id": "f"}})}, 400, "file_id"),
        ({"structured_outputs": {"regex": "("}}, 400, "grammar"),
        ({"structured_outputs": {"json": {"type": "nonsense"}}}, 400, "schema"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, 400, "tool_choice"),
        ({"media_io_kwargs": {"video": {"num_frames": 769}}}, 413, "768 frames"),
    ],
)
def test_refusals_come_before_any_stream(chat, extra, status, cause, stream):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(extra=extra, stream=stream)
    assert caught.value.status_code == status
    assert cause in caught.value.body["message"] and caught.value.type == "invalid_request_error"
