"""Routing, and real Ray in a network namespace of its own."""

import json
import os
import subprocess
import sys

import pytest
from support.cluster import hosts, isolated
from support.media.visual import image_part, picture, user
from support.paths import ROOT, SUPPORT

from glisk.api.dialect import HttpRequest
from glisk.cli import main
from glisk.cluster.routing import Router, routing_key


@pytest.mark.timeout(900)
@pytest.mark.parametrize("scenario", ["serve", "batch", "ranks"])
def test_on_ray(tiny, scenario):
    if reason := isolated.obstacle():
        pytest.skip(f"Ray runs only in a network namespace with nothing but loopback: {reason}")
    scenarios = SUPPORT / "cluster/on_ray.py"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "--tb=short",
        "--timeout=800",
        scenarios,
        "-k",
        f"test_{scenario}",
    ]
    done = subprocess.run(
        [sys.executable, isolated.__file__, *command],
        env=os.environ | {"TINY_MODEL": str(tiny("smolvlm"))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.timeout(1200)
def test_across_hosts():
    if reason := hosts.obstacle():
        pytest.skip(f"there can be no hosts of namespaces here: {reason}")
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(
        [ROOT / "scripts/cluster-check"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def affinity(body):
    return routing_key(HttpRequest("POST", "/", body=bytearray(body)))


def key(messages):
    return affinity(json.dumps({"messages": messages}).encode())


def test_the_routing_key_follows_the_first_image_or_else_the_opening():
    one, other = image_part(picture(9, 9, 1)), image_part(picture(9, 9, 2))
    later = [{"role": "assistant", "content": "Yes."}, *user("And?")]
    assert key(user(one, "a")) == key(user("b", one, other) + later) != key(user(other, "a"))
    assert key(user("a")) == key(user("a") + later) != key(user("b"))
    assert len({affinity(body) for body in (b"", b"[]", b'{"messages": [1]}', b"\xff")}) == 1


def test_a_key_stays_home_until_that_is_busy_or_gone():
    router, everyone = Router(3), range(3)
    router.loads = [1, 0, 1]
    assert router.choose(b"a", everyone) == 1
    router.loads = [0, 5, 1]
    assert (router.choose(b"a", everyone), router.choose(b"b", everyone)) == (1, 0)
    router.loads = [2, 20, 1]
    assert router.choose(b"a", everyone) == 2
    router.loads = [0, 1, 1]
    assert [router.choose(b"a", up) for up in (everyone, [0, 2], everyone)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--replicas", "0"], "--replicas must be"), (["--encoders", "-1"], "--encoders must be")],
)
def test_bad_counts_are_refused_before_ray_starts(tiny, capsys, flags, cause):
    assert main(["serve", str(tiny("smolvlm")), "--port", "0", *flags]) == 1
    assert cause in capsys.readouterr().err
