"""Signals, and an engine that dies, on real server processes."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.media.visual import image_part, picture
from support.server.patches import held_by_files
from support.server.serving import ask, serve, until

FINISHING = "for up to 200 s. Press Ctrl-C to stop at once."


@contextlib.contextmanager
def busy(tiny, folder):
    """Yields a server, and the future response to a request that is held in its tower."""
    patch = partial(held_by_files, folder)
    with (
        ThreadPoolExecutor(1) as pool,
        serve(tiny("qwen3_vl"), "--shutdown-timeout", 200, patch=patch) as server,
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
