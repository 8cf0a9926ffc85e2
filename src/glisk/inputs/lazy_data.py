"""Keeps decoded media for the encoders, within a bound, and decodes again what it did not keep."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeAlias

from glisk.prompt.prompt import PieceData

Decoded: TypeAlias = Future[Sequence[PieceData]]

HELD_BYTES = 256 << 20  # Decoding a file again costs a fiftieth of encoding it.


class DataBudget:
    """Sources together hold, or are decoding, at most HELD_BYTES, unless one alone is larger."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # The threads of requests and of tiers come here too.
        self.holders: weakref.WeakSet[LazyData] = weakref.WeakSet()
        self.clock = itertools.count(1)

    @property
    def held_bytes(self) -> int:
        return sum(source.size for source in self.holders)


class LazyData:
    """The `PieceSource` of one image, page or clip, whose pieces' data takes `size` bytes."""

    def __init__(self, budget: DataBudget, size: int, decode: Callable[[], Decoded]) -> None:
        self.size = size
        self._budget = budget
        self._decode = decode
        self._data: Decoded | None = None
        # The lowest is dropped first: the newest that was never asked for, since its turn comes
        # last, and then the one that was asked for longest ago.
        self._priority = -next(budget.clock)

    def offer(self, data: Sequence[PieceData]) -> None:
        """Keeps data that has just been decoded, if there is room for it."""
        decoded: Decoded = Future()
        decoded.set_result(data)
        with self._budget.lock:
            if self._fits():
                self._hold(decoded)

    def request(self) -> Decoded:
        with self._budget.lock:
            self._priority = next(self._budget.clock)
            while self._data is None and not self._fits():
                min(self._budget.holders, key=lambda other: other._priority, default=self)._drop()
            return self._data or self._hold(self._decode())

    def request_if_room(self) -> Decoded | None:
        with self._budget.lock:
            if self._data is None and self._fits():
                self._hold(self._decode())
            return self._data

    def release(self) -> None:
        with self._budget.lock:
            self._drop()

    def _fits(self) -> bool:
        held = self._budget.held_bytes
        return held == 0 or held + self.size <= HELD_BYTES

    def _hold(self, data: Decoded) -> Decoded:
        self._data = data
        self._budget.holders.add(self)
        return data

    def _drop(self) -> None:
        self._data = None
        self._budget.holders.discard(self)
