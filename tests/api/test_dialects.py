"""The transport assumes nothing of OpenAI's API: a second one works, also through the Ray front."""

import json
from urllib.parse import parse_qs

import pytest
from fastapi.testclient import TestClient
from support.engines import runtime_of
from support.server.relaying import Handle

from glisk import EngineError, InputError, SamplingParams
from glisk.api.dialect import Dialect, GenerateWork, Reply
from glisk.api.dialects import DIALECTS
from glisk.cluster.front import ReplicaHandler
from glisk.inputs.conversation import PromptOptions, RawPrompt
from glisk.runtime.request import Request
from glisk.server.admission import ServerLimits
from glisk.server.app import create_app
from glisk.server.routes import build_app


def line(value):
    return json.dumps(value).encode() + b"\n"


class Lines(Reply):
    """Streams JSON lines. With `fails`, the stream breaks at its end."""

    stream_type = "application/x-ndjson"

    def __init__(self, fails):
        self.fails = fails

    def whole(self, results):
        raise AssertionError("it is always streamed")

    def chunk(self, number, output):
        return line(output.outputs[0].token_ids)

    def end(self, results):
        if self.fails:
            raise EngineError("it broke")
        return line({"prompt": results[0].prompt_token_ids})


def continue_text(model, http):
    if not http.body:
        raise InputError("there is no text")
    count = int(parse_qs(http.query)[b"count"][0])
    params = SamplingParams(max_tokens=count, ignore_eos=True)
    request = Request(RawPrompt(http.body.decode(), PromptOptions()), params)
    return GenerateWork([request], Lines(http.header("x-fail")))


PLAIN = Dialect(
    routes={("PUT", "/plain"): continue_text},
    api_key=lambda http: http.header("x-api-key"),
    error_body=lambda status, message: {"oops": message},
    stream_error=lambda status, message: line({"oops": message}),
)
BOTH = [*DIALECTS, PLAIN]


@pytest.fixture(params=["direct", "relayed"])
def client(request, load):
    runtime, limits = runtime_of(load("llama")), ServerLimits()
    if request.param == "direct":
        app = create_app(runtime, ["tiny"], ["secret"], limits, BOTH)
    else:
        replica = Handle(create_app(runtime, ["tiny"], [], limits, BOTH))
        app = build_app(ReplicaHandler([replica], limits), BOTH, ["secret"])
    with TestClient(app, headers={"x-api-key": "secret"}) as opened:
        yield opened


def test_its_method_query_body_and_stream(client):
    response = client.put("/plain?count=3", content="ab")
    assert response.headers["content-type"] == "application/x-ndjson"
    *tokens, last = map(json.loads, response.text.splitlines())
    assert len(tokens) == 3 and len(last["prompt"]) == 2


def test_its_errors_before_and_within_a_stream(client):
    refused = client.put("/plain?count=3")
    assert (refused.status_code, refused.json()) == (400, {"oops": "there is no text"})
    broken = client.put("/plain?count=1", content="a", headers={"x-fail": "yes"})
    assert broken.text.splitlines()[1:] == ['{"oops": "it broke"}']


def test_each_dialect_reads_its_own_key(client):
    bearer = {"authorization": "Bearer secret", "x-api-key": "wrong"}
    refused = client.put("/plain?count=1", content="a", headers=bearer)
    assert (refused.status_code, list(refused.json())) == (401, ["oops"])
    assert client.get("/v1/models", headers=bearer).status_code == 200
    assert client.get("/v1/models").json()["error"]["type"] == "authentication_error"
