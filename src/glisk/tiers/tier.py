"""What a tier does, and the simplest one."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.lru import Lru

# Gives a piece's pixels, decoding them if need be.
PixelGetter: TypeAlias = Callable[[], NDArray[np.uint8]]


class Tier(Protocol):
    """Thread-safe. Calls may block, because the engine's thread never makes them."""

    def get(self, key: bytes, pixels: PixelGetter | None) -> bytes | None:
        """If the key is a piece's, a tier may make the value from `pixels`."""

    def put(self, key: bytes, value: bytes) -> None: ...


class MemoryTier:
    def __init__(self, capacity: int) -> None:
        self._entries: Lru[bytes] = Lru(capacity)

    def get(self, key: bytes, pixels: PixelGetter | None) -> bytes | None:
        return self._entries.use(key)

    def put(self, key: bytes, value: bytes) -> None:
        self._entries.put(key, value, len(value))
