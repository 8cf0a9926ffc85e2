"""What this process may use: cores, memory and instruction sets."""

import functools
import logging
import math
import os
from pathlib import Path

import psutil

from glisk.backends.cpu import _kernels
from glisk.errors import InputError

log = logging.getLogger(__name__)
CGROUP = Path("/sys/fs/cgroup")
WORKING_BYTES = 128 << 20  # Activations and pictures.


def _numbers(*names: str) -> list[int]:
    """The contents of the first of these cgroup files to exist. Empty if it sets no limit."""
    for name in names:
        try:
            return [int(word) for word in (CGROUP / name).read_text().split()]
        except ValueError:
            break
        except OSError:
            continue
    return []


def default_threads() -> int:
    """One per physical core that affinity and the cgroup's quota allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)
    quota = _numbers("cpu.max", "cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    if len(quota) >= 2 and quota[0] > 0:
        threads = min(threads, math.ceil(quota[0] / quota[1]))
    return threads


def available_bytes() -> int:
    free = psutil.virtual_memory().available
    limits = _numbers("memory.max", "memory/memory.limit_in_bytes")
    if hasattr(psutil, "RLIMIT_AS"):
        limits += [limit for limit in psutil.Process().rlimit(psutil.RLIMIT_AS)[:1] if limit > 0]
    used = psutil.Process().memory_info().rss
    return max(0, min([free, *(limit - used for limit in limits)]))


@functools.cache
def _works(name: str) -> bool:
    fault = name != "portable" and _kernels.self_check(name, 3)
    if fault:
        log.warning("Not using the %s kernels: %s. Please report this.", name, fault)
    return not fault


def kernel_set() -> str:
    """The set named by GLISK_KERNELS, or else the fastest that passes its self-check."""
    runnable = _kernels.runnable_sets()
    forced = os.environ.get("GLISK_KERNELS")
    if not forced:
        return next(name for name in runnable if _works(name))
    if forced not in runnable:
        raise InputError(f"GLISK_KERNELS is {forced!r}; this processor runs {', '.join(runnable)}")
    if not _works(forced):
        raise InputError(f"GLISK_KERNELS is {forced!r}, which fails its self-check here")
    return forced
