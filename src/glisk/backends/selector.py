"""Chooses a back end. torch is imported only if it is going to be used."""

import ctypes
import importlib.util
import logging
import os
import re
from pathlib import Path
from typing import cast

from glisk.backends.cpu.ops import CpuOps
from glisk.backends.names import HALF_DTYPES, INTEGER_DTYPES, gpu_index, is_gpu
from glisk.backends.ops import Backend
from glisk.errors import InputError
from glisk.utils.extras import install_command

log = logging.getLogger(__name__)

AMD_DRIVER = Path("/dev/kfd")
# Those with matrix instructions for bfloat16: Instinct since the MI200, and Radeon since RDNA 3.
AMD_ARCHITECTURES = re.compile(r"gfx(90a|9[45].|1[12]..)")


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return AMD_DRIVER.exists()
    return True


def _architecture(index: int) -> str:
    """Returns a name such as sm_90 or gfx942."""
    import torch

    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return str(card.gcnArchName).partition(":")[0]  # Features follow, as in gfx942:xnack-.
    return f"sm_{card.major}{card.minor}"


def cuda_unavailable_reason(index: int | None = None) -> str | None:
    """Returns the reason why a GPU, by default the current one, cannot be used, or else None."""
    if not _has_driver():
        return "there is no NVIDIA driver, nor AMD's"
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        return (
            f"PyTorch or Triton is missing; run {install_command('cuda')}, "
            "or for an AMD GPU, install ROCm's builds of both"
        )
    import torch

    if not torch.cuda.is_available():
        needs_rocm = AMD_DRIVER.exists() and not torch.version.hip
        return "PyTorch finds no GPU" + ("; AMD's need its ROCm build" if needs_rocm else "")
    count = torch.cuda.device_count()
    if index is not None and index >= count:
        return f"PyTorch finds {count} GPU{'s' * (count > 1)}, numbered from 0"
    architecture = _architecture(torch.cuda.current_device() if index is None else index)
    if torch.version.hip:
        if not AMD_ARCHITECTURES.fullmatch(architecture):
            return f"the GPU is a {architecture}, older than the MI200 and RDNA 3"
    elif int(architecture.removeprefix("sm_")) < 80:
        return "the GPU is older than Ampere (compute capability 8.0)"
    return None


def gpu_descriptions() -> list[str]:
    """Describes each GPU. Call it only if PyTorch finds one."""
    import torch

    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        f"{card.name}, {_architecture(index)}, {card.total_memory / 2**30:.0f} GiB, {runtime}"
        for index, card in enumerate(cards)
    ]


def resolve_device(device: str, dtype: str) -> str:
    if device != "auto":
        return device
    if dtype in INTEGER_DTYPES or not _has_driver():
        return "cpu"
    if reason := cuda_unavailable_reason():
        log.info("Running on the CPU: %s.", reason)
        return "cpu"
    return "cuda"


def create_backend(
    device: str,
    dtype: str,
    threads: int | None,
    utilization: float,
    eager: bool,
    decode_threads: int | None = None,
) -> Backend:
    device = resolve_device(device, dtype)
    # The casts hold because a back end is given only its own tensors and handles.
    if device != "cpu":
        return cast(Backend, _torch_backend(device, dtype, threads, utilization, eager))
    if dtype in HALF_DTYPES:
        log.warning("A CPU has no %s path: using dtype auto, which has 8-bit weights.", dtype)
        dtype = "auto"
    return cast(Backend, CpuOps(dtype, threads, decode_threads=decode_threads))


def _torch_backend(
    device: str, dtype: str, threads: int | None, utilization: float, eager: bool
) -> object:
    if dtype in INTEGER_DTYPES:
        raise InputError(f"dtype {dtype} is for device cpu; {device} has bfloat16 and float16")
    gpu = is_gpu(device)
    if gpu and (reason := cuda_unavailable_reason(gpu_index(device))):
        raise InputError(f"device {device} cannot be used: {reason}")
    if not importlib.util.find_spec("torch"):
        raise InputError(f"device {device} needs PyTorch, an extra: {install_command('cuda')}")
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
    if device == "cuda":  # Without an index, it would mean another GPU on another thread.
        device = f"cuda:{torch.cuda.current_device()}"
    return TorchOps(device if gpu else "cpu", dtype, kernels, utilization, eager)
