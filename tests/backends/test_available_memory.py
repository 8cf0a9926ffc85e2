"""Where the usual count of free memory is too low. The systems' counters are stand-ins."""

import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from glisk.backends.cpu import machine
from glisk.backends.torch import ops

GIB = 1 << 30


@pytest.fixture
def host(monkeypatch):
    memory = SimpleNamespace(total=16 * GIB, wired=4 * GIB, available=3 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine, "_cgroups", lambda _: [])
    return memory


@pytest.mark.parametrize(("platform", "room"), [("linux", 3), ("darwin", 9)])
def test_macos_makes_room_in_memory_that_is_not_wired(host, monkeypatch, platform, room):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert machine.available_bytes() == room * GIB


@pytest.mark.parametrize(
    ("is_integrated", "available", "room"), [(0, 9, 2), (1, 9, 8), (1, 15, 12), (1, 2, 1)]
)
def test_a_gpu_that_shares_the_hosts_memory_can_have_the_page_cache(
    host, monkeypatch, is_integrated, available, room
):
    host.available = available * GIB
    card = SimpleNamespace(total_memory=host.total, is_integrated=is_integrated)
    for name, result in {
        "get_device_properties": card,
        "get_device_name": "GB10",
        "mem_get_info": (2 * GIB, host.total),
        "memory_reserved": 0,
        "empty_cache": None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    placed = {"device": torch.device("cuda:0"), "staging": None, "dtype": torch.float32}
    monkeypatch.setattr(ops.TorchLayers, "__init__", lambda own, *_: vars(own).update(placed))
    monkeypatch.setattr(ops.TorchOps, "empty", lambda *_: None)
    assert ops.TorchOps("cuda:0", "float32", "plain", 0.75).memory.available_bytes() == room * GIB
