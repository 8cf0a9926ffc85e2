"""A real server refuses greedy requests while the kernel caps its memory, its files and its CPU."""

import sys

import psutil
import pytest
from support.checkpoints.audio_models import audio_model
from support.media.audio import saved, tone
from support.media.visual import user
from support.server.serving import PATH, serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs prlimit.")


def cap(server):
    """Allows 400 MB more than it has now, files of 10 MB, and 20 more seconds of CPU."""
    process = psutil.Process(server.process.pid)
    for name, limit in [
        (psutil.RLIMIT_DATA, process.memory_info().data + 400_000_000),
        (psutil.RLIMIT_FSIZE, 10_000_000),
        (psutil.RLIMIT_CPU, int(sum(process.cpu_times()[:2])) + 20),
    ]:
        process.rlimit(name, (limit, limit))


def test_large_bodies(tiny):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    with serve(tiny("llama"), "--runner", "pooling", "--threads", 1) as server:
        assert server.http.post("/v1/embeddings", json={"input": "a"}).is_success
        cap(server)
        for path, body, cause in [
            ("/v1/embeddings", {"input": "a", "instruction": "a " * 5_000_000}, "instruction"),
            (PATH, {"messages": user("a"), "tools": [1] * 1_500_000}, "tools.0"),
            ("/v1/responses", {"input": [call] * 100_000}, "only embeds"),
        ]:
            refused = server.http.post(path, json=body)
            assert refused.status_code == 400 and cause in refused.text
        assert server.http.post("/v1/embeddings", json={"input": "a"}).is_success


def test_a_small_file_with_seven_hours_of_silence():
    def upload(seconds):
        content = saved(tone(0.1), "matroska", starts=(0, seconds))
        return server.http.post("/v1/audio/transcriptions", files={"file": content})

    with serve(audio_model("whisper"), "--threads", 1) as server:
        assert upload(1).is_success
        cap(server)
        refused = upload(7 * 3600)
        assert refused.status_code == 413 and "sound_seconds" in refused.text
        assert upload(1).is_success
