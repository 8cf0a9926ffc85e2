"""A real `glisk serve` process, and a web server for it to fetch from. Both are on loopback."""

import contextlib
import http.server
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from support.media.visual import image_part, picture, user
from support.paths import TESTS

PATH = "/v1/chat/completions"
ENDLESS = {"messages": user("Go on."), "ignore_eos": True}
START_SECONDS = 400  # Ray and its replicas take minutes to start on two busy cores.


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, process, log, key):
        self.process, self.log, self.key = process, log, key
        found = until(
            lambda: (
                re.search(r"Listening on (\S+)\n", log.read_text()) or process.poll() is not None
            ),
            START_SECONDS,
        )
        assert process.poll() is None, log.read_text()
        self.url = found[1]
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    @property
    def openai(self):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, http_client=direct
        )

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    def is_idle(self):
        held = [
            "vllm:num_requests_running",
            "vllm:num_requests_waiting",
            "vllm:kv_cache_usage_perc",
        ]
        held += ["glisk:queued_requests", "glisk:queued_bytes", "glisk:encoder_cache_pinned"]
        values = self.metrics()
        return not any(values[name] for name in held)


@contextlib.contextmanager
def serve(model, *flags, key="unused", patch=None):
    """Runs a server, whose process first calls `patch`. That is pickled; see `patches`."""
    module = "support.server.patched" if patch else "glisk"
    command = [sys.executable, "-m", module, "serve", str(model), "--port", "0", *map(str, flags)]
    folders = filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryFile() as pickled:
        pickle.dump(patch, pickled)
        pickled.seek(0)
        process = subprocess.Popen(command, stdin=pickled, stderr=log, env=environment)
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def website(pages):
    """`pages` maps a path to bytes, a redirect's target, a length to claim, or a function."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path)
            server.visits.append((self.path, self.headers["Host"]))
            self.send_response(404 if page is None else 302 if isinstance(page, str) else 200)
            if isinstance(page, str):
                self.send_header("Location", page)
            if isinstance(page, bytes | int):
                self.send_header("Content-Length", page if isinstance(page, int) else len(page))
            self.end_headers()
            with contextlib.suppress(OSError):
                page(self) if callable(page) else self.wfile.write(
                    page if isinstance(page, bytes) else b""
                )

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.visits, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def drip(handler):
    """A body that never ends."""
    while True:
        handler.wfile.write(bytes(100))
        time.sleep(0.01)


@contextlib.contextmanager
def connection(server, body=None, length=None, path=PATH):
    """Sends a request, and hangs up at the end of the block."""
    data = b"" if body is None else json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 30) as client:
        client.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Length: {length or len(data)}\r\n\r\n".encode()
            + data
        )
        yield client


def ask(server, *parts, **options):
    return server.http.post(
        PATH, json={"messages": user(*parts), "max_tokens": 3, "temperature": 0} | options
    )


def assert_alive(server):
    until(server.is_idle)
    assert (
        server.http.get("/health").status_code
        == ask(server, image_part(picture(20, 20))).status_code
        == 200
    )
