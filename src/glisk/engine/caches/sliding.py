"""The KV cache of sliding layers, whose blocks are let go as the window passes them.

They stay findable until they are needed again, so a prefix hit can end wherever the window before
it is still cached.
"""

from dataclasses import dataclass

from glisk.engine.caches.blocks import BlockPool
from glisk.engine.caches.group import CacheConfig, CacheGroup, PrefixHit, Restoring
from glisk.engine.offload.blocks import CacheOffload
from glisk.engine.sequence import Sequence
from glisk.step import CacheKind


@dataclass
class WindowBlocks:
    """What a running sequence holds: its table's blocks from number `first` on."""

    first: int
    table: list[int]

    @classmethod
    def of(cls, first: int, blocks: list[int]) -> "WindowBlocks":
        return cls(first, [0] * first + blocks)


class SlidingGroup(CacheGroup):
    """The `CacheGroup` of sliding-window layers. A sequence holds its window and its next chunk."""

    def __init__(self, blocks: int, config: CacheConfig) -> None:
        self.pool = BlockPool(blocks)
        self._config = config
        self._block_size = config.block_size
        self._windows: dict[Sequence, WindowBlocks] = {}

    def cached_prefix_length(self, sequence: Sequence, max_tokens: int) -> int:
        length = max_tokens
        index = max_tokens // self._block_size
        while index > self._first_needed(length):
            index -= 1
            if self.pool.find(self._key(sequence, index)) is None:
                length = index * self._block_size
        return length

    def can_admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        shared, fresh = self._admission(sequence, hit)
        return self.pool.can_take(shared, fresh + len(self._windows))

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        blocks = self.pool.take(*self._admission(sequence, hit))
        self._windows[sequence] = WindowBlocks.of(self._first_needed(hit.length), blocks)

    def can_hold(self, sequence: Sequence, stop: int) -> bool:
        return self._missing(sequence, stop) <= self.pool.free

    def hold(self, sequence: Sequence, stop: int) -> None:
        if (missing := self._missing(sequence, stop)) > 0:
            self._windows[sequence].table += self.pool.take((), missing)

    def table(self, sequence: Sequence) -> list[int]:
        return self._windows[sequence].table

    def commit(self, sequence: Sequence, start: int, stop: int) -> dict[bytes, int]:
        window = self._windows[sequence]
        filled: dict[bytes, int] = {}
        if self._config.prefix_caching:
            begin = max(window.first, start // self._block_size)
            for index in range(begin, stop // self._block_size):
                key = self._key(sequence, index)
                filled[key] = window.table[index]
                self.pool.publish(filled[key], key)
        while window.first < self._first_needed(stop):
            self.pool.release([window.table[window.first]])
            window.first += 1
        return filled

    def restore(self, sequence: Sequence, ends: list[int], offload: CacheOffload) -> Restoring:
        window = self._windows[sequence]
        first = self._first_needed(ends[0])
        start = max(first, sequence.computed // self._block_size)
        missing = range(start, ends[0] // self._block_size)
        if len(missing) > self.pool.free:
            return []
        blocks = self.pool.take((), len(missing))
        try:
            keys = [self._key(sequence, index) for index in missing]
            if (yield from offload.load_run(CacheKind.SLIDING, keys, blocks)) < len(keys):
                return []
            held = self.pool.take(window.table[first : missing.start] + blocks, 0)
        finally:
            self.pool.release(blocks)
        self.release(sequence)
        self._windows[sequence] = WindowBlocks.of(first, held)
        return ends[:1]

    def release(self, sequence: Sequence) -> None:
        window = self._windows.pop(sequence)
        self.pool.release(window.table[window.first :])

    def _key(self, sequence: Sequence, index: int) -> bytes:
        return sequence.block_key(index, self._block_size)

    def _first_needed(self, computed: int) -> int:
        """Returns the first block that the token after so many can see."""
        return max(0, computed + 1 - self._config.window) // self._block_size

    def _admission(self, sequence: Sequence, hit: PrefixHit) -> tuple[list[int], int]:
        """Returns the cached blocks that the sequence would hold, and the number of fresh ones."""
        stop = hit.length // self._block_size
        indices = range(self._first_needed(hit.length), stop)
        found = (self.pool.find(self._key(sequence, index)) for index in indices)
        shared = [block for block in found if block is not None]
        return shared, self._reach(sequence, hit.length, len(sequence.tokens)) - stop

    def _missing(self, sequence: Sequence, stop: int) -> int:
        return self._reach(sequence, sequence.computed, stop) - len(self._windows[sequence].table)

    def _reach(self, sequence: Sequence, computed: int, stop: int) -> int:
        """Returns the length of a table that covers any next chunk that ends by `stop`."""
        longest = sequence.prompt.chunk_end(computed, computed + self._config.chunk_tokens)
        end = min(stop, max(longest, computed + self._config.chunk_tokens))
        return -(-end // self._block_size)
