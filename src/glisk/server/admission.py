"""Bounds what the server holds for requests that have not finished."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace

from glisk.api.dialect import Charge
from glisk.errors import BusyError
from glisk.media.limits import require_at_most

GET_BODY_BYTES = 1 << 16


@dataclass(frozen=True)
class ServerLimits:
    max_body_bytes: int = 2 << 30  # An hour of 720p video as base64 is about half of this.
    max_queued_requests: int = 256
    max_queued_bytes: int = 4 << 30


class Admission:
    """Counts queued requests and their bytes. Only a `Charge` may be called off the event loop."""

    def __init__(self, limits: ServerLimits) -> None:
        self.limits = limits
        self.requests = 0
        self.bytes = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def account(self) -> Iterator[Charge]:
        """Counts the bytes that a request is charged, until the block is left."""
        own = 0
        is_open = True
        limit = self.limits.max_queued_bytes

        def charge(count: int) -> None:
            nonlocal own
            with self._lock:
                if not is_open:  # A thread has outlived its request.
                    raise CancelledError
                require_at_most(own + count, limit, "bytes in one request (--max-queued-bytes)")
                if self.bytes + count > limit:
                    raise BusyError(
                        f"queued requests hold the limit of {limit:,} bytes (--max-queued-bytes)"
                    )
                own += count
                self.bytes += count

        try:
            yield charge
        finally:
            with self._lock:
                is_open = False
                self.bytes -= own

    def require_slot(self) -> None:
        if self.requests >= self.limits.max_queued_requests:
            raise BusyError(
                f"the queue holds its limit of {self.requests} requests (--max-queued-requests)"
            )

    @contextlib.contextmanager
    def slot(self) -> Iterator[None]:
        """Counts a request that has arrived whole. One that is slow to arrive takes no slot."""
        self.require_slot()
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1


class Admissions:
    """A server's queue, and a way past it for a GET, which asks no work of a model."""

    def __init__(self, limits: ServerLimits) -> None:
        self.queued = Admission(limits)
        self._unqueued = Admission(
            replace(limits, max_queued_requests=sys.maxsize, max_body_bytes=GET_BODY_BYTES)
        )

    def for_method(self, method: str) -> Admission:
        return self._unqueued if method == "GET" else self.queued
