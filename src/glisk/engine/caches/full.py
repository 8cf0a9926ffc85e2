"""The paged KV cache: keys and values of every token, shared block by block."""

from glisk.engine.caches.blocks import BlockPool
from glisk.engine.caches.group import CacheConfig, CacheGroup, PrefixHit, Restoring
from glisk.engine.offload.blocks import CacheOffload
from glisk.engine.sequence import Sequence
from glisk.step import CacheKind


class FullGroup(CacheGroup):
    """The `CacheGroup` of layers that attend to every earlier token."""

    def __init__(self, blocks: int, config: CacheConfig) -> None:
        self.pool = BlockPool(blocks)
        self._block_size = config.block_size
        self._prefix_caching = config.prefix_caching
        self._tables: dict[Sequence, list[int]] = {}

    def cached_prefix_length(self, sequence: Sequence, max_tokens: int) -> int:
        return len(self._cached_blocks(sequence, max_tokens)) * self._block_size

    def can_admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        shared = self._cached_blocks(sequence, hit.length)
        fresh = self._blocks_for(len(sequence.tokens)) - len(shared)
        # A block stays free for each running sequence, or admission would cause preemption.
        return self.pool.can_take(shared, fresh + len(self._tables))

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        shared = self._cached_blocks(sequence, hit.length)
        fresh = self._blocks_for(len(sequence.tokens)) - len(shared)
        self._tables[sequence] = self.pool.take(shared, fresh)

    def can_hold(self, sequence: Sequence, stop: int) -> bool:
        missing = self._blocks_for(stop) - len(self._tables[sequence])
        return missing <= 0 or missing <= self.pool.free

    def hold(self, sequence: Sequence, stop: int) -> None:
        table = self._tables[sequence]
        if (missing := self._blocks_for(stop) - len(table)) > 0:
            table += self.pool.take((), missing)

    def table(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence]

    def commit(self, sequence: Sequence, start: int, stop: int) -> dict[bytes, int]:
        filled: dict[bytes, int] = {}
        if not self._prefix_caching:
            return filled
        for index in range(start // self._block_size, stop // self._block_size):
            key = sequence.block_key(index, self._block_size)
            filled[key] = self._tables[sequence][index]
            self.pool.publish(filled[key], key)
        return filled

    def restore(self, sequence: Sequence, ends: list[int], offload: CacheOffload) -> Restoring:
        first = sequence.computed // self._block_size
        last = ends[0] // self._block_size
        keys = [sequence.block_key(index, self._block_size) for index in range(first, last)]
        blocks = self._tables[sequence][first:last]
        loaded = yield from offload.load_run(CacheKind.FULL, keys, blocks)
        return [end for end in ends if end <= (first + loaded) * self._block_size]

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._tables.pop(sequence))

    def _blocks_for(self, tokens: int) -> int:
        return (tokens + self._block_size - 1) // self._block_size

    def _cached_blocks(self, sequence: Sequence, max_tokens: int) -> list[int]:
        blocks = []
        for index in range(max_tokens // self._block_size):
            block = self.pool.find(sequence.block_key(index, self._block_size))
            if block is None:
                break
            blocks.append(block)
        return blocks
