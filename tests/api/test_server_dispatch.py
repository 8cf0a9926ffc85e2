"""Every JSON route can be answered without HTTP, and every task is counted in the metrics."""

import asyncio

import pytest
from support.engines import runtime_of
from support.media.pdfs import scan
from support.media.visual import encoded, text_pdf, user
from support.server.in_process import InProcess

from glisk.errors import InputError
from glisk.runtime.runtime import Runtime

CHAT = {"messages": user("Hello."), "max_tokens": 3, "temperature": 0}
RERANK = {"query": "boiler", "documents": ["March.", "Blue."]}


def answer_json(llm, path, body):
    from glisk.api.dialect import ServedModel
    from glisk.api.dispatch import Dispatcher

    return asyncio.run(Dispatcher(ServedModel(runtime_of(llm), ["m"])).answer_json(path, body))


def test_a_parsed_body_gets_the_routes_whole_reply(load):
    llm = load("llama")
    server = InProcess(llm)
    expected = server.post("/v1/chat/completions", json=CHAT).json()["choices"]
    text = expected[0]["message"]["content"]
    for body in (CHAT, CHAT | {"stream": True}):
        assert answer_json(llm, "/v1/chat/completions", body)["choices"] == expected
    asked = {"input": "Hello.", "max_output_tokens": 3, "temperature": 0}
    assert answer_json(llm, "/v1/responses", asked)["output"][0]["content"][0]["text"] == text
    for path, body, cause in [
        ("/v1/chat/completions", CHAT | {"max_tokens": 10**6}, "maximum context length"),
        ("/v1/chat/completions", [], "the body"),
        ("/v1/audio/transcriptions", {}, "multipart"),
        ("/page/api/answer", CHAT, "no route POST /page/api/answer"),
    ]:
        with pytest.raises(InputError, match=cause):
            answer_json(llm, path, body)


def test_a_parsed_body_is_embedded_and_ranked(load):
    llm = load("llama", runner="pooling")
    server = InProcess(llm)
    for path, body, key in [
        ("/v1/embeddings", {"input": "a"}, "data"),
        ("/rerank", RERANK, "results"),
    ]:
        assert answer_json(llm, path, body)[key] == server.post(path, json=body).json()[key]


@pytest.mark.parametrize(
    ("path", "body", "prompts"),
    [
        ("/v1/embeddings", {"input": "Hello."}, 1),
        ("/v1/embeddings", {"input": ["Hello.", "Bye."]}, 2),
        ("/api/embed", {"input": "Hello."}, 1),
        ("/score", {"text_1": "a", "text_2": "b"}, 2),
        ("/v1/rerank", RERANK, 3),
    ],
)
def test_pooling_is_counted(load, path, body, prompts):
    server = InProcess(load("llama", runner="pooling"))
    assert server.post("/v1/embeddings", json={"input": "a", "dimensions": 10**6}).is_error
    before = server.metrics()["vllm:prompt_tokens_total"]
    for _ in range(3):
        assert server.post(path, json=body).status_code == 200
    metrics = server.metrics()
    assert metrics["vllm:request_success_total"] == 3 * prompts
    assert metrics["vllm:e2e_request_latency_seconds_count"] >= 2 * prompts
    assert metrics["vllm:e2e_request_latency_seconds_sum"] > 0
    assert metrics["vllm:request_prompt_tokens_sum"] == metrics["vllm:prompt_tokens_total"] - before
    assert metrics["vllm:request_time_per_output_token_seconds_count"] == 0


def test_the_pages_routes_are_counted(load, script):
    script.say("Text.")
    server = InProcess(load("qwen3_vl"))
    page = encoded(scan(text_pdf(["Text."])))
    assert "[DONE]" in server.post("/page/api/convert", files={"file": page}).text
    assert (
        "[DONE]"
        in server.post("/page/api/answer", json=CHAT | {"max_tokens": 20, "stream": True}).text
    )
    metrics = server.metrics()
    assert metrics["vllm:request_success_total"] == metrics["vllm:request_prompt_tokens_count"] == 3


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        (
            "/api/chat",
            {"messages": [{"role": "user", "content": "a"}], "options": {"num_predict": 1}},
        ),
        ("/api/generate", {"prompt": "a", "raw": True, "options": {"num_predict": 1}}),
        ("/page/api/answer", {"messages": user("a"), "max_tokens": 1}),
    ],
)
def test_no_dialect_has_sampling_settings_of_its_own(load, monkeypatch, path, body):
    server, seen, prepare = InProcess(load("llama")), [], Runtime.prepare

    def watched(runtime, request, *rest):
        seen.append((request.params.temperature, request.params.top_p, request.params.top_k))
        return prepare(runtime, request, *rest)

    monkeypatch.setattr(Runtime, "prepare", watched)
    reply = server.post(path, json=body)
    assert seen == [(0, 1, 0)]  # The checkpoint does not ask for sampling.
    if path == "/v1/responses":
        assert (reply.json()["temperature"], reply.json()["top_p"]) == (0, 1)
