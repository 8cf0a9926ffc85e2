"""`transcribe --live` and the WebSocket, with whisper-tiny."""

import base64
import json
import os
import subprocess
import sys

import av
import numpy as np
import pytest
from support.media.audio import SAMPLE_RATE, saved
from support.media.voices import SAID, joined, voice, words
from support.server.serving import serve, until, website
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from glisk.cli import main
from glisk.tasks.speech.utterances import UtteranceCutter

MODEL = "openai/whisper-tiny"
LIVE = ["transcribe", "--live", "-m", MODEL, "--device", "cpu"]
COMPLETED = "conversation.item.input_audio_transcription.completed"
pytestmark = pytest.mark.xdist_group("whisper")


def pcm(samples, rate=SAMPLE_RATE, codec="pcm_s16le"):
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.rate = SAMPLE_RATE
    encoder = av.CodecContext.create(codec, "w")
    encoder.sample_rate, encoder.format, encoder.layout = rate, "s16", "mono"
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def pieces(data, size=4801):
    return [base64.b64encode(data[at : at + size]).decode() for at in range(0, len(data), size)]


def test_an_utterance_is_whole_and_little_else_is_held():
    samples = joined(20, "weather", 20, "weather")
    cutter, found = UtteranceCutter(), []
    for block in np.split(samples, range(800, len(samples), 800)):
        found += cutter.push(block)
        assert len(cutter._held.samples) < 5 * SAMPLE_RATE
    found += cutter.close()
    assert [each.start / SAMPLE_RATE for each in found] == pytest.approx([20, 43.84], abs=0.2)
    assert all(np.array_equal(each.samples, samples[each.start : each.stop]) for each in found)
    assert all(len(each.samples) > 0.95 * len(voice("weather")) for each in found)


def test_stdin_is_printed_while_it_is_still_open():
    command = [sys.executable, "-m", "glisk", *LIVE, "-"]
    header = saved(joined(1))[:78].partition(b"data")[0] + b"data\xff\xff\xff\xff"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(header + pcm(joined("weather", 1)))
        process.stdin.flush()
        assert words(process.stdout.readline().decode()) == words(SAID["weather"])
        rest, _ = process.communicate(pcm(voice("station")))
    assert words(rest.decode()) == words(SAID["station"]) and process.returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="ALSA is Linux's")
def test_a_microphone_that_plays_a_file(tmp_path):
    mono = np.frombuffer(pcm(joined(1, "weather", 2), 48000), np.int16)
    mono.repeat(2).tofile(tmp_path / "said.raw")
    device = f'type file slave.pcm {{ type null }} file /dev/null infile "{tmp_path}/said.raw"'
    (tmp_path / "alsa.conf").write_text(f"pcm.default {{ {device} }}")
    environment = os.environ | {"ALSA_CONFIG_PATH": str(tmp_path / "alsa.conf")}
    command = [sys.executable, "-m", "glisk", *LIVE, "mic"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        line = process.stdout.readline().decode()
        process.terminate()
    assert words(line) == words(SAID["weather"])


def test_a_stream_keeps_its_times(capsys):
    with website({"/a.mp3": saved(joined(9, "weather", 1), "mp3", "libmp3lame")}) as site:
        assert main([*LIVE, f"{site.url}/a.mp3", "--to", "json"]) == 0
    (segment,) = json.loads(capsys.readouterr().out)["segments"]
    assert segment["start"] == pytest.approx(9, abs=0.4) and "market" in segment["text"]
    for wrong, cause in [(["mic:none"], "the microphone"), (["a", "-o", "a.srt"], "stdout")]:
        assert main([*LIVE, *wrong]) == 1 and cause in capsys.readouterr().err


@pytest.fixture(scope="module")
def server():
    flags = "--device", "cpu", "--api-key", "rake", "--max-queued-requests", 2
    with serve(MODEL, *flags, key="rake") as running:
        yield running
        until(running.is_idle)
        assert "Traceback" not in running.log.read_text()


def socket_to(server, key="rake", **options):
    url = f"{server.url}/v1/realtime".replace("http", "ws")
    return connect(
        url, additional_headers={"Authorization": f"Bearer {key}"}, proxy=None, **options
    )


def realtime(server):
    options = {"websocket_connection_options": {"proxy": None}}
    return server.openai.realtime.connect(extra_query={"intent": "transcription"}, **options)


def until_completed(connection, count):
    events = []
    while sum(event.type == COMPLETED for event in events) < count:
        events.append(connection.recv())
        assert event_is_fine(events[-1])
    return events


def event_is_fine(event):
    return type(event).model_validate(event.model_dump()) and event.type != "error"


def test_openais_client_gets_each_utterance(server):
    with realtime(server) as connection:
        wanted = {"transcription": {"model": "gpt-4o-transcribe", "language": "en"}}
        connection.session.update(session={"type": "transcription", "audio": {"input": wanted}})
        for piece in pieces(pcm(joined(1, "weather", 2, "weather", 1), 24_000)):
            connection.input_audio_buffer.append(audio=piece)
        events = until_completed(connection, 2)
    first = [each for each in events[2:] if each.item_id == events[2].item_id]
    kinds = [each.type.rpartition(".")[2] for each in [*events[:2], *first]]
    assert (
        kinds == "created updated speech_started speech_stopped committed delta completed".split()
    )
    assert first[0].audio_start_ms == pytest.approx(1290, abs=150)
    assert words(first[-1].transcript) == words(events[-1].transcript) == words(SAID["weather"])


def test_a_client_may_commit_and_clear_by_itself(server):
    with realtime(server) as connection:
        wanted = {"format": {"type": "audio/pcmu"}, "turn_detection": None}
        connection.session.update(session={"type": "transcription", "audio": {"input": wanted}})
        buffer = connection.input_audio_buffer
        for parts, end in [(["german"], buffer.clear), (["weather", 2, "station"], buffer.commit)]:
            for piece in pieces(pcm(joined(*parts), 8000, "pcm_mulaw"), 1 << 20):
                buffer.append(audio=piece)
            end()
        said = words(until_completed(connection, 1)[-1].transcript)
    assert {"weather", "station"} <= set(said) and "morgen" not in said


def test_vllms_events_and_wrong_ones(server):
    with socket_to(server) as socket:

        def send(kind, **fields):
            socket.send(json.dumps({"type": kind, **fields}))

        def receive():
            return json.loads(socket.recv(60))

        assert receive()["type"] == "session.created"
        socket.send("{")
        send("response.create")
        send("input_audio_buffer.append", audio="?")
        send("session.update", session={"audio": {"input": {"format": {"rate": 1}}}})
        send("session.update", session={"input_audio_transcription": {"language": "xx"}})
        for cause in ("JSON", "only transcribes", "base64", "format.rate", "not known"):
            assert cause in receive()["error"]["message"]
        send("session.update", model="other")
        assert receive()["code"] == "model_not_found"
        send("session.update", model=MODEL)
        send("input_audio_buffer.commit")
        for piece in pieces(pcm(joined("weather", 2, "station"))):
            send("input_audio_buffer.append", audio=piece)
        send("input_audio_buffer.commit", final=True)
        text = ""
        while (event := receive())["type"] == "transcription.delta":
            text += event["delta"]
    assert event["text"] == text and words(text) == words(f"{SAID['weather']} {SAID['station']}")


def test_it_has_the_servers_keys_origins_and_limits(server):
    def status(**options):
        with pytest.raises(InvalidStatus) as refused, socket_to(server, **options):
            pass
        return refused.value.response.status_code

    until(server.is_idle)
    assert (status(key="hoe"), status(origin="https://example.org")) == (401, 403)
    as_browser = {"key": "", "subprotocols": ["realtime", "openai-insecure-api-key.rake"]}
    with socket_to(server), socket_to(server, **as_browser) as second:
        assert second.subprotocol == "realtime" and status() == 429
