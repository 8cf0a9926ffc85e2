"""The allocator of KV blocks, which is also the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Sequence


class BlockPool:
    """Allocates blocks, each of which is held by sequences, cached (free, but findable) or spare.

    Spare blocks are reused before untouched ones, so memory is touched only as needed. Cached
    blocks go last, oldest first.
    """

    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self._untouched = 0  # The first block that was never handed out.
        self._spare: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self._untouched + len(self._spare) + len(self._cached)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def can_take(self, shared: Sequence[int], fresh: int) -> bool:
        revived = sum(block in self._cached for block in shared)
        return revived + fresh <= self.free

    def take(self, shared: Sequence[int], fresh: int) -> list[int]:
        """Holds the `shared` blocks, which `find` gave, followed by `fresh` empty ones."""
        for block in shared:
            self._cached.pop(block, None)
        blocks = [*shared, *(self._empty_block() for _ in range(fresh))]
        self._holders.update(blocks)
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full, computed block findable, unless its twin already is."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def withdraw(self, key: bytes) -> None:
        """Makes a cached block spare, so that it is reused before any other is evicted."""
        block = self._by_key.get(key)
        if block is not None and block in self._cached:
            del self._cached[block]
            del self._by_key[key]
            del self._keys[block]
            self._spare.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # Tails are evicted first, so prefixes survive longest.
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._keys:
                    self._cached[block] = None
                else:
                    self._spare.append(block)

    def _empty_block(self) -> int:
        if self._spare:
            return self._spare.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._cached.popitem(last=False)
        key = self._keys.pop(block)
        del self._by_key[key]
        return block
