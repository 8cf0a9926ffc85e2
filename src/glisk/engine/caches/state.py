"""Slots for the state of recurrent layers, and snapshots of it.

Keys and values can be shared up to any block. A recurrent state exists only where one was kept, so
a prefix hit has to end at a snapshot. A step reads one slot and writes another, which makes a
snapshot no more than a slot that stays findable, under the key of the block that it ends.
"""

from dataclasses import dataclass, field

from glisk.engine.caches.blocks import BlockPool
from glisk.engine.caches.group import CacheConfig, CacheGroup, PrefixHit, Restoring
from glisk.engine.offload.blocks import CacheOffload
from glisk.engine.sequence import Sequence
from glisk.step import CacheKind

# A conversation's next turn may differ from this one in its last few tokens, where templates open
# the model's reasoning and later leave it out.
TEMPLATE_TAIL = 8


@dataclass
class StateSlots:
    """What a running sequence holds."""

    source: list[int] = field(default_factory=list)  # The state so far, once there is one.
    target: list[int] = field(default_factory=list)  # The slot that the next chunk writes.
    snapshot_positions: set[int] = field(default_factory=set)


class StateGroup(CacheGroup):
    """The `CacheGroup` of recurrent layers. A sequence holds two slots, to read and to write."""

    def __init__(self, slots: int, config: CacheConfig) -> None:
        self.pool = BlockPool(slots)
        self._block_size = config.block_size
        self._prefix_caching = config.prefix_caching
        self._slots: dict[Sequence, StateSlots] = {}

    def cached_prefix_length(self, sequence: Sequence, max_tokens: int) -> int:
        for length in range(max_tokens, 0, -self._block_size):
            if self.pool.find(self._key(sequence, length)) is not None:
                return length
        return 0

    def can_admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        return 2 * (len(self._slots) + 1) <= self.pool.size

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        slots = StateSlots()
        snapshot = self.pool.find(self._key(sequence, hit.length)) if hit.length else None
        if snapshot is not None:
            slots.source = self.pool.take([snapshot], 0)
        slots.target = self.pool.take((), 1)
        if self._prefix_caching:
            slots.snapshot_positions = self._likely_branches(sequence, hit)
        self._slots[sequence] = slots

    def can_hold(self, sequence: Sequence, stop: int) -> bool:
        return True  # Admission leaves two slots for each sequence.

    def hold(self, sequence: Sequence, stop: int) -> None:
        slots = self._slots[sequence]
        if not slots.target:
            slots.target = self.pool.take((), 1)

    def chunk_end(self, sequence: Sequence, stop: int) -> int:
        positions = self._slots[sequence].snapshot_positions
        return min([stop, *(position for position in positions if position > sequence.computed)])

    def table(self, sequence: Sequence) -> list[int]:
        slots = self._slots[sequence]
        return slots.source + slots.target

    def can_rewind(self) -> bool:
        return False

    def commit(self, sequence: Sequence, start: int, stop: int) -> dict[bytes, int]:
        slots = self._slots[sequence]
        self.pool.release(slots.source)
        slots.source = slots.target
        slots.target = []
        if not self._prefix_caching or stop % self._block_size:
            return {}
        (slot,) = slots.source
        key = self._key(sequence, stop)
        if stop in slots.snapshot_positions:
            self.pool.publish(slot, key)
            return {key: slot}
        if stop >= len(sequence.prompt):
            self.pool.publish(slot, key)
            previous = stop - self._block_size
            if previous >= len(sequence.prompt):  # Of an answer, only the latest is kept.
                self.pool.withdraw(self._key(sequence, previous))
        return {}

    def restore(self, sequence: Sequence, ends: list[int], offload: CacheOffload) -> Restoring:
        slots = self._slots[sequence]
        keys = [self._key(sequence, end) for end in ends]
        index = yield from offload.load_first(CacheKind.STATE, keys, slots.target[0])
        if index is None:
            return []
        slots.snapshot_positions.add(ends[index])
        return [ends[index]]

    def release(self, sequence: Sequence) -> None:
        slots = self._slots.pop(sequence)
        self.pool.release(slots.source + slots.target)

    def _key(self, sequence: Sequence, length: int) -> bytes:
        """Returns the key of the snapshot after this many tokens."""
        return sequence.block_key(length // self._block_size - 1, self._block_size)

    def _likely_branches(self, sequence: Sequence, hit: PrefixHit) -> set[int]:
        """Returns where later prompts are likely to part from this one: as this one did, with the
        next turn, or with another question about the last image.
        """
        prompt = sequence.prompt
        positions = [hit.longest, len(prompt) - TEMPLATE_TAIL]
        if prompt.spans:
            positions.append(prompt.spans[-1].stop)
        return {position - position % self._block_size for position in positions}
