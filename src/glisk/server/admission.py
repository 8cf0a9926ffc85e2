"""Bounds what the server holds for requests that have not finished."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from glisk.errors import BusyError
from glisk.media.limits import require_at_most

Charge: TypeAlias = Callable[
    [int], None
]  # Counts bytes that a request is about to hold, or raises.


@dataclass(frozen=True)
class ServerLimits:
    max_body_bytes: int = 2 << 30  # An hour of 720p video as base64 is about half of this.
    max_queued_requests: int = 256
    max_queued_bytes: int = 4 << 30


class Admission:
    """For the event loop's thread only."""

    def __init__(self, limits: ServerLimits) -> None:
        self.limits = limits
        self.requests = 0
        self.bytes = 0

    @contextlib.contextmanager
    def admitted(self) -> Iterator[Charge]:
        """Counts a request, and the bytes that it is charged, until the block is left."""
        own = 0
        most = self.limits.max_queued_bytes

        def charge(count: int) -> None:
            nonlocal own
            require_at_most(own + count, most, "bytes in one request (--max-queued-bytes)")
            if self.bytes + count > most:
                raise BusyError(
                    f"queued requests hold the limit of {most:,} bytes (--max-queued-bytes)"
                )
            own += count
            self.bytes += count

        if self.requests >= self.limits.max_queued_requests:
            raise BusyError(
                f"the queue holds its limit of {self.requests} requests (--max-queued-requests)"
            )
        self.requests += 1
        try:
            yield charge
        finally:
            self.requests -= 1
            self.bytes -= own
