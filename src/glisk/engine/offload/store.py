"""The interfaces of a tier, and the tier in host memory."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from glisk.utils.lru import LruCache

# Returns the input of a piece's encoder, and decodes it again if need be.
DataGetter: TypeAlias = Callable[[], NDArray[Any]]


class TierStore(Protocol):
    """Keeps bytes by key. It is thread-safe, and may block: the engine's thread never calls it."""

    def get(self, key: bytes) -> bytes | None: ...

    def put(self, key: bytes, value: bytes) -> None: ...


class RemoteEncoder(Protocol):
    """Encodes pieces somewhere else. It is thread-safe, and may block."""

    def encode(self, encoder: str, data: DataGetter) -> bytes | None:
        """Returns the serialized embeddings, or None if the engine has to encode the piece."""


class MemoryStore:
    def __init__(self, capacity: int) -> None:
        self._entries: LruCache[bytes] = LruCache(capacity)

    def get(self, key: bytes) -> bytes | None:
        return self._entries.use(key)

    def put(self, key: bytes, value: bytes) -> None:
        self._entries.put(key, value, len(value))
