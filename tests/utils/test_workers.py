"""Workers blame a file only for its own faults, and never outlive their parent."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import jobs
from support.paths import TESTS
from support.server.serving import until

from glisk import errors
from glisk.api.errors import describe_error
from glisk.errors import InputError, LimitError, error_context
from glisk.loading.distributed import launch
from glisk.media.blob import Blob
from glisk.utils.workers import pool as pools
from glisk.utils.workers.pool import JobLimits, WorkerPool


def job_limits(seconds=30, memory=1 << 30):
    return JobLimits("the input", seconds, memory)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_pause_of_the_parent_is_not_counted(monkeypatch):
    clock = itertools.count(step=31)  # Each look at the clock follows a long pause.
    monkeypatch.setattr(pools, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert WorkerPool(1).call(job_limits(), abs, -7) == 7


def test_a_killed_job_is_run_once_more_and_repeats_no_item(tmp_path):
    workers = WorkerPool(1, repeatable=True)
    with workers.stream(job_limits(), jobs.count_and_die_once, tmp_path / "died") as items:
        assert list(items) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("job", "cause", "status", "is_transient"),
    [
        ((signal.raise_signal, signal.SIGKILL), r"was killed \(signal 9\)", 400, True),
        ((time.sleep, 1000), "over the limit of 0.5 s", 413, True),
        ((bytearray, 1 << 60), "more memory than there is", 413, True),
        ((jobs.fail_to_read,), "Input/output error", 400, True),
        ((Blob(Path("missing.png")).read,), "No such file", 400, True),
        ((signal.raise_signal, signal.SIGSEGV), "its reader crashed", 400, False),
        ((int, "x"), "is damaged", 400, False),
    ],
)
def test_errors_say_whether_the_content_is_at_fault(job, cause, status, is_transient):
    seconds = 0.5 if job[0] is time.sleep else 30
    with pytest.raises(InputError, match=cause) as caught, error_context("a.pdf"):
        WorkerPool(1, repeatable=True).call(job_limits(seconds), *job)
    assert isinstance(caught.value, errors.TransientError) == is_transient
    assert describe_error(caught.value)[0] == status


def test_an_error_keeps_its_place_apart_from_its_reason():
    with pytest.raises(LimitError) as caught, error_context("a: b.gif"), error_context("frame 2"):
        raise LimitError("too large")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(error) == "a: b.gif: frame 2: too large"
        assert (error.where, error.reason) == ("a: b.gif", "frame 2: too large")
    assert (InputError("a: b").where, InputError("a: b").reason) == (None, "a: b")


@pytest.fixture(params=["a Path in sys.path", "a sitecustomize that prints"])
def unusual_python(request, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome!' * 10_000, flush=True)")
    entry = tmp_path if "Path" in request.param else str(tmp_path)
    monkeypatch.setattr(sys, "path", [entry, *sys.path])


def test_workers_start_in_an_unusual_python(unusual_python):
    assert WorkerPool(1).call(job_limits(), abs, -7) == 7


def test_ranks_start_in_an_unusual_python(unusual_python, monkeypatch, tmp_path):
    seen = tmp_path / "seen"
    program = (
        f"import pickle, sys; print(pickle.load(sys.stdin.buffer).rank, file=open('{seen}', 'w'))"
    )
    monkeypatch.setattr(launch, "COMMAND", ["-c", program])
    until(launch.LocalProcess(launch.Rendezvous(3, ("127.0.0.1", 0), b"")).has_ended)
    assert seen.read_text() == "3\n"


def test_workers_are_given_no_secrets(monkeypatch):
    monkeypatch.setenv("GLISK_CAMERA_PASSWORD", "hunter2")
    assert WorkerPool(1).call(job_limits(), os.getenv, "GLISK_CAMERA_PASSWORD") is None


def test_a_busy_worker_ends_with_its_parent():
    command = [sys.executable, "-m", "support.media.busy_parent"]
    with subprocess.Popen(command, cwd=TESTS, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.terminate()
    try:
        until(lambda: has_ended(worker))
    finally:
        if not has_ended(worker):
            os.kill(worker.pid, signal.SIGKILL)


def test_a_worker_keeps_to_its_memory_while_nobody_watches(tmp_path):
    small = job_limits(900, memory=50_000_000)
    with WorkerPool(1).stream(small, jobs.report_and_grow, tmp_path / "go") as items:
        worker = psutil.Process(next(items))
        (tmp_path / "go").touch()
        until(lambda: has_ended(worker))
        with pytest.raises(LimitError, match="50,000,000 bytes of memory"):
            next(items)
