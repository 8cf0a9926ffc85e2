"""Which GPU is chosen, and why one is refused. What torch says of the cards is a stand-in."""

from types import SimpleNamespace

import pytest
import torch

from glisk import InputError
from glisk.backends import selector
from glisk.backends.names import DEVICES
from glisk.cli.commands import info
from glisk.config.settings import Settings

pytest.importorskip("triton")


def card(name, major, amd_name=""):
    return SimpleNamespace(
        name=name, major=major, minor=0, gcnArchName=amd_name, total_memory=80 << 30
    )


H100, V100 = card("H100", 9), card("V100", 7)
MI300, MI50 = card("MI300X", 9, "gfx942:sramecc+:xnack-"), card("MI50", 9, "gfx906")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """After machine(cards), `choose` returns the device that it would give the back end."""

    def no_library(name):
        raise OSError(name)

    def install(cards, current=0, hip=None, amd=False):
        if amd:
            monkeypatch.setattr(selector, "ctypes", SimpleNamespace(CDLL=no_library))
            monkeypatch.setattr(selector, "AMD_DRIVER", tmp_path)
        else:
            monkeypatch.setattr(selector, "_has_driver", lambda: True)
        monkeypatch.setattr("glisk.backends.torch.ops.TorchOps", lambda device, *_: device)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)

    return install


def choose(device):
    return selector.create_backend(device, "auto", None, 0.9, False)


def test_the_back_end_always_gets_an_index(machine):
    machine([V100, H100, H100], current=1)
    assert [choose(name) for name in ("auto", "cuda", "cuda:2")] == ["cuda:1", "cuda:1", "cuda:2"]
    with pytest.raises(InputError, match=r"cuda:0 cannot be used: .* older than Ampere"):
        choose("cuda:0")
    with pytest.raises(InputError, match="cuda:3 cannot be used: PyTorch finds 3 GPUs"):
        choose("cuda:3")


def test_the_names_of_devices():
    assert list(DEVICES) == ["auto", "cpu", "cuda", "torch-cpu"]
    assert Settings(device="cuda:12").device == "cuda:12"
    for name in ("cuda:", "cuda:-1", "cuda:01", "cuda:1 ", "cpu:0", 0, ["cuda"]):
        with pytest.raises(InputError, match="device"):
            Settings(device=name)


def test_an_amd_gpu(machine, capsys):
    machine([MI300, MI50], hip="7.1", amd=True)
    assert choose("auto") == "cuda:0"
    with pytest.raises(InputError, match="gfx906, older than the MI200"):
        choose("cuda:1")
    info.run(None)
    assert "cuda: usable\ncuda:0: MI300X, gfx942, 80 GiB, ROCm 7.1\n" in capsys.readouterr().out


def test_an_amd_gpu_with_nvidias_torch(machine):
    machine([], amd=True)
    assert selector.resolve_device("auto", "auto") == "cpu"
    with pytest.raises(InputError, match="ROCm build"):
        choose("cuda")
