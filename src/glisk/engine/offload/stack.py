"""Tiers in order, with their loads and stores on threads of their own."""

import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from glisk.engine.offload.store import DataGetter, RemoteEncoder, TierStore
from glisk.errors import one_line

log = logging.getLogger(__name__)
Result = TypeVar("Result")

ROUND_BYTES = 64 << 20  # Once a load has read this much, it reads no further entry.
BACKLOG_BYTES = 512 << 20  # Past this, stores are dropped, so that a slow disk slows no step.
LOADING_THREADS = 256  # Most only wait for an encoder.


class TierStack:
    """Looks a key up in each store, nearest first, and for a piece then asks a `remote` encoder.

    `identity` covers all that a value depends on apart from its key: see `loading.identity`.
    """

    def __init__(
        self, identity: bytes, stores: Sequence[TierStore], remote: RemoteEncoder | None = None
    ) -> None:
        self.has_stores = bool(stores)
        self.on_loaded: Callable[[], None] = lambda: None  # Called on any thread.
        self._identity = identity
        self._stores = stores
        self._remote = remote
        self._loaders = ThreadPoolExecutor(LOADING_THREADS, "glisk-load")
        self._writer = ThreadPoolExecutor(1, "glisk-store")
        self._backlog_bytes = 0
        self._warned_of_backlog = False
        self._lock = threading.Lock()

    def load(self, key: bytes) -> Future[bytes | None]:
        return self._start(lambda: self._get(key))

    def load_or_encode(self, key: bytes, encoder: str, data: DataGetter) -> Future[bytes | None]:
        """Starts to get a piece's embeddings from a store, or else from the remote encoder."""
        return self._start(lambda: self._get(key) or self._encode(key, encoder, data))

    def load_run(self, keys: Sequence[bytes]) -> Future[list[bytes]]:
        """Starts to load the values of the first keys, up to a miss or ROUND_BYTES."""

        def load() -> list[bytes]:
            values = []
            size = 0
            for key in keys:
                if size >= ROUND_BYTES or (value := self._get(key)) is None:
                    break
                values.append(value)
                size += len(value)
            return values

        return self._start(load)

    def load_first(self, keys: Sequence[bytes]) -> Future[tuple[int, bytes] | None]:
        """Starts to find the index and value of the first key that has one."""
        found = ((index, value) for index, key in enumerate(keys) if (value := self._get(key)))
        return self._start(lambda: next(found, None))

    def has_room(self) -> bool:
        """Returns whether the writes have kept up, so that an optional one should be made."""
        if self._backlog_bytes < BACKLOG_BYTES:
            return True
        if not self._warned_of_backlog:
            self._warned_of_backlog = True
            log.warning("The cache's writes cannot keep up, so some keys and values are not kept.")
        return False

    def store(
        self, keys: Sequence[bytes], values: Callable[[], Sequence[bytes]], size: int
    ) -> None:
        """Starts a write. `values` is called on another thread, and may wait for a device."""

        def write() -> None:
            try:
                for key, value in zip(keys, values(), strict=True):
                    self._put(self._stores, key, value)
            except Exception as error:
                log.warning("An entry could not be cached: %s", one_line(error))
            with self._lock:
                self._backlog_bytes -= size

        with self._lock:
            self._backlog_bytes += size
        try:
            self._writer.submit(write)
        except RuntimeError:  # The interpreter is exiting.
            write()

    def close(self) -> None:
        """Cancels the loads, and waits for the writes."""
        self._loaders.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown()

    def _start(self, load: Callable[[], Result]) -> Future[Result]:
        future = self._loaders.submit(load)
        future.add_done_callback(lambda _: self.on_loaded())
        return future

    def _stored_key(self, key: bytes) -> bytes:
        return hashlib.sha256(self._identity + key).digest()

    def _put(self, stores: Sequence[TierStore], key: bytes, value: bytes) -> None:
        for store in stores:
            store.put(self._stored_key(key), value)

    def _get(self, key: bytes) -> bytes | None:
        """Asks each store in turn, and copies a value that it finds to the nearer ones."""
        for depth, store in enumerate(self._stores):
            try:
                value = store.get(self._stored_key(key))
            except Exception as error:
                log.warning("An entry could not be loaded: %s", one_line(error))
                continue
            if value is not None:
                self._put(self._stores[:depth], key, value)
                return value
        return None

    def _encode(self, key: bytes, encoder: str, data: DataGetter) -> bytes | None:
        if self._remote is None:
            return None
        try:
            value = self._remote.encode(encoder, data)
        except Exception as error:
            log.warning("An entry could not be loaded: %s", one_line(error))
            return None
        if value is not None:
            self._put(self._stores, key, value)
        return value
