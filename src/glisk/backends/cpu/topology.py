"""Which of this process's processors are whole cores, fast ones, and near each other."""

import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import psutil

DEVICES = Path("/sys/devices")
MIN_CAPACITY = 0.6  # An Arm core with less of the best one's capacity is an efficiency core.


class Cores(NamedTuple):
    physical: int
    cpus: list[int]  # Their logical processors, or none if no thread needs to be kept to them.


def physical_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if sys.platform != "linux":
        return psutil.cpu_count(logical=False) or 1
    return _count_cores(os.sched_getaffinity(0))


def decoding_cores() -> Cores:
    """Returns the performance cores of one socket. A step that is bound by memory gains nothing
    from the others, and waits for the slowest of its threads hundreds of times.
    """
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        count = subprocess.run(command, capture_output=True, text=True).stdout
        return Cores(int(count or physical_cores()), [])
    allowed = os.sched_getaffinity(0)
    fast = _performance_cpus(allowed) or allowed
    own = _socket(psutil.Process().cpu_num())  # So that processes spread over the sockets.
    near = {cpu for cpu in fast if _socket(cpu) == own} or fast
    return Cores(_count_cores(near), [] if near == allowed else sorted(near))


def _performance_cpus(cpus: set[int]) -> set[int]:
    capacities = {cpu: int(_attribute(cpu, "cpu_capacity") or 1) for cpu in cpus}
    least = MIN_CAPACITY * max(capacities.values())
    atoms = _cpu_list(system_text(DEVICES / "cpu_atom/cpus"))  # Intel's efficiency cores.
    return {cpu for cpu in cpus - atoms if capacities[cpu] >= least}


def _count_cores(cpus: Collection[int]) -> int:
    return len({_attribute(cpu, "topology/thread_siblings_list") or str(cpu) for cpu in cpus})


def _socket(cpu: int) -> str:
    return _attribute(cpu, "topology/physical_package_id")


def _cpu_list(text: str) -> set[int]:
    """Parses a list such as 0-3,8."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _attribute(cpu: int, name: str) -> str:
    return system_text(DEVICES / f"system/cpu/cpu{cpu}" / name)


def system_text(path: Path) -> str:
    """Returns a file of /sys or /proc, or nothing if this system has none."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
