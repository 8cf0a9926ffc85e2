"""Keeps a bounded amount of work in flight, and takes it in the order in which it began."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import Protocol, TypeVar


class Cancellable(Protocol):
    def cancel(self) -> object: ...


Handle = TypeVar("Handle", bound=Cancellable)
Result = TypeVar("Result")


def in_order(handles: Iterable[Handle], depth: int) -> Generator[Handle, None, None]:
    """Yields the oldest handle whenever `depth` are in flight, and then the rest.

    `handles` is lazy: taking one starts its work. The caller waits for each that it is given.
    Closing the generator cancels those in flight, including the one that was last given.
    """
    started: deque[Handle] = deque()
    try:
        for handle in handles:
            started.append(handle)
            if len(started) >= depth:
                yield started[0]
                started.popleft()
        while started:
            yield started[0]
            started.popleft()
    finally:
        for handle in started:
            handle.cancel()


def results_in_order(
    started: Iterable[Future[Result]], depth: int
) -> Generator[Result, None, None]:
    """Yields the results of futures that `in_order` keeps in flight."""
    with contextlib.closing(in_order(started, depth)) as futures:
        for future in futures:
            yield future.result()
