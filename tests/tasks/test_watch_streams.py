"""Watching streams that the tests serve on loopback."""

import contextlib
import json
import signal
import subprocess
import sys
import traceback

import numpy as np
import psutil
import pytest
from PIL import Image
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.cameras import PASSWORD, camera
from support.media.visual import video, write_video
from support.server.serving import until, website

from glisk import InputError
from glisk.cli import main
from glisk.media.limits import MediaLimits
from glisk.media.stream_address import StreamAddress
from glisk.tasks.watch.latest_frame import LatestFrame
from glisk.tasks.watch.streams import StreamFeed
from glisk.utils.interrupts import never_interrupt

RED, GREEN, BLUE = (Image.new("RGB", (64, 48), colour) for colour in ("#e00", "#0e0", "#00e"))
KINDS = "rtsp", "mjpeg", "ts"
# The machine's speed must not make a connection look dead.
PATIENT = {"stream_seconds": 120}


def watching(llm, url, **options):
    return contextlib.closing(llm.watch(url, "What?", greedy(1), fps=10, **options))


def shows(image, scene):
    return np.abs(np.asarray(image, int) - scene).mean() < 10


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_is_followed_across_drops(load, caplog, kind):
    llm = load("qwen3_vl", media_limits=PATIENT)
    with camera(RED) as source, watching(llm, source.url(kind)) as watch:
        seen = [next(watch)]
        source.scene = GREEN
        seen.append(next(watch))
        for refusals, scene in ((2, BLUE), (0, RED)):
            returns = caplog.text.count("is back")
            source.drop(refusals)
            until(lambda returns=returns: caplog.text.count("is back") > returns)
            source.scene = scene
            seen.append(next(watch))
    assert all(map(shows, [moment.picture for moment in seen], [RED, GREEN, BLUE, RED]))
    assert 0 == seen[0].time < seen[1].time < seen[2].time < seen[3].time
    assert runtime_of(llm).engine.stats.pieces_encoded <= 4
    assert caplog.text.count("Reconnecting") == 2 and PASSWORD not in caplog.text


def test_a_stream_that_falls_silent_is_opened_again(caplog):
    def connected():
        """On a busy machine, the first connection may itself run out of time."""
        address = StreamAddress.of_url(source.url("mjpeg"))
        frames = StreamFeed(address, 10, MediaLimits(stream_seconds=1)).frames(never_interrupt)
        with contextlib.suppress(InputError):
            return next(frames) and frames

    with camera(RED) as source, contextlib.closing(until(connected, 200)) as frames:
        source.stall()
        assert any("is back" in caplog.text for _ in frames)


def test_what_passes_while_the_model_is_busy_is_skipped(load, monkeypatch):
    arrived = []
    put = LatestFrame._put
    monkeypatch.setattr(LatestFrame, "_put", lambda *args: (put(*args), arrived.append(args[1])))
    llm = load("qwen3_vl", media_limits=PATIENT)
    with camera(RED) as source, watching(llm, source.url("rtsp")) as watch:
        next(watch)
        for scene in (GREEN, BLUE):
            source.scene = scene
            until(lambda scene=scene: sum(shows(frame.image, scene) for frame in arrived) >= 10)
        newest = arrived[-1].seconds
        present = next(watch)
    assert shows(present.picture, BLUE) and present.time >= round(newest, 3)
    assert present.skipped == pytest.approx(present.time - arrived[0].seconds, abs=0.002)


@pytest.mark.parametrize(("container", "flags"), [("mp4", "+faststart"), ("mpegts", None)])
def test_a_recording_behind_a_url_is_read_whole_and_ends(load, tmp_path, container, flags):
    path = tmp_path / "a"
    write_video(
        str(path), [RED] * 20 + [GREEN] * 20 + [BLUE] * 20, container=container, flags=flags
    )
    llm = load("qwen3_vl", media_limits=PATIENT)
    with website({"/a": path.read_bytes()}) as site:
        with watching(llm, f"{site.url}/a") as watch:
            assert [(one.time, one.skipped) for one in watch] == [(0, 0), (2, 0), (4, 0)]
        with watching(llm, f"{site.url}/a#t=1,3") as watch:
            assert [one.time for one in watch] == [1, 2]


def test_a_download_that_breaks_off_is_an_error_unless_it_is_live(load, caplog):
    def half(handler):
        handler.send_response(200)
        handler.send_header("Content-Length", 2 * len(content))
        handler.end_headers()
        handler.wfile.write(content)

    content = video([RED] * 400, container="mpegts")
    llm = load("qwen3_vl", media_limits=PATIENT)
    with website({}) as site:
        site.RequestHandlerClass.do_GET = half
        with watching(llm, site.url) as watch, pytest.raises(InputError, match="Input/output"):
            list(watch)
        with watching(llm, site.url, live=True) as watch:
            assert next(watch).clock
            until(lambda: "is back" in caplog.text)


def test_a_playlist_is_followed_but_opens_no_file(load, tmp_path):
    def playlist(name):
        lines = f"#EXTM3U #EXT-X-TARGETDURATION:4 #EXTINF:4, {name} #EXT-X-ENDLIST"
        return lines.replace(" ", "\n").encode()

    segment = video([RED] * 20 + [GREEN] * 20, container="mpegts")
    (tmp_path / "a.ts").write_bytes(segment)
    pages = {"/a.ts": segment, "/a.m3u8": playlist("a.ts")}
    llm = load("qwen3_vl", media_limits=PATIENT)
    with website(pages | {"/b.m3u8": playlist((tmp_path / "a.ts").as_uri())}) as site:
        assert [one.time for one in llm.watch(f"{site.url}/a.m3u8", "A", greedy(1))] == [0, 2]
        with pytest.raises(InputError, match="Invalid data"):
            next(llm.watch(f"{site.url}/b.m3u8", "A"))


def test_a_device_is_live():
    """FFmpeg's test pattern is opened as a camera's driver is."""
    stream = StreamFeed(StreamAddress("a", "testsrc=size=64x48:rate=5", "lavfi"), 1, MediaLimits())
    with contextlib.closing(stream.frames(never_interrupt)) as frames:
        assert [next(frames).seconds for _ in range(3)] == pytest.approx([0, 1, 2])
    assert stream.is_live


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_password_is_an_error_that_does_not_show_it(load, kind):
    secret = "sesame"
    with (
        camera(RED) as source,
        pytest.raises(InputError, match=r"127\.0\.0\.1:\d+: .*401") as caught,
    ):
        next(load("qwen3_vl", media_limits=PATIENT).watch(source.url(kind, secret), "What?"))
    assert secret not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "words",
    [
        ["rtsp://admin:sesame/x@127.0.0.1/a"],
        ["rtsp://admin:[sesame@127.0.0.1/a"],
        ["rtmp://admin:sesame@127.0.0.1/a"],
        ["rtsp:/admin:sesame@127.0.0.1/a"],
        ["admin:sesame@127.0.0.1/a"],
        ["127.0.0.1/user=admin&password=sesame"],
        ["a.mp4", "rtsp://admin:sesame@127.0.0.1/a"],
        ["a.mp4", "admin:sesame@127.0.0.1/a"],
    ],
)
def test_a_mistyped_url_does_not_show_its_password(capsys, words):
    with contextlib.suppress(SystemExit):
        assert main(["watch", *words, "--prompt", "What?", "--model", "/no/model"]) == 1
    said = capsys.readouterr().err
    assert said.startswith("glisk") and "sesame" not in said and "model" not in said


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("RTSP://admin:a@b@cam:554/user=admin&password=c?d", "rtsp://cam:554"),
        ("rtsp://admin:1234/5@cam/a", "rtsp://..."),
    ],
)
def test_only_a_urls_host_is_named(url, name):
    address = StreamAddress.of_url(url)
    assert address.name == name and "admin" not in repr(address)


def test_the_command_reconnects_and_stops_on_ctrl_c(tiny, monkeypatch):
    monkeypatch.setenv("GLISK_CAMERA_PASSWORD", PASSWORD)
    program = (  # A shell's background job would inherit an ignored SIGINT.
        "import signal, sys, glisk.cli; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.exit(glisk.cli.main())"
    )
    with camera(RED) as source:
        url = source.url("rtsp", "{password}")
        words = "watch", url, "-p", "A", "--max-tokens", "2", "-m", tiny("qwen3_vl")
        command = [sys.executable, "-c", program, *words, "--media-limits.stream_seconds", "120"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as process:
            try:
                lines = [process.stdout.readline()]
                source.drop()
                said = "".join(iter_until(process.stderr, "is back"))
                source.scene = GREEN
                lines.append(process.stdout.readline())
                workers = psutil.Process(process.pid).children()
                assert workers and PASSWORD not in str([worker.cmdline() for worker in workers])
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == 130
                said += process.stderr.read()
                assert not process.stdout.read()
            finally:
                process.kill()
    first, second = map(json.loads, lines)
    assert first["time"] == 0 < second["time"] and {"answer", "clock"} <= second.keys()
    assert "Reconnecting" in said and "Traceback" not in said and PASSWORD not in said
    until(lambda: not any(map(is_running, workers)))


def iter_until(lines, text):
    for line in lines:
        yield line
        if text in line:
            return


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
