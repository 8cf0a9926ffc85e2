"""What this process may use: cores, memory and instruction sets."""

import functools
import logging
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from glisk.backends.cpu import _kernels, topology
from glisk.errors import InputError

log = logging.getLogger(__name__)

CGROUP = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
SELF_CHECK_ROUNDS = 3
WORKING_BYTES = 128 << 20  # Activations and images.
MACOS_UNWIRED_SHARE = 0.75  # The rest is left to other programs. It is reasoned, not measured.
# For cgroup versions 2 and 1: the files of the limit and of the usage, and the prefix of the lines
# in memory.stat that count the groups below as well.
MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def default_threads() -> int:
    """Returns the number of physical cores, limited by affinity and the cgroups' quotas."""
    threads = topology.physical_cores()
    for group in _cgroups("cpu"):
        quota_and_period = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota_and_period) == 2 and quota_and_period[0] > 0:
            quota, period = quota_and_period
            threads = min(threads, math.ceil(quota / period))
    return threads


def available_bytes() -> int:
    """Returns the free memory within the machine's, cgroups' and address space's limits."""
    free = [_machine_free_bytes()]
    for group in _cgroups("memory"):
        free += _cgroup_free_bytes(group)
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit > 0:
            free.append(limit - process.memory_info().rss)
    return max(0, min(free))


def _machine_free_bytes() -> int:
    """Returns what the system has free, or would free on demand.

    macOS counts as available only free and inactive pages, and keeps few of those. It makes room by
    dropping cached files and compressing whatever is not wired.
    """
    memory = psutil.virtual_memory()
    if sys.platform == "darwin":
        return max(memory.available, int((memory.total - memory.wired) * MACOS_UNWIRED_SHARE))
    return memory.available


def _cgroup_free_bytes(group: Path) -> Iterator[int]:
    """Yields the group's limit, if it has one, less what all of its processes use. Cached files do
    not count as used, because the kernel drops them to make room.
    """
    for limit_name, usage_name, prefix in MEMORY_FILES:
        for limit in _numbers(group / limit_name):
            words = _words(group / "memory.stat")
            stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = stats.get(f"{prefix}inactive_file", 0) + stats.get(f"{prefix}active_file", 0)
            yield limit - (sum(_numbers(group / usage_name)) - cached)


def _cgroups(controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and of those above it, whose limits all hold."""
    folders = [CGROUP, CGROUP / controller]
    for line in _words(OWN_CGROUPS):
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        root = CGROUP / controller if controllers else CGROUP  # Version 2 names no controllers.
        own = Path(name.lstrip("/"))
        folders += [root / path for path in (own, *own.parents)]
    return folders


def _words(path: Path) -> list[str]:
    return topology.system_text(path).split()


def _numbers(path: Path) -> list[int]:
    """Returns a cgroup file's numbers, or none if it is missing or sets no limit."""
    words = _words(path)
    return [] if "max" in words else [int(word) for word in words]


@functools.cache
def _works(name: str) -> bool:
    if name == "portable":
        return True
    fault = _kernels.self_check(name, SELF_CHECK_ROUNDS)
    if fault:
        log.warning("Not using the %s kernels: %s. Please report this.", name, fault)
    return not fault


def kernel_set() -> str:
    """Returns the set named by GLISK_KERNELS, or else the fastest that passes its self-check."""
    runnable = _kernels.runnable_sets()
    forced = os.environ.get("GLISK_KERNELS")
    if not forced:
        return next(name for name in runnable if _works(name))
    if forced not in runnable:
        raise InputError(f"GLISK_KERNELS is {forced!r}; this processor runs {', '.join(runnable)}")
    if not _works(forced):
        raise InputError(f"GLISK_KERNELS is {forced!r}, which fails its self-check here")
    return forced
