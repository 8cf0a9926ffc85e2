"""Stops work on another thread once nobody wants its result."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, wait
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Interrupt: TypeAlias = Callable[[], None]  # Raises if the result is no longer wanted.

POLL_SECONDS = 0.05


def never() -> None:
    """The `Interrupt` of work that is always wanted."""


@contextlib.contextmanager
def abandonable() -> Iterator[Interrupt]:
    """Yields an `Interrupt` that raises once the block has been left."""
    left = threading.Event()

    def interrupt() -> None:
        if left.is_set():
            raise CancelledError

    try:
        yield interrupt
    finally:
        left.set()


def run_on(threads: Executor, work: Callable[[Interrupt], Result], interrupt: Interrupt) -> Result:
    """Waits for `work` on one of the threads. It is interrupted as soon as this stops waiting, for
    whatever reason, Ctrl-C included.
    """
    with abandonable() as abandoned:
        future = threads.submit(work, abandoned)
        while not wait([future], POLL_SECONDS).done:
            interrupt()
        return future.result()
