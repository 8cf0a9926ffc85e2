"""Shows the scheduler all of a model's caches as one."""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping

from glisk.engine.caches.full import FullGroup
from glisk.engine.caches.group import CacheConfig, CacheGroup, PrefixHit
from glisk.engine.caches.sliding import SlidingGroup
from glisk.engine.caches.state import StateGroup
from glisk.engine.offload.blocks import CacheOffload
from glisk.engine.sequence import Sequence
from glisk.engine.stats import EngineStats
from glisk.errors import one_line
from glisk.step import CacheKind

log = logging.getLogger(__name__)

GROUP_TYPES: dict[CacheKind, Callable[[int, CacheConfig], CacheGroup]] = {
    CacheKind.FULL: FullGroup,
    CacheKind.SLIDING: SlidingGroup,
    CacheKind.STATE: StateGroup,
}


class CacheManager:
    """Applies each of `CacheGroup`'s methods to all groups. It alone changes `Sequence.computed`.

    `sizes` gives the number of blocks of each kind that the model has.
    """

    def __init__(
        self,
        sizes: Mapping[CacheKind, int],
        config: CacheConfig,
        offload: CacheOffload | None,
        stats: EngineStats,
    ) -> None:
        kinds = [kind for kind in GROUP_TYPES if kind in sizes]
        self.groups = {kind: GROUP_TYPES[kind](sizes[kind], config) for kind in kinds}
        self._block_size = config.block_size
        self._prefix_caching = config.prefix_caching
        self._offload = offload
        self._stats = stats
        self._restoring: dict[Sequence, Generator[None, None, None]] = {}

    def find_prefix(self, sequence: Sequence) -> PrefixHit:
        """Finds the longest cached prefix, and shortens it until every group can go on from it."""
        max_tokens = self._shareable_length(sequence)
        groups = self.groups.values()
        lengths = [group.cached_prefix_length(sequence, max_tokens) for group in groups]
        length = min(lengths, default=0)
        while (agreed := self._agreed_prefix(sequence, length)) < length:
            length = agreed
        return PrefixHit(length, max(lengths, default=0))

    def will_extend(self, sequence: Sequence, hit: PrefixHit, running: Iterable[Sequence]) -> bool:
        """Returns whether waiting will lengthen the hit, as for n > 1 or a shared image."""
        stop = hit.longest + self._block_size
        if stop > self._shareable_length(sequence):
            return False
        index = hit.longest // self._block_size
        key = sequence.block_key(index, self._block_size)
        return any(
            other.computed < stop <= len(other.tokens)
            and other.block_key(index, self._block_size) == key
            for other in running
        )

    def can_admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        return all(group.can_admit(sequence, hit) for group in self.groups.values())

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        for group in self.groups.values():
            group.admit(sequence, hit)
        sequence.computed = hit.length
        if sequence.usage.cached_tokens is None:
            self._stats.prefix_queries += len(sequence.tokens)
            self._count_cached_tokens(sequence)
        if self._offload and hit.length < self._shareable_length(sequence):
            self._restoring[sequence] = self._restore(sequence, self._offload)

    def is_ready(self, sequence: Sequence) -> bool:
        """Returns False while the tiers are searched for more of the sequence's prefix."""
        return sequence not in self._restoring

    def can_hold(self, sequence: Sequence, stop: int) -> bool:
        for group in self.groups.values():  # noqa: SIM110 (a generator costs more, on every token)
            if not group.can_hold(sequence, stop):
                return False
        return True

    def hold(self, sequence: Sequence, stop: int) -> None:
        for group in self.groups.values():
            group.hold(sequence, stop)

    def chunk_end(self, sequence: Sequence, stop: int) -> int:
        for group in self.groups.values():
            stop = group.chunk_end(sequence, stop)
        return stop

    def tables(self, sequence: Sequence) -> dict[CacheKind, list[int]]:
        return {kind: group.table(sequence) for kind, group in self.groups.items()}

    def commit(self, sequence: Sequence, stop: int, *, written: int) -> None:
        """Keeps the tokens before `stop`, of a chunk that ended at `written`. If some group cannot
        keep a part of a chunk, none of it is kept, and those tokens are computed again.
        """
        if stop < written and not all(group.can_rewind() for group in self.groups.values()):
            return
        for kind, group in self.groups.items():
            worth_keeping = group.commit(sequence, sequence.computed, stop)
            if worth_keeping and self._offload:
                self._offload.store(kind, worth_keeping)
        sequence.computed = stop

    def release(self, sequence: Sequence) -> None:
        self._restoring.pop(sequence, None)
        for group in self.groups.values():
            group.release(sequence)
        sequence.computed = 0

    def advance(self) -> bool:
        """Takes in what the tiers have found. Returns whether any sequence became ready."""
        any_ready = False
        for sequence, steps in list(self._restoring.items()):
            try:
                next(steps)
            except StopIteration:
                del self._restoring[sequence]
                any_ready = True
        return any_ready

    def _shareable_length(self, sequence: Sequence) -> int:
        """Returns the longest prefix that may come from a cache: whole blocks, and never a token of
        which something is to be read, as the last one's logits are.
        """
        if not self._prefix_caching:
            return 0
        last = len(sequence.tokens) - 1
        first_read = min(sequence.prompt_reader.start, last) if sequence.prompt_reader else last
        return first_read // self._block_size * self._block_size

    def _agreed_prefix(self, sequence: Sequence, length: int) -> int:
        """Returns `length` if the prompt and every group accept it, or else a shorter one."""
        if not sequence.prompt.can_split_at(length):
            return length - self._block_size
        for group in self.groups.values():
            length = group.cached_prefix_length(sequence, length)
        return length

    def _restore(self, sequence: Sequence, offload: CacheOffload) -> Generator[None, None, None]:
        """Lengthens a newly admitted sequence's prefix from the tiers. Yields while it waits."""
        start = sequence.computed
        lengths = range(self._shareable_length(sequence), start, -self._block_size)
        ends = [length for length in lengths if sequence.prompt.can_split_at(length)]
        try:
            for group in self.groups.values():
                if ends:
                    ends = yield from group.restore(sequence, ends, offload)
        except Exception as error:
            log.warning("Cached blocks could not be restored: %s", one_line(error))
            return
        if not ends:
            return
        for group in self.groups.values():
            group.commit(sequence, start, ends[0])
        sequence.computed = ends[0]
        self._stats.blocks_loaded += (ends[0] - start) // self._block_size
        if len(sequence.tokens) == len(sequence.prompt):  # Not after a preemption.
            self._count_cached_tokens(sequence)

    def _count_cached_tokens(self, sequence: Sequence) -> None:
        counted = sequence.usage.cached_tokens or 0
        sequence.usage.cached_tokens = max(counted, sequence.computed)
        self._stats.prefix_hits += sequence.usage.cached_tokens - counted
