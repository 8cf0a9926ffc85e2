"""Stops work on another thread once nobody wants its result."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Interrupt: TypeAlias = Callable[[], None]  # Raises if the result is no longer wanted.

POLL_SECONDS = 0.05


def never_interrupt() -> None:
    """The `Interrupt` of work that is always wanted."""


@contextlib.contextmanager
def interrupt_scope(outer: Interrupt = never_interrupt) -> Iterator[Interrupt]:
    """Yields an `Interrupt` that raises once the block has been left, or `outer` does."""
    left = threading.Event()

    def interrupt() -> None:
        outer()
        if left.is_set():
            raise CancelledError

    try:
        yield interrupt
    finally:
        left.set()


def result_of(future: Future[Result], interrupt: Interrupt) -> Result:
    """Waits for a result, unless it is interrupted first."""
    while not wait([future], POLL_SECONDS).done:
        interrupt()
    return future.result()


def result_or_cancel(future: Future[Result], interrupt: Interrupt) -> Result:
    """Waits for a result, and cancels its work if it is interrupted first."""
    try:
        return result_of(future, interrupt)
    finally:
        future.cancel()


def pause(seconds: float, interrupt: Interrupt) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        interrupt()
        time.sleep(POLL_SECONDS)
