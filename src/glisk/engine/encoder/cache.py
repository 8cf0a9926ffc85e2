"""Embeddings of pieces, by content."""

from collections import Counter, OrderedDict

from glisk.backends.ops import Tensor


class EncoderCache:
    """A cache that is bounded in bytes. Pinned entries stay, and the others go oldest first.

    A piece larger than the whole cache is admitted alone, so that its request can finish.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.bytes = 0
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()
        self._pins: Counter[bytes] = Counter()

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def __getitem__(self, key: bytes) -> Tensor:
        return self._entries[key]

    @property
    def pinned(self) -> int:
        return len(self._pins)

    def can_hold(self, size: int) -> bool:
        """Returns whether so many bytes fit beside the pinned entries."""
        return sum(self._entries[key].nbytes for key in self._pins) + size <= self.capacity

    def can_add(self, size: int) -> bool:
        return not self._pins or self.can_hold(size)

    def add(self, key: bytes, embeddings: Tensor) -> None:
        self.bytes += embeddings.nbytes
        if self.bytes > self.capacity:
            unpinned = [old for old in self._entries if old not in self._pins]
            for old in unpinned:
                self.bytes -= self._entries.pop(old).nbytes
                if self.bytes <= self.capacity:
                    break
        self._entries[key] = embeddings

    def pin(self, key: bytes) -> None:
        self._pins[key] += 1

    def unpin(self, key: bytes) -> None:
        self._entries.move_to_end(key)
        self._pins[key] -= 1
        if self._pins[key] == 0:
            del self._pins[key]
