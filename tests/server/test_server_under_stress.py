"""Clients that are slow, greedy or from another origin cost the others little."""

import contextlib
import json
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from support.media import awkward
from support.media.visual import data_url, image_part, picture, text_pdf, user
from support.server.patches import short_timeouts
from support.server.serving import ENDLESS, PATH, ask, assert_alive, connection, serve, until

from glisk.media import urls
from glisk.utils import json_text


@pytest.fixture(scope="module")
def server(tiny):
    flags = "--allowed-origins", '["https://App.example:443/"]', "http://b.example:81"
    flags += "--media-limits.page_seconds", 600, "--max-num-seqs", 8
    with serve(tiny("qwen3_vl"), *flags, patch=short_timeouts) as running:
        yield running


def raw(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 30)


def reply_to(client):
    with contextlib.suppress(ConnectionError):
        return client.recv(1000)
    return b""


def test_a_schema_cannot_crash_it(server):
    refused = ask(server, "a", structured_outputs={"json": awkward.chained_schema(15_000)})
    assert refused.status_code in (400, 413) and "schema or grammar" in refused.text
    assert_alive(server)


def test_a_slow_pdf_holds_up_nothing_and_ends_with_its_client(server):
    def busy_workers():
        workers = psutil.Process(server.process.pid).children()
        return [worker for worker in workers if worker.memory_info().rss > 75e6]

    with contextlib.ExitStack() as stack:
        for shapes in (50_000, 50_001):
            part = image_part(awkward.slow_pdf(shapes))
            stack.enter_context(connection(server, {"messages": user(part)}))
        until(lambda: len(busy_workers()) >= 2, 120)
        assert ask(server, image_part(picture(64, 64))).is_success
        assert ask(server, image_part(text_pdf(["Quick."]))).is_success
    until(lambda: server.metrics()["glisk:decoding_pixel_bytes"] == 0)
    assert not busy_workers()
    assert_alive(server)


def test_headers_are_bounded_in_size_and_time(server):
    assert server.http.get("/health", headers={"a": "b" * 60_000}).status_code == 200
    trailers = (
        f"POST {PATH} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{{\r\n0\r\n".encode()
    )
    for start in (b"GET /health HTTP/1.1\r\n", trailers):
        with raw(server) as client, pytest.raises(ConnectionError):
            client.sendall(start + b"a: bbbbbbbbbbbbbbbbbbbb\r\n" * 4_000_000)
    with raw(server) as client:
        client.sendall(b"GET /".ljust(1 << 16, b"a"))
        assert b" 431 " in reply_to(client)
    with raw(server) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nHost")
        assert b" 408 " in reply_to(client)
    assert_alive(server)


def test_idle_connections_keep_nobody_out(server):
    with contextlib.ExitStack() as stack:
        for _ in range(500):
            stack.enter_context(raw(server))
        with connection(server, {"messages": user("a"), "max_tokens": 1}) as client:
            assert b" 200 " in reply_to(client)
        assert psutil.Process(server.process.pid).num_fds() < 490


def test_slow_senders_take_no_place_and_are_dropped(server):
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(connection(server, "a", 10**6)) for _ in range(300)]
        assert ask(server, "a").is_success
        assert b" 408 " in reply_to(slow[0])
    assert_alive(server)


def test_a_client_that_stops_reading_is_dropped(server):
    body = ENDLESS | {"stream": True, "n": 128, "logprobs": True, "top_logprobs": 20}
    before = server.metrics()["vllm:e2e_request_latency_seconds_count"]
    with connection(server, body):
        until(lambda: server.metrics()["vllm:num_requests_running"])
        until(server.is_idle, 200)
    assert server.metrics()["vllm:e2e_request_latency_seconds_count"] == before


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, ENDLESS | {"n": 128}),
        ("/v1/completions", {"prompt": ["a"] * 128, "max_tokens": 900, "ignore_eos": True}),
    ],
)
def test_many_answers_do_not_starve_others(server, path, body):
    with connection(server, body, path=path):
        until(lambda: server.metrics()["vllm:num_requests_running"] == 8)
        before = server.metrics()["vllm:generation_tokens_total"]
        assert ask(server, "b", max_tokens=1).is_success
        assert server.metrics()["vllm:generation_tokens_total"] - before < 4000  # Of 100,000.
    assert_alive(server)


def test_json_values_are_counted_and_commas_in_text_are_not(server):
    for opening in (b"[[]],", b'{"":{}},'):
        content = b'{"metadata":[' + opening * 700_000 + b"0]}"
        refused = server.http.post(PATH, content=content)
        assert refused.status_code == 413 and "JSON values" in refused.text
    assert ask(server, "a", metadata={"note": '\\",[{' * 1_000_000}).is_success


@pytest.mark.parametrize("line_length", [10**9, 76])
def test_a_body_takes_little_more_than_its_own_size_again(line_length):
    header, _, letters = data_url(bytes(30_000_000)).partition(",")
    lines = (letters[at : at + line_length] for at in range(0, len(letters), line_length))
    given = {"text": "🙂", "url": header + "," + "\n".join(lines)}
    body = bytearray(json.dumps(given, ensure_ascii=False).encode())
    tracemalloc.start()
    blob = urls.resolve(json_text.parse(body, "it")["url"], None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert blob.read() == bytes(30_000_000) and peak < 2.1 * len(body)


def from_page(server, origin, method="POST", **headers):
    body = json.dumps({"messages": user("a"), "max_tokens": 1}) if method == "POST" else None
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.http.request(method, PATH, content=body, headers={"Origin": origin} | headers)


def test_only_its_own_and_allowed_origins_may_use_it(server):
    for origin in ("https://other.example", "null", "http://localhost:1", "http://[", ""):
        refused = from_page(server, origin, content_type="text/plain")
        assert refused.status_code == 403 and "--allowed-origins" in refused.text
        assert "access-control-allow-origin" not in refused.headers
    rebound = {"host": "other.example:8000", "sec_fetch_site": "same-origin"}
    assert from_page(server, "http://other.example:8000", **rebound).status_code == 403
    assert from_page(server, server.url).is_success
    assert from_page(server, "http://localhost:9", host="localhost:9").is_success


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/health", "/", "/api/tags", "/none"])
def test_a_foreign_host_is_refused(server, path):
    for host in ("other.example", "other.example:8000", "localhost.other.example", "10.0.0.1", "["):
        refused = server.http.get(path, headers={"Host": host})
        assert refused.status_code == 403 and "--allowed-origins" in refused.text
    own = ("localhost", "LOCALHOST:9", "127.0.0.1:1", "[::1]", "[::1]:80", "a.localhost:80")
    for host in (*own, "app.example", "b.example:81"):
        status = server.http.get(path, headers={"Host": host}).status_code
        assert status == (404 if path == "/none" else 200)


@pytest.mark.parametrize("origin", ["https://app.example", "http://b.example:81"])
def test_an_allowed_origin_gets_cors(server, origin):
    asked = {
        "access_control_request_method": "POST",
        "access_control_request_headers": "authorization, x-stainless-os",
    }
    preflight = from_page(server, origin, "OPTIONS", **asked)
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    for response in (preflight, from_page(server, origin)):
        assert response.is_success and response.headers["access-control-allow-origin"] == origin


def test_with_a_key_its_own_origin_may_have_any_name(tiny):
    with serve(tiny("qwen3_vl"), "--api-key", "k", key="k") as keyed:
        assert from_page(keyed, "https://ai.example", host="ai.example").is_success
        assert keyed.http.get("/v1/models", headers={"Host": "behind.a.proxy"}).is_success
        assert from_page(keyed, "https://other.example", host="ai.example").status_code == 403
        assert str(tiny("qwen3_vl").parent) not in keyed.http.get("/metrics").text


def test_sigterm_is_quiet_when_a_clients_socket_is_full(tiny):
    stalled = ENDLESS | {"stream": True, "n": 128, "logprobs": True, "top_logprobs": 20}
    with serve(tiny("qwen3_vl"), "--shutdown-timeout", 1) as server, connection(server, stalled):
        until(lambda: server.metrics()["vllm:generation_tokens_total"] > 6000, 120)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


def test_sigterm_ends_it_whatever_is_in_progress(tiny):
    flags = "--shutdown-timeout", 1, "--media-limits.page_seconds", 600
    with serve(tiny("qwen3_vl"), *flags) as server, ThreadPoolExecutor(1) as pool:
        stalled = ENDLESS | {"stream": True, "n": 128, "logprobs": True, "top_logprobs": 20}
        with connection(server, stalled), connection(server, "a", 10**6):
            rendering = pool.submit(ask, server, image_part(awkward.slow_pdf()))
            until(lambda: server.metrics()["glisk:decoding_pixel_bytes"])
            workers = psutil.Process(server.process.pid).children()
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert rendering.result().status_code == 503
        assert workers and not psutil.wait_procs(workers, 30)[1]
        assert "Traceback" not in server.log.read_text()
