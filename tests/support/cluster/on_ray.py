"""Scenarios on real local Ray. test_cluster.py runs them where there is only loopback."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from glisk.cli import main
from support.cluster.isolated import is_isolated
from support.media.visual import image_part, picture, user
from support.server.serving import START_SECONDS, serve, until

assert is_isolated(), "Ray is to be started only in a namespace that has nothing but loopback"
MODEL = os.environ["TINY_MODEL"]
ROUTE = "/v1/chat/completions"
WATCHER = """
import os, sys
def note(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        host = args[0] if event == "socket.getaddrinfo" else args[1]
        if event == "socket.getaddrinfo" or isinstance(host, tuple):
            with open(os.environ["HOSTS_FILE"], "a") as file:
                print(host[0] if isinstance(host, tuple) else host, file=file)
sys.addaudithook(note)
"""


def question(number, text="What is it?", **more):
    messages = user(image_part(picture(90, 70, number)), text)
    return {"messages": messages, "temperature": 0, "max_tokens": 8, "logprobs": True} | more


def workers(process, title):
    """Only those that `process` started."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * (title in " ".join(child.cmdline()[:1]))
    return found


@contextlib.contextmanager
def ended_with_its_children(process):
    try:
        yield process
    finally:
        for child in workers(process, "") if process.poll() is None else ():
            with contextlib.suppress(psutil.Error):
                child.kill()
        process.kill()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Every Python process notes each host that it looks up or turns to."""
    folder = tmp_path_factory.mktemp("watch")
    (folder / "sitecustomize.py").write_text(WATCHER)
    os.environ |= {"PYTHONPATH": str(folder), "HOSTS_FILE": str(folder / "hosts")}
    return folder / "hosts"


@pytest.fixture(scope="module")
def alone():
    with serve(MODEL) as server:
        yield lambda body: server.http.post(ROUTE, json=body).json()["choices"]


@pytest.fixture(scope="module")
def cluster(hosts):
    flags = "--replicas", 2, "--encoders", 2, "--api-key", "secret"
    with serve(MODEL, *flags, key="secret") as server, ended_with_its_children(server.process):
        yield server


def by_replica(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {sample.labels["replica"]: sample.value for sample in samples}


def ask_all(server, bodies):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(lambda body: server.http.post(ROUTE, json=body), bodies))


def test_serve_answers_as_one_engine_does(cluster, alone):
    bodies = [question(seed) for seed in range(12)] + [question(1, temperature=1, seed=3, n=2)]
    assert [r.json()["choices"] for r in ask_all(cluster, bodies)] == list(map(alone, bodies))
    assert all(by_replica(cluster, "glisk:pieces_loaded_total").values())
    assert by_replica(cluster, "glisk:pieces_encoded_total") == {"0": 0, "1": 0}
    stream = cluster.openai.chat.completions.create(model=MODEL, stream=True, **question(3))
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text == alone(question(3))[0]["message"]["content"]


def test_the_other_dialects_and_stored_responses(cluster):
    responses = cluster.openai.responses
    for number in range(4):  # So that both replicas have some.
        first = responses.create(model=MODEL, input=f"Question {number}", max_output_tokens=2)
        second = responses.create(
            model=MODEL, input="And?", previous_response_id=first.id, max_output_tokens=2
        )
        assert second.usage.input_tokens > first.usage.input_tokens
    body = {"messages": user("Hi"), "stream": True}
    assert "message_stop" in cluster.http.post("/v1/messages", json=body | {"max_tokens": 2}).text
    lines = cluster.http.post("/api/chat", json=body | {"options": {"num_predict": 2}}).text
    assert json.loads(lines.splitlines()[-1])["done"]


def test_serve_has_the_same_api(cluster):
    http, wrong = cluster.http, {"Authorization": "Bearer guess"}
    assert http.get("/v1/models").json()["data"][0]["id"] == MODEL
    assert [
        http.get(path, headers=wrong).status_code for path in ("/", "/health", "/v1/models")
    ] == [200, 200, 401]
    assert http.post(ROUTE, json=question(0), headers=wrong).status_code == 401
    assert http.post("/tokenize", json={"prompt": "ab"}).json()["count"] == 2
    assert (http.post(ROUTE, content="{").status_code, http.get("/nowhere").status_code) == (
        400,
        404,
    )


def test_serve_sends_a_repeated_image_to_its_cache(cluster):
    ask_all(cluster, [question(seed) for seed in range(100, 110)])
    with ThreadPoolExecutor(4) as threads:
        bodies = [question(100 + n % 10, f"Question {n}") for n in range(60)]
        replies = list(threads.map(lambda body: cluster.http.post(ROUTE, json=body).json(), bodies))
    assert sum(r["usage"]["prompt_tokens_details"]["cached_tokens"] > 64 for r in replies) >= 54


def test_serve_batches_many_and_cancels_what_is_abandoned(cluster):
    with contextlib.ExitStack() as stack:
        for seed in range(14):
            body = {
                "messages": user(f"{seed}"),
                "stream": True,
                "ignore_eos": True,
                "max_tokens": 4000,
            }
            stack.enter_context(cluster.http.stream("POST", ROUTE, json=body))
        until(lambda: max(by_replica(cluster, "vllm:num_requests_running").values()) > 5)
    until(lambda: not any(by_replica(cluster, "vllm:num_requests_running").values()))
    assert sum(by_replica(cluster, "vllm:generation_tokens_total").values()) < 14 * 4000


def test_serve_outlives_its_encoders(cluster, alone):
    bodies = [question(seed) for seed in range(200, 216)]
    encoders, before = (
        workers(cluster.process, "Encoder"),
        by_replica(cluster, "glisk:pieces_loaded_total"),
    )
    assert len(encoders) == 2
    with ThreadPoolExecutor(1) as thread:
        replies = thread.submit(ask_all, cluster, bodies)
        until(lambda: by_replica(cluster, "glisk:pieces_loaded_total") != before)
        for encoder in encoders:
            encoder.kill()
    bodies.append(question(299))
    replies = [*replies.result(), cluster.http.post(ROUTE, json=bodies[-1])]
    assert [reply.json()["choices"] for reply in replies] == list(map(alone, bodies))
    assert any(by_replica(cluster, "glisk:pieces_encoded_total").values())


def test_serve_outlives_a_replica(cluster, alone):
    bodies = [
        {"messages": user(f"{n}"), "temperature": 0, "ignore_eos": True, "max_tokens": 1500}
        for n in range(4)
    ]
    with ThreadPoolExecutor(4) as threads:
        replies = []
        for count, body in enumerate(bodies, 1):  # Each replica gets a stream and a whole answer.
            replies.append(
                threads.submit(cluster.http.post, ROUTE, json=body | {"stream": count <= 2})
            )
            until(
                lambda n=count: sum(by_replica(cluster, "vllm:num_requests_running").values()) == n
            )
        workers(cluster.process, "ServeReplica")[0].kill()
    streams, wholes = (
        [r.result().text for r in replies[:2]],
        [r.result().json() for r in replies[2:]],
    )
    assert all(text.endswith("data: [DONE]\n\n") for text in streams)
    assert sorted("the replica that was answering has died" in text for text in streams) == [
        False,
        True,
    ]
    assert [whole["choices"] for whole in wholes] == list(map(alone, bodies[2:]))
    later = [question(seed) for seed in range(6)]
    assert [r.json()["choices"] for r in ask_all(cluster, later)] == list(map(alone, later))
    until(lambda: "is back" in cluster.log.read_text(), START_SECONDS)
    assert len(by_replica(cluster, "vllm:num_requests_running")) == 2


def test_serve_turned_to_no_other_host_and_leaves_nothing_behind(cluster, hosts):
    assert set(hosts.read_text().split()) <= {"127.0.0.1", "localhost", "::1", "None"}
    children = workers(cluster.process, "")
    cluster.process.terminate()
    assert cluster.process.wait(60) == 0
    psutil.wait_procs(children, 30)
    assert not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]


def test_batch_loses_no_row_to_a_killed_replica_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for seed in range(120):
        picture(60, 40, seed).save(f"in/{seed:03}.png")
    Path("in/bad.png").write_text("no picture")
    words = [
        "batch",
        "in",
        "--model",
        MODEL,
        "--prompt",
        "What?",
        "--max-tokens",
        "100",
        "--output",
    ]
    assert main([*words, "alone.jsonl"]) == 3  # One row is an error.
    expected, out = Path("alone.jsonl").read_text(), Path("ray.jsonl")
    out.write_text(expected[: expected.index("005.png")])  # As a killed run would leave it.
    Path("ray.jsonl.job.json").write_text(Path("alone.jsonl.job.json").read_text())
    command = [sys.executable, "-m", "glisk", *words, out, "--replicas", "2"]
    with ended_with_its_children(subprocess.Popen(command, stderr=subprocess.PIPE)) as process:
        until(lambda: out.read_text().count("\n") > 5 or process.poll() is not None, START_SECONDS)
        replicas = workers(process, "WorkerActor")
        replicas[0].kill()
        assert len(replicas) == 2 and out.read_text().count("\n") < 100
        log = process.communicate(timeout=START_SECONDS)[1].decode()
    assert process.returncode == 3 and "121 rows (5 were there already), 1 new errors" in log
    assert list(map(json.loads, out.read_text().splitlines())) == list(
        map(json.loads, expected.splitlines())
    )


def test_ranks_are_placed_by_ray_and_a_replica_that_loses_one_is_replaced(tmp_path, monkeypatch):
    def tokens(server, seed):
        reply = server.http.post(ROUTE, json=question(seed))
        return reply.is_success and reply.json()["choices"][0]["message"]

    flags = "--device", "torch-cpu", "--threads", 1
    with serve(MODEL, *flags) as server:
        expected = tokens(server, 0)
    with (
        serve(MODEL, *flags, "--replicas", 1, "-tp", 2) as server,
        ended_with_its_children(server.process),
    ):
        assert tokens(server, 0) == expected
        (rank,) = workers(server.process, "ray::Rank")
        rank.kill()
        until(lambda: workers(server.process, "ray::Rank") not in ([], [rank]), START_SECONDS)
        assert until(lambda: tokens(server, 0), START_SECONDS) == expected
        children = workers(server.process, "")
        server.process.terminate()
        assert server.process.wait(60) == 0
    psutil.wait_procs(children, 30)
    assert not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]

    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for seed in range(4):
        picture(60, 40, seed).save(f"in/{seed}.png")
    words = ["batch", "in", "-m", MODEL, "-p", "What?", "--max-tokens", "8", *map(str, flags), "-o"]
    assert main([*words, "alone.jsonl"]) == 0
    command = [sys.executable, "-m", "glisk", *words, "ray.jsonl", "--replicas", "1", "-pp", "2"]
    with ended_with_its_children(subprocess.Popen(command)) as process:
        assert process.wait(START_SECONDS) == 0
    assert Path("ray.jsonl").read_text() == Path("alone.jsonl").read_text()
