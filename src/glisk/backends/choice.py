"""Chooses a back end. torch is imported only if it is going to be used."""

import ctypes
import importlib.util
import logging
import os
from typing import cast

from glisk.backends.cpu.ops import CpuOps
from glisk.backends.names import HALF_DTYPES, INTEGER_DTYPES
from glisk.backends.ops import Backend
from glisk.errors import InputError

log = logging.getLogger(__name__)

INSTALL = "install Glisk with its cuda extra"


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def cuda_obstacle() -> str | None:
    """Returns the reason why CUDA cannot be used, or None if it can."""
    if not _has_driver():
        return "there is no NVIDIA driver"
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        return f"PyTorch or Triton is missing; {INSTALL}"
    import torch

    if not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return "the GPU is older than Ampere (compute capability 8.0)"
    return None


def resolve_device(device: str, dtype: str) -> str:
    if device != "auto":
        return device
    if dtype in INTEGER_DTYPES or not _has_driver():
        return "cpu"
    if obstacle := cuda_obstacle():
        log.info("Running on the CPU: %s.", obstacle)
        return "cpu"
    return "cuda"


def choose(
    device: str, dtype: str, threads: int | None, utilization: float, eager: bool
) -> Backend:
    device = resolve_device(device, dtype)
    if device == "cpu":
        backend = _cpu_backend(dtype, threads)
    else:
        backend = _torch_backend(device, dtype, threads, utilization, eager)
    # A back end's methods take only its own tensors and handles, which are all that it is given.
    return cast(Backend, backend)


def _cpu_backend(dtype: str, threads: int | None) -> object:
    if dtype in HALF_DTYPES:
        log.warning("A CPU has no %s path: using dtype auto, which has 8-bit weights.", dtype)
        dtype = "auto"
    return CpuOps(dtype, threads)


def _torch_backend(
    device: str, dtype: str, threads: int | None, utilization: float, eager: bool
) -> object:
    if dtype in INTEGER_DTYPES:
        raise InputError(f"dtype {dtype} is for device cpu; {device} has bfloat16 and float16")
    gpu = device == "cuda"
    if gpu and (obstacle := cuda_obstacle()):
        raise InputError(f"device cuda cannot be used: {obstacle}")
    if not importlib.util.find_spec("torch"):
        raise InputError(f"device {device} needs PyTorch; {INSTALL}")
    kernels = os.environ.get("GLISK_KERNELS") or ("triton" if gpu else "plain")
    if kernels not in ("triton", "plain"):
        raise InputError(f"GLISK_KERNELS is {kernels!r}; device {device} has triton and plain")
    if kernels == "triton" and not gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("the Triton kernels run on a CPU only with TRITON_INTERPRET=1")

    import torch

    from glisk.backends.torch.ops import TorchOps

    if threads:
        torch.set_num_threads(threads)
    dtype = {"auto": "bfloat16" if gpu else "float32", "half": "float16"}.get(dtype, dtype)
    return TorchOps("cuda" if gpu else "cpu", dtype, kernels, utilization, eager)
