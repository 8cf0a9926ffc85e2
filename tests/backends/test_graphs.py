"""Recording and replaying steps, and the copies that feed them. CUDA's side is a stand-in."""

import contextlib
import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from glisk.backends.torch import capture, graphs, memory
from glisk.backends.torch.graphs import GraphRunner
from glisk.backends.torch.handles import TorchStatePlan
from glisk.backends.torch.staging import Staging


class Steps:
    """Its work doubles x, and adds the first entry of a table."""

    def __init__(self, failing_rows=None):
        self.staging = Staging(torch.device("cpu"))
        self.failing_rows = failing_rows
        self.captures, self.inputs = [], []
        self.graphs = GraphRunner(lambda: self.capture)

    def capture(self, step):
        self.captures.append(len(step()))
        if self.captures[-1] == self.failing_rows:
            raise RuntimeError("operation not permitted when stream is capturing")
        return step

    def work(self, x, plan):
        self.inputs.append(x)
        return 2 * x + plan.runs.device[0]

    def run(self, count, entries=3):
        """Checks a step's result. Returns the rows that it ran on."""
        x = torch.arange(1.0, count + 1)[:, None]
        result = self.graphs.run(
            self.work, [x, TorchStatePlan(self.staging.add([count] * entries))]
        )
        assert torch.equal(result, 2 * x + count)
        assert not self.inputs[-1][count:].any()
        return len(self.inputs[-1])


def test_smaller_graphs_share_the_largest_ones_buffers():
    steps = Steps()
    assert [steps.run(count) for count in (1000, 20, 3, 700, 1000, 17)] == [
        1024,
        24,
        4,
        768,
        1024,
        24,
    ]
    assert steps.captures == [1024, 24, 4, 768]
    assert len({x.data_ptr() for x in steps.inputs}) == 1


def test_a_larger_step_leaves_the_earlier_graphs_right():
    steps = Steps()
    assert [steps.run(count) for count in (2, 7, 2, 3)] == [2, 8, 2, 4]
    assert steps.captures == [2, 8, 4]


def test_tables_past_their_buffer_run_without_a_graph(monkeypatch):
    monkeypatch.setattr(graphs, "TABLE_ENTRIES", 8)
    steps = Steps()
    assert [steps.run(3, entries) for entries in (1, 8, 9, 8)] == [4, 4, 3, 4]
    assert steps.captures == [4]


def test_a_failed_capture_warns_once_and_fails_no_step(caplog):
    steps = Steps(failing_rows=4)
    assert [steps.run(count) for count in (7, 3, 3, 7, 1)] == [8, 3, 3, 7, 1]
    assert steps.captures == [8, 4]
    assert caplog.text.count("without CUDA graphs") == 1
    assert "not permitted" in caplog.text


def test_another_ranks_failure_ends_this_ones_graphs_too():
    steps = Steps()
    steps.graphs.on_all_ranks = lambda _: False
    assert [steps.run(count) for count in (3, 7)] == [3, 7]
    assert steps.captures == [4]


class FakeCuda:
    """Notes the calls to torch.cuda, and on which stream each is made."""

    def __init__(self, monkeypatch):
        self.calls, self.current, self.is_invalid = [], "default", False
        side = SimpleNamespace(device=torch.device("cuda:1"))
        side.wait_stream, side.synchronize = self.noting("wait"), self.noting("synchronize")
        graph = SimpleNamespace(replay=self.noting("replay"), capture_end=self.end)
        graph.capture_begin = self.noting("begin")
        for name, function in {
            "Stream": lambda: side,
            "CUDAGraph": lambda: graph,
            "stream": self.stream,
            "graph_pool_handle": lambda: (0, 1),
            "current_stream": lambda: self.current,
            "empty_cache": self.noting("empty"),
            "synchronize": self.noting("wait for the whole GPU"),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)
        release = self.noting("release")
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", release, raising=False)

    def noting(self, name):
        return lambda *_, **__: self.calls.append(f"{name} on {self.current}")

    def end(self):
        self.noting("end")()
        if self.is_invalid:
            raise RuntimeError("the capture was invalidated")

    @contextlib.contextmanager
    def stream(self, _):
        self.current = "its own"
        try:
            yield
        finally:
            self.current = "default"


def is_free_for_other_threads(lock):
    def try_it():
        answers.append(lock.acquire(blocking=False))
        if answers[0]:
            lock.release()

    answers = []
    thread = threading.Thread(target=try_it)
    thread.start()
    thread.join()
    return answers[0]


def test_a_capture_is_alone_on_its_own_stream(monkeypatch):
    cuda, conditions = FakeCuda(monkeypatch), []

    def work():
        cuda.noting("work")()
        conditions.append((gc.isenabled(), is_free_for_other_threads(capture._CAPTURING)))

    capture.CudaCapture()(work)()
    own = [f"{name} on its own" for name in "work synchronize empty begin work end".split()]
    assert cuda.calls == ["wait on default", *own, "replay on default"]
    assert conditions == [(True, True), (False, False)]
    assert gc.isenabled()


def test_a_broken_capture_leaves_nothing_behind(monkeypatch):
    cuda = FakeCuda(monkeypatch)
    cuda.is_invalid = True
    with pytest.raises(RuntimeError, match="invalidated"):
        capture.CudaCapture()(lambda: None)
    assert cuda.calls[-2:] == ["end on its own", "release on its own"]
    assert cuda.current == "default"
    assert gc.isenabled() and is_free_for_other_threads(capture._CAPTURING)


def test_the_graphs_memory_is_kept_from_the_cache(monkeypatch):
    held = {"weights": 9000}
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: sum(held.values()))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 9700)
    card = memory.GpuMemory(torch.device("cpu"), 0.9)
    working = card.working_bytes(lambda: held.update(graphs=50), lambda: held.pop("graphs"))
    assert working == 700 + 50 + memory.RESERVE_BYTES


def test_a_failed_copy_is_not_sent_again_with_others(monkeypatch):
    def limited(size, **options):
        if size > 1000:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return empty(size, **options)

    empty, staging = torch.empty, Staging(torch.device("cpu"))
    monkeypatch.setattr(torch, "empty", limited)
    paused, large = staging.add([1, 2]), staging.add(np.zeros(1000))
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            _ = large.device
    assert staging.add([3]).device.tolist() == [3]
    assert paused.device.tolist() == [1, 2]
