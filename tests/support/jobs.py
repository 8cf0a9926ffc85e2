"""Jobs for worker processes."""

import errno
import os
import signal
import time
from pathlib import Path


def count_and_die_once(marker):
    """Yields 0 to 3. The first worker to reach 2 is killed."""
    for number in range(4):
        if number == 2 and not Path(marker).exists():
            Path(marker).touch()
            signal.raise_signal(signal.SIGKILL)
        yield number


def report_and_sleep():
    yield os.getpid()
    time.sleep(1000)


def report_and_grow(marker):
    """Takes 100 MB once the marker exists."""
    yield os.getpid()
    while not Path(marker).exists():
        time.sleep(0.01)
    held = b"x" * 100_000_000
    time.sleep(1000)
    yield held


def fail_to_read():
    raise OSError(errno.EIO, "Input/output error")
