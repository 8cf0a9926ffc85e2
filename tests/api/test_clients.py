"""Each dialect under its makers' own client: whole and streamed, direct and through the front."""

import base64
import json

import anthropic
import httpx
import ollama
import openai
import pydantic
import pytest
from fastapi.openapi.models import OpenAPI
from support.engines import runtime_of
from support.media.visual import data_url, encoded, picture, text_pdf
from support.server.relaying import Handle, listening

from glisk.api.dialects import DIALECTS
from glisk.cluster.front import ReplicaHandler
from glisk.server.admission import ServerLimits
from glisk.server.app import create_app
from glisk.server.routes import build_app

PNG = encoded(picture(64, 64))
PDF = text_pdf(["One.", "Two."])
PARAMETERS = {"type": "object", "properties": {"place": {"type": "string"}}, "required": ["place"]}
CALL = '<tool_call>\n{"name": "look", "arguments": {"place": "the harbour"}}\n</tool_call>'
THINKS_AND_CALLS = f"<think>Hm.</think>Let me see.{CALL}"
ARGUMENTS = {"place": "the harbour"}
both_ways = pytest.mark.parametrize("stream", [False, True])


class Ticket(pydantic.BaseModel):
    number: int


@pytest.fixture(params=["direct", "relayed"])
def url(request, load, script, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    runtime, limits = runtime_of(load("qwen3_5")), ServerLimits()
    app = create_app(runtime, ["m"], ["secret"], limits)
    if request.param == "relayed":
        apps = [create_app(runtime, ["m"], [], limits, replica=number) for number in range(5)]
        app = build_app(ReplicaHandler(list(map(Handle, apps)), limits), DIALECTS, ["secret"])
    with listening(app) as address:
        yield address


@pytest.fixture
def responses(url):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="secret", max_retries=0, _strict_response_validation=True
    ).responses


@pytest.fixture
def messages(url):
    return anthropic.Anthropic(base_url=url, api_key="secret", max_retries=0).messages


@pytest.fixture
def llama(url):
    return ollama.Client(url, headers={"Authorization": "Bearer secret"})


def respond(responses, stream, **fields):
    if not stream:
        return responses.create(model="m", **fields)
    with responses.stream(model="m", **fields) as events:
        numbers = [event.sequence_number for event in events]
        assert numbers == list(range(len(numbers)))
        return events.get_final_response()


@both_ways
def test_responses_with_an_image_and_a_round_of_tools(responses, script, stream):
    script.say(THINKS_AND_CALLS, "It rains.")
    tools = [{"type": "function", "name": "look", "parameters": PARAMETERS, "strict": True}]
    parts = [
        {"type": "input_image", "image_url": data_url(PNG), "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": data_url(PDF)},
        {"type": "input_text", "text": "Where?"},
    ]
    asked = [{"role": "user", "content": parts}]
    first = respond(responses, stream, input=asked, instructions="Be brief.", tools=tools)
    thought, said, call = first.output
    assert (thought.content[0].text, said.content[0].text) == ("Hm.", "Let me see.")
    assert (call.name, json.loads(call.arguments)) == ("look", ARGUMENTS)
    assert first.usage.output_tokens_details.reasoning_tokens == 5
    script.assert_shown("Be brief.", "look", "Where?", pictures=3)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}
    second = respond(responses, stream, input=[result], previous_response_id=first.id, tools=tools)
    assert (second.output_text, second.status) == ("It rains.", "completed")
    script.assert_shown("Where?", "Let me see.", "the harbour", "Wet.", pictures=3)
    stored = script.prompts[-1].text
    assert "Be brief." not in stored
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for items in (first.output, references):
        respond(responses, stream, input=[*asked, *items, result], tools=tools, store=False)
        assert script.prompts[-1].text == stored


def test_responses_are_parsed_cut_short_kept_and_forgotten(responses, script, monkeypatch):
    script.say('{"number": 7}')
    parsed = responses.parse(model="m", input="Which?", text_format=Ticket)
    assert parsed.output_parsed == Ticket(number=7)
    assert responses.retrieve(parsed.id).output_text == '{"number": 7}'
    assert (
        responses.input_tokens.count(model="m", input="Which?").input_tokens
        == parsed.usage.input_tokens
    )
    short = responses.create(model="m", input="Go.", max_output_tokens=2, store=False)
    assert (short.output_text, short.incomplete_details.reason) == ("Fi", "max_output_tokens")
    responses.delete(parsed.id)
    monkeypatch.setattr("glisk.api.responses.store.RESPONSE_STORE_BYTES", 1000)
    large = responses.create(model="m", input="a" * 1000)
    for gone in (parsed, short, large):
        with pytest.raises(openai.NotFoundError, match="is not kept"):
            responses.create(model="m", input="And?", previous_response_id=gone.id)


def message(messages, stream, /, **fields):
    fields |= {"model": "m", "max_tokens": 8000}
    if not stream:
        return messages.create(**fields)
    with messages.stream(**fields) as events:
        return events.get_final_message()


def attached(kind, content, media_type):
    source = {
        "type": "base64",
        "media_type": media_type,
        "data": base64.b64encode(content).decode(),
    }
    return {"type": kind, "source": source}


@both_ways
def test_anthropic_with_an_image_and_a_round_of_tools(messages, script, stream):
    script.say(THINKS_AND_CALLS, "<think>So.</think>It rains. END")
    photo = attached("image", PNG, "image/png")
    question = {"type": "text", "text": "Where?", "cache_control": {"type": "ephemeral"}}
    history = [
        {"role": "user", "content": [photo, attached("document", PDF, "application/pdf"), question]}
    ]
    fields = {"system": "Be brief.", "tools": [{"name": "look", "input_schema": PARAMETERS}]}
    thinking = {"type": "enabled", "budget_tokens": 1024}
    first = message(messages, stream, messages=history, thinking=thinking, **fields)
    thought, said, call = first.content
    assert (thought.thinking, said.text, call.input) == ("Hm.", "Let me see.", ARGUMENTS)
    assert first.stop_reason == "tool_use"
    counted = messages.count_tokens(model="m", messages=history, **fields).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "Wet."}, photo],
    }
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = message(messages, stream, messages=history, stop_sequences=[" END"], **fields)
    assert [block.text for block in second.content] == ["It rains."]
    assert (second.stop_reason, second.stop_sequence) == ("stop_sequence", " END")
    assert second.usage.cache_read_input_tokens > 0
    script.assert_shown("Be brief.", "Where?", "the harbour", "Wet.", pictures=4)


def test_anthropics_prefill_formats_and_errors(messages, script, url):
    asked = [{"role": "user", "content": "Which?"}]
    message(messages, False, messages=[*asked, {"role": "assistant", "content": "It is"}])
    assert script.prompts[-1].text.endswith("assistant\nIt is")
    script.say('{"number": 7}', '{"place": "here"}')
    parsed = messages.parse(model="m", max_tokens=99, messages=asked, output_format=Ticket)
    assert parsed.parsed_output == Ticket(number=7)
    tools = [{"name": "look", "input_schema": PARAMETERS}]
    forced = message(
        messages, True, messages=asked, tools=tools, tool_choice={"type": "tool", "name": "look"}
    )
    assert forced.content[0].input == {"place": "here"}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\] lacks 'source'") as refusal:
        message(messages, False, messages=[{"role": "user", "content": [{"type": "image"}]}])
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError):
        message(anthropic.Anthropic(base_url=url, api_key="wrong").messages, False, messages=asked)


@both_ways
def test_ollama_with_an_image_and_a_round_of_tools(llama, script, stream):
    def look(place: str):
        """Looks outside."""

    def chat(history):
        reply = llama.chat(
            "m:latest",
            history,
            tools=[look],
            stream=stream,
            think=True,
            keep_alive=-1,
            options={"num_ctx": 8192, "num_predict": -1},
        )
        parts = list(reply) if stream else [reply]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        assert parts[-1].done_reason == "stop" and parts[-1].eval_count > 0
        said = [part.message for part in parts]
        joined = {
            key: "".join(each.get(key) or "" for each in said) for key in ("content", "thinking")
        }
        return joined | {
            "role": "assistant",
            "tool_calls": [c for m in said for c in m.tool_calls or ()],
        }

    script.say(THINKS_AND_CALLS, "It rains.")
    history = [{"role": "user", "content": "Where?", "images": [PNG, PDF]}]
    first = chat(history)
    assert (first["thinking"], first["content"]) == ("Hm.", "Let me see.")
    assert first["tool_calls"][0].function.arguments == ARGUMENTS
    second = chat([*history, first, {"role": "tool", "content": "Wet.", "tool_name": "look"}])
    assert second["content"] == "It rains."
    script.assert_shown("Looks outside.", "Where?", "the harbour", "Wet.", pictures=3)


def test_ollamas_other_routes(llama, script, url):
    script.say('{"number": 7}')
    reply = llama.generate(
        "m", "Which?", system="Be brief.", images=[PNG], format=Ticket.model_json_schema()
    )
    assert Ticket.model_validate_json(reply.response).number == 7
    script.assert_shown("Be brief.", "Which?", pictures=1)
    parts = list(llama.generate("m", "Once", raw=True, stream=True, options={"num_predict": 3}))
    assert ("".join(part.response for part in parts), parts[-1].done_reason) == ("Fin", "length")
    assert script.prompts[-1].text == "Once"
    assert llama.generate("m").done_reason == "load"
    assert [model.model for model in llama.list().models] == ["m"]
    assert (
        llama.ps().models[0].context_length == llama.show("m").modelinfo["qwen3_5.context_length"]
    )
    assert set(llama.show("m").capabilities) == {"completion", "tools", "vision", "thinking"}
    version = httpx.get(f"{url}/api/version", headers={"Authorization": "Bearer secret"}).json()
    assert all(part.isdigit() for part in version["version"].split("."))
    with pytest.raises(ollama.ResponseError, match="other is not served") as refusal:
        llama.chat("other", [{"role": "user", "content": "Hi"}])
    assert refusal.value.status_code == 404


def test_a_failure_within_a_stream_reaches_each_client(responses, messages, llama, script):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    form = {"type": "json_schema", "schema": schema}
    asked = [{"role": "user", "content": "Go."}]
    script.say(*["[1, 1]"] * 3)
    with pytest.raises(openai.APIError, match="non-unique"):
        respond(responses, True, input="Go.", text={"format": form | {"name": "a"}})
    with pytest.raises(anthropic.APIError, match="non-unique"):
        message(messages, True, messages=asked, output_config={"format": form})
    with pytest.raises(ollama.ResponseError, match="non-unique"):
        list(llama.chat("m", asked, format=schema, stream=True))


def test_an_unknown_route_names_the_nearest_and_all_are_described(url):
    missing = httpx.post(f"{url}/chat/completions")
    assert missing.status_code == 404
    assert missing.json()["error"]["message"].endswith(
        "POST /chat/completions; the nearest is POST /v1/chat/completions"
    )
    assert httpx.get(f"{url}/api/chat").json()["error"].endswith("the nearest is POST /api/chat")
    description = httpx.get(f"{url}/openapi.json").json()
    OpenAPI.model_validate(description)
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"):
        schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"][
            "schema"
        ]
        assert (
            "stream"
            in description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
        )
