"""Limits, disconnects and failures, on real server processes."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.media.visual import encoded, image_part, movie, picture, user, video_part
from support.server.patches import slow_and_breakable
from support.server.serving import (
    ENDLESS,
    PATH,
    ask,
    assert_alive,
    connection,
    drip,
    serve,
    until,
    website,
)


@pytest.fixture(scope="module")
def slow(tiny):
    flags = ["--allowed-media-domains", "127.0.0.1", "--max-num-batched-tokens", 4]
    with serve(tiny("qwen3_vl"), *flags, patch=slow_and_breakable) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["upload", "fetch", "decode", "tower", "prefill", "generate"])
def test_a_disconnect_frees_the_request(slow, stage, stream):
    with website({"/drip": drip}) as site:
        parts, sign = {
            "upload": (["a"], "glisk:queued_bytes"),
            "fetch": (
                [{"type": "image_url", "image_url": f"{site.url}/drip"}],
                "glisk:queued_bytes",
            ),
            "decode": ([video_part(b"a")], "glisk:queued_bytes"),
            "tower": ([image_part(picture(64, 96))], "glisk:tower_seconds_total"),
            "prefill": ([f"{stream}" + "a" * 4000], "glisk:prefill_seconds_total"),
            "generate": (["a"], "vllm:generation_tokens_total"),
        }[stage]
        before = slow.metrics()
        body = ENDLESS | {"messages": user(*parts), "stream": stream}
        with connection(slow, body, 10_000 if stage == "upload" else None):
            until(lambda: slow.metrics()[sign] > before[sign] and (site.visits or stage != "fetch"))
            assert ask(slow, "Others go on.").is_success
        until(slow.is_idle)
        after = slow.metrics()
        assert (
            after["vllm:e2e_request_latency_seconds_count"]
            == before["vllm:e2e_request_latency_seconds_count"] + 1
        )
        assert after["vllm:generation_tokens_total"] < before["vllm:generation_tokens_total"] + 1000
        assert after["glisk:prefill_seconds_total"] < before["glisk:prefill_seconds_total"] + 8
        assert_alive(slow)


def test_a_client_that_shares_the_image_is_unharmed(slow):
    part, before = image_part(picture(64, 64, 77)), slow.metrics()
    with ThreadPoolExecutor(1) as pool:
        with connection(slow, ENDLESS | {"messages": user(part, "one")}):
            until(
                lambda: (
                    slow.metrics()["glisk:tower_seconds_total"]
                    > before["glisk:tower_seconds_total"]
                )
            )
            second = pool.submit(ask, slow, part, "two", logprobs=True)
        answer = second.result().json()["choices"]
    assert answer == ask(slow, part, "two", logprobs=True, cache_salt="cold").json()["choices"]


def test_one_failure_fails_only_its_request(slow):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ask, slow, "a", max_tokens=60, ignore_eos=True)
        until(lambda: slow.metrics()["vllm:num_requests_running"])
        with pytest.raises(openai.InternalServerError, match="a bad token"):
            slow.openai.completions.create(model="", prompt=[270])
        with pytest.raises(openai.APIError, match="a bad token"):
            list(slow.openai.completions.create(model="", prompt=[270], stream=True))
        assert other.result().json()["usage"]["completion_tokens"] == 60
    assert_alive(slow)


def nested(depth, wrap=lambda inner: [inner]):
    value = {}
    for _ in range(depth - 1):
        value = wrap(value)
    return value


@pytest.fixture(scope="module")
def strict(tiny):
    limits = {"pixels": 10_000, "pages": 2, "frames": 4, "source_frames": 9, "frame_pixels": 4096}
    flags = [
        "--media-limits",
        json.dumps(limits),
        "--limit-mm-per-prompt",
        '{"image": 3, "video": 1}',
    ]
    flags += ["--max-body-bytes", "300k", "--max-queued-requests", 3, "--max-queued-bytes", "400k"]
    flags += ["--no-enable-prefix-caching", "--mm-processor-kwargs", '{"max_pixels": 4096}']
    flags += ["--media-io-kwargs", '{"video": {"fps": 1}}', "--chat-template"]
    with serve(
        tiny("qwen3_vl"), *flags, "{% for m in messages %}{{ m.content }}{% endfor %}"
    ) as server:
        yield server


def pdf(pages):
    return image_part(
        encoded(picture(9, 9), "PDF", save_all=True, append_images=[picture(9, 9)] * (pages - 1))
    )


def schema(depth):
    return {"structured_outputs": {"json": nested(depth, lambda inner: {"items": inner})}}


@pytest.mark.parametrize(
    ("request_of", "limit", "cause"),
    [
        (
            lambda n: {"messages": user(image_part(picture(100, n)))},
            100,
            "content[0]: 10,100 pixels",
        ),
        (lambda n: {"messages": user(pdf(n))}, 2, "3 pages"),
        (lambda n: {"messages": user(*[image_part(picture(9, 9))] * n)}, 3, "4 images"),
        (lambda n: {"messages": user(pdf(2), pdf(n))}, 1, "4 images"),
        (
            lambda n: {"messages": user(*[video_part(movie(32, 32, 2, 2).content)] * n)},
            1,
            "2 videos",
        ),
        (lambda n: {"messages": user(video_part(movie(32, 32, n, 2).content))}, 9, "10 frames"),
        (
            lambda n: {"messages": user(video_part(movie(64, n, 1, 2).content))},
            64,
            "4,160 pixels a frame",
        ),
        (lambda n: {"media_io_kwargs": {"video": {"num_frames": n}}}, 4, "limit of 4 frames"),
        (lambda n: {"metadata": nested(n - 1)}, 64, "limit of 64 levels"),
        (schema, 48, "limit of 48 levels"),
    ],
)
def test_a_limit_admits_its_value_and_refuses_the_next(strict, request_of, limit, cause):
    assert ask(strict, "a", **request_of(limit)).status_code == 200
    refused = ask(strict, "a", stream=True, **request_of(limit + 1))
    assert refused.status_code == 413 and cause in refused.json()["error"]["message"]


def test_the_servers_flags_take_effect(strict):
    usage = [
        ask(strict, "a" * 40, image_part(picture(100, 100))).json()["usage"] for _ in range(2)
    ][-1]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]) == (
        41 + 6,
        {"cached_tokens": 0},
    )


def test_bodies(strict):
    body = json.dumps({"messages": user("a"), "max_tokens": 1}).encode()
    assert strict.http.post(PATH, content=body.ljust(300_000)).status_code == 200
    assert strict.http.post(PATH, content=iter([body.ljust(300_001)])).status_code == 413
    with connection(strict, length=10**12) as client:  # Refused from the header alone.
        assert b" 413 " in client.recv(100)
    for content, status in [
        (b"", 400),
        (b"{", 400),
        (b"[]", 400),
        (b"\xff\xfe\xfd", 400),
        (b"[" * 100_000, 413),
    ]:
        assert strict.http.post(PATH, content=content).status_code == status
    assert "error" in strict.http.get("/nowhere").json()
    assert_alive(strict)


def assert_busy(server, cause):
    refused = ask(server, "a" * 300)
    assert refused.status_code == 429 and cause in refused.text and refused.headers["Retry-After"]


def test_a_full_queue_answers_429(strict):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(connection(strict, ENDLESS | {"n": 128}))
        until(lambda: strict.metrics()["glisk:queued_requests"] == 3)
        assert_busy(strict, "--max-queued-requests")
    assert_alive(strict)


def test_too_many_bytes_on_their_way_answer_429(strict):
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(connection(strict, "a" * 199_898, 299_000))
        until(lambda: strict.metrics()["glisk:queued_bytes"] == 2 * 199_900)
        assert_busy(strict, "--max-queued-bytes")
    assert_alive(strict)


def test_parsed_values_and_kept_logprobs_count_as_queued_bytes(strict):
    kept = {"logprobs": True, "top_logprobs": 20, "max_tokens": 99, "ignore_eos": True}
    for options in ({"metadata": [0] * 20_000}, kept):
        refused = ask(strict, "a", **options)
        assert refused.status_code == 413 and "--max-queued-bytes" in refused.text
    assert_alive(strict)
