"""Bounds the memory of decoded media, and decodes again what it could not keep."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeAlias

from glisk.media.limits import require_at_most
from glisk.prompt.prompt import PieceData
from glisk.utils.interrupts import POLL_SECONDS, Interrupt

Decoded: TypeAlias = Future[Sequence[PieceData]]

MAX_HELD_BYTES = 256 << 20  # Decoding a file again costs a fiftieth of encoding it.


@dataclass(eq=False)
class Reservation:
    size: int


class DataBudget:
    """A limit of `size` bytes on files that are being decoded and on data kept for the encoders.

    Kept data has at most MAX_HELD_BYTES of them, unless one source alone is larger, and gives way.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.reserved_bytes = 0
        self.lock = threading.Condition()  # The threads of requests and of tiers come here too.
        self.holders: weakref.WeakSet[LazyData] = weakref.WeakSet()
        self.clock = itertools.count(1)
        self._waiting: list[Reservation] = []

    @property
    def held_bytes(self) -> int:
        with self.lock:
            return sum(source.size for source in self.holders)

    @contextlib.contextmanager
    def reserved(self, size: int, interrupt: Interrupt) -> Iterator[None]:
        """Waits for room, which goes to the earliest that fits. It is taken during the block."""
        require_at_most(size, self.size, "bytes to decode it (--media-limits.pixel_bytes)")
        with self.lock:
            self._await_turn(Reservation(size), interrupt)
            self.reserved_bytes += size
            self._drop_excess()
        try:
            yield
        finally:
            with self.lock:
                self.reserved_bytes -= size
                self.lock.notify_all()

    def _await_turn(self, reservation: Reservation, interrupt: Interrupt) -> None:
        self._waiting.append(reservation)
        try:
            while self._earliest_that_fits() is not reservation:
                self.lock.wait(POLL_SECONDS)
                interrupt()
        finally:
            self._waiting.remove(reservation)
            self.lock.notify_all()

    def _earliest_that_fits(self) -> Reservation | None:
        room = self.size - self.reserved_bytes
        return next((waiting for waiting in self._waiting if waiting.size <= room), None)

    def _drop_excess(self) -> None:
        """Drops kept data until the rest fits, counting decodes by their reservations."""
        decoded = [source for source in self.holders if source.is_decoded]
        decoded.sort(key=lambda source: -source.priority)
        excess = sum(source.size for source in decoded) + self.reserved_bytes - self.size
        while excess > 0:
            excess -= decoded[-1].size
            decoded.pop().release()


class LazyData:
    """The `PieceSource` of one item, whose pieces' data takes `size` bytes."""

    def __init__(self, budget: DataBudget, size: int, decode: Callable[[], Decoded]) -> None:
        self.size = size
        self._budget = budget
        self._decode = decode
        self._data: Decoded | None = None
        # The lowest is dropped first: the newest that was never asked for, since its turn comes
        # last, and then the one that was asked for longest ago.
        self.priority = -next(budget.clock)

    @property
    def is_decoded(self) -> bool:
        return self._data is not None and self._data.done()

    def offer(self, data: Sequence[PieceData]) -> None:
        """Keeps data that has just been decoded, if there is room for it."""
        decoded: Decoded = Future()
        decoded.set_result(data)
        with self._budget.lock:
            if self._fits():
                self._hold(decoded)

    def request(self) -> Decoded:
        with self._budget.lock:
            self.priority = next(self._budget.clock)
            if self._data is not None:
                return self._data
            others = sorted(self._budget.holders, key=lambda other: -other.priority)
            while others and not self._fits():
                others.pop().release()
            return self._hold(self._decode())

    def request_if_room(self) -> Decoded | None:
        with self._budget.lock:
            if self._data is None and self._fits():
                self._hold(self._decode())
            return self._data

    def release(self) -> None:
        with self._budget.lock:
            self._data = None
            self._budget.holders.discard(self)

    def _fits(self) -> bool:
        budget = self._budget
        held = budget.held_bytes
        room = budget.size - budget.reserved_bytes
        return held + self.size <= (min(room, MAX_HELD_BYTES) if held else room)

    def _hold(self, data: Decoded) -> Decoded:
        self._data = data
        self._budget.holders.add(self)
        return data
