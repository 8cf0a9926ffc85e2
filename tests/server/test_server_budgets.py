"""What a request holds is charged, and is let go of when it ends. Bytes and files are counted."""

import asyncio
import gc
import json
import tempfile
import threading
import tracemalloc
import weakref

import numpy as np
import pydantic
import pytest
from support.checkpoints.audio_models import audio_model
from support.media.audio import saved, tone
from support.media.visual import data_url, encoded, image_part, picture, text_pdf, user
from support.server.in_process import InProcess
from support.server.serving import until

from glisk.api.responses import protocol, store
from glisk.media import audio as sounds
from glisk.media.blob import Blob
from glisk.tasks.speech.listener import LocalListener
from glisk.tasks.speech.transcriber import Transcriber

CHAT, RESPONSES, TRANSCRIBE = "/v1/chat/completions", "/v1/responses", "/v1/audio/transcriptions"
PHOTO = encoded(picture(64, 64))


def with_gap(seconds):
    """A file of a few kilobytes, with a long silence between two blips."""
    return saved(tone(0.1), "matroska", "pcm_s16le", starts=(0, seconds))


def heard(content):
    return {"messages": user({"type": "audio_url", "audio_url": {"url": data_url(content)}})}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def spooled(monkeypatch):
    """The temporary files of decoded audio, which nothing but closing can free."""
    files = []

    class Watched(tempfile.SpooledTemporaryFile):
        written = 0

        def write(self, data):
            if not self.written:
                files.append(self)
            self.written += memoryview(data).nbytes
            return super().write(data)

    monkeypatch.setattr(sounds.tempfile, "SpooledTemporaryFile", Watched)
    return files


@pytest.fixture
def blobs(monkeypatch, no_collector):
    """The uploads that are still in memory."""
    alive, init = weakref.WeakSet(), Blob.__init__
    monkeypatch.setattr(Blob, "__init__", lambda blob, given: alive.add(blob) or init(blob, given))
    return alive


@pytest.mark.parametrize(
    ("family", "path", "limits", "cause"),
    [
        ("whisper", TRANSCRIBE, {"sound_seconds": 600}, "sound_seconds"),
        ("whisper", TRANSCRIBE, {"pixel_bytes": 20_000_000}, "pixel_bytes"),
        ("whisper", "/page/api/transcribe", {"pixel_bytes": 20_000_000}, "pixel_bytes"),
        ("qwen2_audio", CHAT, {"sound_seconds": 600}, "sound_seconds"),
        ("qwen2_audio", CHAT, {"pixel_bytes": 20_000_000}, "pixel_bytes"),
    ],
)
def test_too_long_audio_is_refused_before_any_is_kept(load, spooled, family, path, limits, cause):
    server, content = InProcess(load(audio_model(family), media_limits=limits)), with_gap(700)
    sent = {"json": heard(content)} if path == CHAT else {"files": {"file": content}}
    refused = server.post(path, **sent)
    assert refused.status_code == 413 and cause in refused.text
    assert spooled == []


def test_audio_that_proves_damaged_is_closed(load, spooled, no_collector):
    samples = np.concatenate([tone(25), np.full(9, np.nan, np.float32)])
    server = InProcess(load(audio_model("whisper")))
    reply = server.post(TRANSCRIBE, files={"file": saved(samples, codec="pcm_f32le")})
    assert reply.status_code == 200 and [file.closed for file in spooled] == [True]
    assert server.metrics()["glisk:decoding_pixel_bytes"] == 0


@pytest.mark.parametrize("family", ["whisper", "qwen2_audio"])
def test_recordings_share_the_budget(load, spooled, script, monkeypatch, family):
    """Each has 7.7 MB of samples. The second family's windows need room in the budget too."""
    script.say("Hello.")
    size, held, stream = 24_000_000, [], Transcriber.stream

    def watched(*arguments):
        held.append(sum(file.written for file in spooled if not file.closed))
        return stream(*arguments)

    monkeypatch.setattr(Transcriber, "stream", watched)
    server = InProcess(load(audio_model(family), media_limits={"pixel_bytes": size}))

    async def upload_all():
        files = {"file": with_gap(120)}
        uploads = (server.request("POST", TRANSCRIBE, files=files) for _ in range(5))
        return await asyncio.wait_for(asyncio.gather(*uploads), 100)

    assert [reply.status_code for reply in asyncio.run(upload_all())] == [200] * 5
    assert 7_000_000 < max(held) <= size
    metrics = server.metrics()
    assert metrics["glisk:decoding_pixel_bytes"] == 0
    assert metrics["vllm:request_success_total"] == 5
    assert metrics["vllm:e2e_request_latency_seconds_count"] == 5
    assert metrics["vllm:request_prompt_tokens_sum"] == metrics["vllm:prompt_tokens_total"] > 0
    until(lambda: all(file.closed for file in spooled if file.written > 7_000_000))


def test_a_hang_up_closes_the_audio(load, spooled, blobs, monkeypatch):
    begun = threading.Event()

    def stall(listener, asked, interrupt):
        begun.set()
        until(interrupt)

    monkeypatch.setattr(LocalListener, "hear", stall)
    server = InProcess(load(audio_model("whisper")))
    asyncio.run(
        server.hang_up(
            begun.is_set,
            TRANSCRIBE,
            files={"file": saved(tone(0.5) * np.linspace(0, 1, 8000, dtype=np.float32))},
        )
    )
    assert [file.closed for file in spooled] == [True]
    assert server.metrics()["glisk:decoding_pixel_bytes"] == 0
    until(lambda: not blobs, 5)


def requests_with(content):
    url = data_url(content)
    letters = url.partition(",")[2]
    image = {"type": "image", "source": {"type": "base64", "data": letters}}
    stored = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    two = user(image_part(PHOTO), image_part(content), image_part(content))
    return [
        (CHAT, {"json": {"messages": two, "max_tokens": 1}}),
        (CHAT, {"json": {"messages": two, "max_tokens": 1, "stream": True}}),
        (CHAT, {"json": {"messages": two, "max_tokens": 10**6}}),
        ("/tokenize", {"json": {"messages": two}}),
        (RESPONSES, {"json": {"input": stored, "max_output_tokens": 1}}),
        ("/v1/messages", {"json": {"messages": user(image), "max_tokens": 1}}),
        ("/api/generate", {"json": {"images": [letters], "options": {"num_predict": 1}}}),
        ("/page/api/measure", {"files": {"file": content}}),
        ("/v1/embeddings", {"json": {"messages": two}}),
        ("/rerank", {"json": {"query": "a", "documents": [image_part(content)]}}),
    ]


@pytest.mark.parametrize("runner", ["generate", "pooling"])
@pytest.mark.parametrize("content", [PHOTO, PHOTO[:60] + bytes(500)], ids=["whole", "damaged"])
def test_no_upload_waits_for_the_garbage_collector(load, blobs, runner, content):
    server = InProcess(load("qwen3_vl", runner=runner))
    for path, sent in requests_with(content):
        assert server.post(path, **sent).status_code in (200, 400)
        server.post("/v1/embeddings", json={"input": "a"})  # The engine keeps its latest step.
        server.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
        assert until(lambda: not blobs, 5), path


def test_a_follow_up_is_charged_for_the_stored_conversation(load):
    server = InProcess(load("qwen3_vl"), max_queued_bytes=1_000_000)
    part = {"type": "input_image", "image_url": data_url(PHOTO + bytes(450_000))}
    asked = {"input": [{"role": "user", "content": [part]}], "max_output_tokens": 1}
    first = server.post(RESPONSES, json=asked).json()
    follow_up = {"previous_response_id": first["id"], "input": "More.", "max_output_tokens": 1}
    for path in (RESPONSES, f"{RESPONSES}/input_tokens"):
        assert server.post(path, json=follow_up).status_code == 200
        refused = server.post(path, json=follow_up | {"metadata": {"a": "a" * 500_000}})
        assert refused.status_code == 413 and "--max-queued-bytes" in refused.text
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    assert server.post(RESPONSES, json={"input": [reference] * 2000}).status_code == 413
    assert server.metrics()["glisk:queued_bytes"] == 0


@pytest.mark.parametrize("metadata", [{"k" * 100_000: ""}, {"k": "🙂" + "a" * 25_000}])
def test_the_store_counts_every_byte(load, monkeypatch, metadata):
    monkeypatch.setattr("glisk.api.dialect.RESPONSE_STORE_BYTES", 350_000)
    server = InProcess(load("llama"))
    asked = {"input": "a", "max_output_tokens": 1, "metadata": metadata}
    ids = [server.post(RESPONSES, json=asked).json()["id"] for _ in range(5)]
    statuses = [server.get(f"{RESPONSES}/{each}").status_code for each in ids]
    assert statuses == [404, 404, 200, 200, 200]


def test_a_response_too_large_to_keep_says_so_and_displaces_none(load, monkeypatch):
    monkeypatch.setattr("glisk.api.dialect.RESPONSE_STORE_BYTES", 100_000)
    monkeypatch.setattr(store, "RESPONSE_STORE_BYTES", 100_000)
    server, asked = InProcess(load("llama")), {"input": "a", "max_output_tokens": 1}
    small = server.post(RESPONSES, json=asked).json()
    large = server.post(RESPONSES, json=asked | {"metadata": {"k": "a" * 200_000}}).json()
    assert (small["store"], large["store"]) == (True, False)
    assert server.get(f"{RESPONSES}/{small['id']}").status_code == 200


def test_calls_are_joined_without_copying_those_before():
    """Each copy of the list would be a peak that the next item's reading does not keep."""
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    transient = 0

    def items():
        nonlocal transient
        for _ in range(2000):
            tracemalloc.reset_peak()
            yield call
            held, peak = tracemalloc.get_traced_memory()
            transient += peak - held

    tracemalloc.start()
    (message,) = protocol._messages(items())
    tracemalloc.stop()
    assert len(message["tool_calls"]) == 2000 and transient < 2000 * 1500


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"tools": [1] * 50_000}, "tools.0"),
        (CHAT, {"stop": [1] * 50_000}, "stop"),
        (CHAT, {"logit_bias": {f"k{key}": 1 for key in range(50_000)}}, "logit_bias.k0"),
        (CHAT, {f"k{key}": 1 for key in range(50_000)}, "k0 is not supported"),
        (CHAT, {"prediction": {"content": [1] * 50_000}}, "prediction.content"),
        ("/v1/messages", {"messages": [1] * 50_000}, "messages.0"),
        ("/api/generate", {"images": [1] * 50_000}, "images.0"),
    ],
)
def test_many_wrong_entries_make_few_errors(load, monkeypatch, path, fields, cause):
    counts, errors = [], pydantic.ValidationError.errors

    def counted(error, **options):
        counts.append(error.error_count())
        return errors(error, **options)

    monkeypatch.setattr(pydantic.ValidationError, "errors", counted)
    body = fields if path != CHAT else {"messages": user("a")} | fields
    refused = InProcess(load("llama")).post(path, json=body)
    assert refused.status_code == 400 and cause in refused.text and max(counts) < 100


CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 30_000})}}
PAGES = {
    "type": "file",
    "file": {"file_data": data_url(text_pdf("ab"))},
    "pages": "1," * 40_000 + "1",
}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ["a"] * 8, "cache_salt": "a" * 70_000}, "characters in cache_salt"),
        ({"prompt": ["a"] * 8, "stop_token_ids": [1] * 9000}, "token ids in stop_token_ids"),
        ({"prompt": "a", "n": 128, "stop_token_ids": [*range(260)]}, "--max-queued-bytes"),
        ({"prompt": ["a"] * 8, "prediction": {"content": "ab" * 5000}}, "--max-queued-bytes"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "--max-queued-bytes"),
        ({"messages": user("a"), "media_io_kwargs": {"a": [1] * 40_000}}, "in media_io_kwargs"),
    ],
)
def test_fields_that_multiply_are_bounded(load, fields, cause):
    server = InProcess(load("qwen3_vl"), max_queued_bytes=1_500_000 if "queued" in cause else 10**8)
    path = "/v1/completions" if "prompt" in fields else CHAT
    refused = server.post(path, json=fields | {"max_tokens": 1})
    assert refused.status_code == 413 and cause in refused.text


def test_a_choice_of_pages_is_bounded(load):
    refused = InProcess(load("qwen3_vl")).post("/page/api/answer", json={"messages": user(PAGES)})
    assert refused.status_code == 413 and "choice of pages" in refused.text
