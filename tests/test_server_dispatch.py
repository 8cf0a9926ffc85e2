"""Every JSON route can be answered without HTTP, and every task is counted in the metrics."""

import asyncio

import pytest
from support.in_process import InProcess
from support.media import user

from glisk.errors import InputError

CHAT = {"messages": user("Hello."), "max_tokens": 3, "temperature": 0}
RERANK = {"query": "boiler", "documents": ["March.", "Blue."]}


def answer_json(llm, path, body):
    from glisk.api.dialect import ServedModel
    from glisk.api.dispatch import Dispatcher

    return asyncio.run(Dispatcher(ServedModel(llm._runtime, ["m"])).answer_json(path, body))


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
    assert metrics["vllm:e2e_request_latency_seconds_count"] == 3 * prompts
    assert metrics["vllm:e2e_request_latency_seconds_sum"] > 0
    assert metrics["vllm:request_prompt_tokens_sum"] == metrics["vllm:prompt_tokens_total"] - before
    assert metrics["vllm:request_time_per_output_token_seconds_count"] == 0
