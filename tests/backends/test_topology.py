"""Which cores decode, on machines that the tests make up."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support.server.serving import until

from glisk.backends.cpu import topology
from glisk.backends.cpu.ops import CpuOps
from glisk.backends.cpu.topology import Cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /sys")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """machine(cpus) lays out /sys. Each processor is its socket, its siblings and its capacity."""

    def make(cpus, *, atoms=None, allowed=None, current=0):
        for number, (socket, siblings, capacity) in enumerate(cpus):
            folder = tmp_path / f"system/cpu/cpu{number}"
            (folder / "topology").mkdir(parents=True)
            (folder / "topology/physical_package_id").write_text(f"{socket}\n")
            (folder / "topology/thread_siblings_list").write_text(f"{siblings}\n")
            if capacity:
                (folder / "cpu_capacity").write_text(f"{capacity}\n")
        if atoms:
            (tmp_path / "cpu_atom").mkdir()
            (tmp_path / "cpu_atom/cpus").write_text(f"{atoms}\n")
        monkeypatch.setattr(topology, "DEVICES", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(len(cpus))))
        monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(cpu_num=lambda: current))

    return make


HYBRID = [(0, siblings, None) for siblings in ("0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7")]


def test_equal_cores_of_one_socket_all_decode_and_are_not_pinned(machine):
    machine(HYBRID[:4])
    assert (topology.physical_cores(), topology.decoding_cores()) == (2, Cores(2, []))


def test_sibling_threads_of_a_cpuset_are_one_core(machine):
    machine(HYBRID, allowed={2, 3})
    assert topology.physical_cores() == 1


def test_efficiency_cores_only_prefill(machine):
    machine(HYBRID, atoms="4-6,7", current=5)
    assert (topology.physical_cores(), topology.decoding_cores()) == (6, Cores(2, [0, 1, 2, 3]))


def test_efficiency_cores_decode_if_there_are_no_others(machine):
    machine(HYBRID, atoms="4-7", allowed={4, 5}, current=4)
    assert topology.decoding_cores() == Cores(2, [])


def test_little_arm_cores_only_prefill(machine):
    machine([(0, cpu, capacity) for cpu, capacity in enumerate([400, 400, 870, 1024])])
    assert topology.decoding_cores() == Cores(2, [2, 3])


def test_the_socket_that_the_process_is_on_decodes(machine):
    machine([(cpu // 3, cpu, 1024) for cpu in range(6)], current=4)
    assert (topology.physical_cores(), topology.decoding_cores()) == (6, Cores(3, [3, 4, 5]))


def test_decoders_are_kept_to_their_cores_and_the_caller_is_set_free_again(monkeypatch):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(topology, "decoding_cores", lambda: Cores(2, [min(allowed)]))
    earlier = {thread.id for thread in psutil.Process().threads()}
    ops = CpuOps("int8", 5)
    workers = {thread.id for thread in psutil.Process().threads()} - earlier

    def double(x):
        ops.scale(x, 2)
        return x

    def confined():
        return sum(os.sched_getaffinity(worker) == {min(allowed)} for worker in workers)

    assert (ops.run_replayable(double, np.ones((4, 4096), np.float32)) == 2).all()
    assert ops.decode_threads == 2 and os.sched_getaffinity(0) == allowed
    until(lambda: confined() == (1 if len(allowed) > 1 else 4))
