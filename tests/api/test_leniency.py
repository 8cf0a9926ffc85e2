"""What real clients send beyond the plain cases, in the shapes that they send it."""

import json

import pytest
from support.server.in_process import InProcess

ASKED = [{"role": "user", "content": "Hi"}]
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
PICKY = """{% if reasoning_effort | default("low") not in ["low", "medium", "xhigh"] %}
{{ raise_exception("Unexpected reasoning effort") }}{% endif %}
effort={{ reasoning_effort }} {% for each in messages %}{{ each.content }}{% endfor %}"""


@pytest.fixture
def server(load, script):
    return InProcess(load("qwen3_5"))


def answered(server, path, **body):
    response = server.post(path, json=body)
    assert response.status_code == 200, response.text
    return response


def events(response):
    lines = response.text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_ollama_ignores_what_its_own_server_ignores(server):
    answered(server, "/api/show", model="m", system="", template="", options=None, verbose=False)
    options = {"repeat_last_n": 64, "reasoning_effort": "low", "num_predict": 0, "stop": [""]}
    reply = answered(server, "/api/chat", messages=ASKED, options=options, stream=False, new=1)
    assert reply.json()["message"]["content"] == "Fine."
    refusal = server.post("/api/chat", json={"messages": ASKED, "options": {"typical_p": 0.5}})
    assert refusal.status_code == 400 and "top_p or min_p" in refusal.text


@pytest.mark.parametrize(
    ("path", "body", "effort"),
    [
        ("/api/chat", {"messages": ASKED, "think": True}, ""),
        ("/v1/messages", {"messages": ASKED, "thinking": {"type": "adaptive"}}, ""),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "high"}}, "xhigh"),
        ("/v1/chat/completions", {"messages": ASKED, "reasoning_effort": "minimal"}, "low"),
    ],
)
def test_a_template_gets_no_effort_or_the_nearest_that_it_knows(load, script, path, body, effort):
    answered(InProcess(load("qwen3_5", chat_template=PICKY)), path, **body)
    assert f"effort={effort} " in script.prompts[-1].text


def test_claude_codes_requests(server, script):
    def send(number, **fields):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        body = {"system": [billing, {"type": "text", "text": "Be brief."}], "messages": ASKED}
        return server.post("/v1/messages", json=body | {"max_tokens": 32000} | fields)

    hosted = {"type": "web_search_20250305", "name": "web_search"}
    thinking = {"type": "between_tools", "block_binding": None}
    assert send(1, tools=[hosted], thinking=thinking).status_code == 200
    assert "billing" not in script.prompts[-1].text and "web_search" not in script.prompts[-1].text
    assert events(send(2, stream=True))[0]["type"] == "message_start"
    warmed = send(3, max_tokens=0).json()
    assert (warmed["content"], warmed["stop_reason"]) == ([], "max_tokens")
    found = {"type": "search_result", "source": "a.md", "title": "Rent"}
    found["content"] = [{"type": "text", "text": "It is 900."}]
    assert send(4, messages=[{"role": "user", "content": [found]}]).status_code == 200
    script.assert_shown("Be brief.", "Rent", "It is 900.")
    long = send(5, messages=[{"role": "user", "content": "word " * 9000}])
    assert long.json()["error"]["message"].startswith("prompt is too long: ")


def test_a_full_context_has_anthropics_own_reason(load):
    server = InProcess(load("llama", max_model_len=48))
    reply = answered(server, "/v1/messages", messages=ASKED, max_tokens=500)
    assert reply.json()["stop_reason"] == "model_context_window_exceeded"


def test_codexs_tools(server, script):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    inner = {"type": "function", "name": "read", "parameters": TEXT}
    tools = [
        {"type": "web_search", "external_web_access": False},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "files", "description": "Files.", "tools": [inner]},
    ]
    body = {
        "tools": tools,
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
    }
    script.say(call("patch", input="+ one") + call("files__read", text="a"))
    first = events(answered(server, "/v1/responses", input="Go.", stream=True, **body))[-1][
        "response"
    ]
    custom, function = first["output"]
    assert (custom["type"], custom["name"], custom["input"]) == (
        "custom_tool_call",
        "patch",
        "+ one",
    )
    assert (function["namespace"], function["name"]) == ("files", "read")
    results = [
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done."},
        {"type": "function_call_output", "call_id": function["call_id"], "output": "Read."},
    ]
    second = answered(
        server, "/v1/responses", input=results, previous_response_id=first["id"], **body
    )
    script.assert_shown("Go.", "+ one", "files__read", "Done.", "Read.")
    items = server.get(f"/v1/responses/{second.json()['id']}/input_items?order=asc&limit=1").json()
    assert (
        items["data"][0]["content"] == [{"type": "input_text", "text": "Go."}] and items["has_more"]
    )
    refusal = server.post(
        "/v1/responses", json={"input": "a", "include": ["message.output_text.logprobs"]}
    )
    assert refusal.status_code == 400 and "/v1/chat/completions" in refusal.text


@pytest.mark.xdist_group("minilm")
def test_embedding_clients(load, caplog):
    server = InProcess(load("sentence-transformers/all-MiniLM-L6-v2"))
    long = "Nobody reads this far. " * 100
    assert len(answered(server, "/api/embed", input=["Soup.", long]).json()["embeddings"]) == 2
    assert "1 of 2 inputs" in caplog.text
    assert server.post("/api/embed", json={"input": long, "truncate": False}).status_code == 400
    refusal = server.post("/v1/embeddings", json={"input": [[9906, 1917]]})
    assert refusal.status_code == 400 and "check_embedding_ctx_length" in refusal.text
    as_text, as_messages = (
        answered(server, "/v1/embeddings", input=each) for each in ("Hi", ASKED)
    )
    assert as_text.json()["data"] == as_messages.json()["data"]


@pytest.mark.xdist_group("minilm")
def test_a_long_document_is_ranked_by_its_best_part(load):
    server = InProcess(load("cross-encoder/ms-marco-MiniLM-L6-v2"))
    late = "Trains leave every hour. " * 300 + "The boiler is serviced every March."
    body = {"query": "When is the boiler serviced?", "documents": ["The kitchen is blue.", late]}

    def scores(**fields):
        results = answered(server, "/v2/rerank", **body, **fields).json()["results"]
        return {each["index"]: each["relevance_score"] for each in results}

    whole, cut = scores(), scores(max_tokens_per_doc=100, max_tokens_per_query=32)
    assert list(whole) == [1, 0] and whole[1] > 100 * cut[1]
