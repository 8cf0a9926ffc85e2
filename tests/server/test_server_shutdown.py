"""Signals, and an engine that dies, on real server processes."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.media.visual import image_part, picture
from support.server.serving import ask, serve, until

# The tower waits for the file "go". A token kills the engine. The exit waits for the file "exit".
# No deadline passes on a slow machine.
HELD = """
import atexit, pathlib, sys, time
from glisk.engine.scheduler import Scheduler
from glisk.models.runner import LocalModelRunner
from glisk.server import shutdown
folder, encode, add = pathlib.Path({folder!r}), LocalModelRunner.encode, Scheduler.add

def held_encode(*args):
    while not (folder / "go").exists():
        time.sleep(0.005)
        yield
    return (yield from encode(*args))

def fatal_add(self, sequence):
    if sequence.tokens == [271]:
        raise RuntimeError("a fatal token")
    add(self, sequence)

@atexit.register
def held_exit():
    print("Exiting", file=sys.stderr)
    while not (folder / "exit").exists():
        time.sleep(0.005)

LocalModelRunner.encode, Scheduler.add = held_encode, fatal_add
shutdown.EXIT_SECONDS = shutdown.FAULT_DRAIN_SECONDS = 200
"""
FINISHING = "for up to 200 s. Press Ctrl-C to stop at once."


@contextlib.contextmanager
def busy(tiny, folder):
    """Yields a server, and the future response to a request that is held in its tower."""
    before = HELD.format(folder=str(folder))
    with (
        ThreadPoolExecutor(1) as pool,
        serve(tiny("qwen3_vl"), "--shutdown-timeout", 200, before=before) as server,
    ):
        response = pool.submit(ask, server, image_part(picture(64, 64)), ignore_eos=True)
        until(lambda: server.metrics()["glisk:tower_seconds_total"])
        yield server, response


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_says_that_it_is_finishing_and_does(tiny, tmp_path, number, status):
    with busy(tiny, tmp_path) as (server, response):
        server.process.send_signal(number)
        until(lambda: "Finishing" in server.log.read_text())
        (tmp_path / "go").touch()
        (tmp_path / "exit").touch()
        assert response.result().json()["usage"]["completion_tokens"] == 3
        assert server.process.wait(60) == status
        assert server.log.read_text().endswith(f"{FINISHING}\nExiting\n")


def test_a_second_ctrl_c_stops_at_once_and_a_third_leaves_no_traceback(tiny, tmp_path):
    with busy(tiny, tmp_path) as (server, response):
        for line in ("Finishing", "Exiting"):
            server.process.send_signal(signal.SIGINT)
            until(lambda line=line: line in server.log.read_text())
        server.process.send_signal(signal.SIGINT)
        (tmp_path / "exit").touch()
        assert response.result().status_code == 503
        assert server.process.wait(60) == 130
        assert "Traceback" not in server.log.read_text()


def test_if_the_engine_dies_everybody_is_told_and_the_server_exits(tiny, tmp_path):
    (tmp_path / "exit").touch()
    with busy(tiny, tmp_path) as (server, waiting):
        fatal = server.http.post("/v1/completions", json={"prompt": [271]})
        for response in (fatal, waiting.result()):
            assert response.status_code == 500
            assert response.json()["error"]["message"] == "the engine died: a fatal token"
        assert server.process.wait(60) == 1
        reason = "glisk: the engine died: a fatal token; the server has stopped"
        assert reason in server.log.read_text().splitlines()
