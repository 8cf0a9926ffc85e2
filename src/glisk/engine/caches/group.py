"""What the manager asks of each kind of cache."""

from collections.abc import Generator
from typing import NamedTuple, Protocol, TypeAlias

from glisk.engine.caches.blocks import BlockPool
from glisk.engine.offload.blocks import CacheOffload
from glisk.engine.sequence import Sequence

# Yields while it waits for the tiers, and returns the ends of a prefix that are now possible.
Restoring: TypeAlias = Generator[None, None, list[int]]


class CacheConfig(NamedTuple):
    block_size: int
    prefix_caching: bool
    window: int  # The longest of the sliding layers.
    chunk_tokens: int  # Only a bidirectional span makes a chunk longer.


class PrefixHit(NamedTuple):
    """How much of a sequence is cached, in tokens. Both are multiples of the block size."""

    length: int  # Every group can go on from here.
    longest: int  # Some group has this much, so the sequence parts here from an earlier one.


class CacheGroup(Protocol):
    """Allocates the blocks of the layers that share a block table. Positions count tokens."""

    pool: BlockPool

    def cached_prefix_length(self, sequence: Sequence, max_tokens: int) -> int:
        """Returns the longest cached prefix, up to `max_tokens`, that the group can go on from."""

    def can_admit(self, sequence: Sequence, hit: PrefixHit) -> bool: ...

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Holds the cached prefix, and room to go on from it."""

    def can_hold(self, sequence: Sequence, stop: int) -> bool: ...

    def hold(self, sequence: Sequence, stop: int) -> None:
        """Holds room for any next chunk of an admitted sequence that ends by `stop`."""

    def chunk_end(self, sequence: Sequence, stop: int) -> int:
        """Returns where the group wants the next chunk to end, at `stop` or before."""
        return stop

    def table(self, sequence: Sequence) -> list[int]:
        """Returns the block table of the next chunk: see `CacheKind`."""

    def can_rewind(self) -> bool:
        """Returns whether the first tokens of a chunk can be kept without the others."""
        return True

    def commit(self, sequence: Sequence, start: int, stop: int) -> dict[bytes, int]:
        """Publishes what [start, stop) filled. Returns the blocks to keep in the tiers, by key."""

    def restore(self, sequence: Sequence, ends: list[int], offload: CacheOffload) -> Restoring:
        """Loads a longer prefix from the tiers. It may end at any of `ends`, longest first."""

    def release(self, sequence: Sequence) -> None: ...
