"""Tiers in order, with their loads and stores on threads of their own."""

import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from glisk.errors import one_line
from glisk.tiers.tier import PixelGetter, Tier

log = logging.getLogger(__name__)
Result = TypeVar("Result")

ROUND_BYTES = 64 << 20  # Of one load, after which no further entry is read.
BACKLOG_BYTES = 512 << 20  # Past this, stores are dropped, so that a slow disk slows no step.
LOADING_THREADS = 256  # Most only wait for an encoder.


class TierStack:
    """`identity` covers all that a value depends on apart from its key: see `runtime.identity`.
    `stores` keep what they are given. `makers` come after them, and are asked only for pieces.
    """

    def __init__(
        self, identity: bytes, stores: Sequence[Tier], makers: Sequence[Tier] = ()
    ) -> None:
        self.keeps = bool(stores)
        self.on_loaded: Callable[[], None] = lambda: None  # Called on any thread.
        self._identity, self._stores, self._makers = identity, stores, makers
        self._loaders = ThreadPoolExecutor(LOADING_THREADS, "glisk-load")
        self._writer = ThreadPoolExecutor(1, "glisk-store")
        self._backlog, self._dropping = 0, False
        self._lock = threading.Lock()

    def load(self, key: bytes, pixels: PixelGetter | None = None) -> Future[bytes | None]:
        return self._start(lambda: self._get(key, pixels))

    def load_run(self, keys: Sequence[bytes]) -> Future[list[bytes]]:
        """The values of the first keys, up to a miss or a round's worth."""

        def run() -> list[bytes]:
            values, size = [], 0
            for key in keys:
                if size >= ROUND_BYTES or (value := self._get(key, None)) is None:
                    break
                values.append(value)
                size += len(value)
            return values

        return self._start(run)

    def load_first(self, keys: Sequence[bytes]) -> Future[tuple[int, bytes] | None]:
        """The index and value of the first key that has one."""
        found = ((i, value) for i, key in enumerate(keys) if (value := self._get(key, None)))
        return self._start(lambda: next(found, None))

    def has_room(self) -> bool:
        """Whether a store that may be dropped should be made."""
        full = self._backlog >= BACKLOG_BYTES
        if full and not self._dropping:
            self._dropping = True
            log.warning("The cache's writes cannot keep up, so some keys and values are not kept.")
        return self.keeps and not full

    def store(
        self, keys: Sequence[bytes], values: Callable[[], Sequence[bytes]], size: int
    ) -> None:
        """`values` is called later, on another thread, and may wait for a device."""

        def write() -> None:
            try:
                for key, value in zip(keys, values(), strict=True):
                    for tier in self._stores:
                        tier.put(self._full(key), value)
            except Exception as error:
                log.warning("An entry could not be cached: %s", one_line(error))
            with self._lock:
                self._backlog -= size

        with self._lock:
            self._backlog += size
        try:
            self._writer.submit(write)
        except RuntimeError:  # The interpreter is exiting.
            write()

    def close(self) -> None:
        """Waits for the stores."""
        self._loaders.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown()

    def _start(self, load: Callable[[], Result]) -> Future[Result]:
        future = self._loaders.submit(load)
        future.add_done_callback(lambda _: self.on_loaded())
        return future

    def _full(self, key: bytes) -> bytes:
        return hashlib.sha256(self._identity + key).digest()

    def _get(self, key: bytes, pixels: PixelGetter | None) -> bytes | None:
        key = self._full(key)
        for depth, tier in enumerate([*self._stores, *(self._makers if pixels else ())]):
            try:
                value = tier.get(key, pixels)
            except Exception as error:
                log.warning("An entry could not be loaded: %s", one_line(error))
                continue
            if value is not None:
                for nearer in self._stores[:depth]:
                    nearer.put(key, value)
                return value
        return None
