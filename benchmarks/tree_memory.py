"""The peak resident memory of a process and its workers together."""

import contextlib
import threading
from types import SimpleNamespace

import psutil

SAMPLE_SECONDS = 0.003


def resident_bytes(process):
    total = 0
    members = []
    with contextlib.suppress(psutil.Error):  # It may have ended.
        members = [process, *process.children(recursive=True)]
    for member in members:
        with contextlib.suppress(psutil.Error):
            total += member.memory_info().rss
    return total


@contextlib.contextmanager
def watching(pid, sample_seconds=SAMPLE_SECONDS):
    """Gives an object whose `before` and `peak` are in bytes once the block has ended."""
    process = psutil.Process(pid)
    seen = SimpleNamespace(before=resident_bytes(process), peak=0)
    ended = threading.Event()

    def sample():
        while not ended.wait(sample_seconds):
            seen.peak = max(seen.peak, resident_bytes(process))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield seen
    finally:
        ended.set()
        thread.join()
        seen.peak = max(seen.peak, resident_bytes(process))
