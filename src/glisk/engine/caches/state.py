"""Slots for the state of recurrent layers, and snapshots of it.

Keys and values can be shared up to any block. A recurrent state exists only where one was kept, so
a prefix hit has to end at a snapshot. A step reads one slot and writes another, which makes a
snapshot no more than a slot that stays findable, under the key of the block that it ends.
"""

from glisk.engine.caches.blocks import BlockPool
from glisk.engine.sequence import Sequence

# A conversation's next turn may differ from this one in its last few tokens, where templates open
# the model's reasoning and later leave it out.
TEMPLATE_TAIL = 8


class States:
    """With no slots, the model has no recurrent layers, and nothing here constrains anything."""

    def __init__(self, slots: int, block_size: int, snapshots: bool) -> None:
        self.pool = BlockPool(slots)
        self._size, self._snapshots = block_size, snapshots and slots > 0

    def can_run(self, sequences: int) -> bool:
        return not self.pool.size or 2 * sequences <= self.pool.size

    def resumable(self, sequence: Sequence, blocks: int) -> bool:
        """Whether it can go on from after this many cached blocks."""
        return not (self.pool.size and blocks) or self._snapshot(sequence, blocks) is not None

    def admit(self, sequence: Sequence, blocks: int, cached: int) -> None:
        """It goes on from after `blocks`, though keys and values were found for `cached`."""
        if self.pool.size and blocks and (slot := self._snapshot(sequence, blocks)) is not None:
            (sequence.state,) = self.pool.take([slot], 0)
        if self._snapshots:
            # Where others are likely to branch off: as this one did, with another question about
            # the last picture, or with the next turn.
            prompt, size = sequence.prompt, self._size
            places = [
                cached * size,
                len(prompt) - TEMPLATE_TAIL,
                *(s.stop for s in prompt.spans[-1:]),
            ]
            sequence.snapshot_positions = sorted({place - place % size for place in places})

    def cut(self, sequence: Sequence, stop: int) -> int:
        """Ends a chunk at the next landmark."""
        return min(
            [stop, *(place for place in sequence.snapshot_positions if place > sequence.computed)]
        )

    def prepare(self, sequence: Sequence) -> None:
        if self.pool.size and sequence.next_state is None:
            (sequence.next_state,) = self.pool.take((), 1)

    def advance(self, sequence: Sequence) -> bytes | None:
        """After a chunk was computed. Returns the key of a landmark's snapshot, if it made one."""
        if sequence.next_state is None:
            return None
        self.pool.release([] if sequence.state is None else [sequence.state])
        sequence.state, sequence.next_state = sequence.next_state, None
        blocks, rest = divmod(sequence.computed, self._size)
        landmark, generating = (
            sequence.computed in sequence.snapshot_positions,
            sequence.computed >= len(sequence.prompt),
        )
        if rest or not self._snapshots or not (landmark or generating):
            return None
        key = sequence.block_key(blocks - 1, self._size)
        self.pool.publish(sequence.state, key)
        if landmark:
            return key
        if (blocks - 1) * self._size >= len(sequence.prompt):  # Of an answer, keep only the latest.
            self.pool.withdraw(sequence.block_key(blocks - 2, self._size))
        return None

    def release(self, sequence: Sequence) -> None:
        self.pool.release([s for s in (sequence.state, sequence.next_state) if s is not None])
        sequence.state = sequence.next_state = None

    def _snapshot(self, sequence: Sequence, blocks: int) -> int | None:
        return self.pool.find(sequence.block_key(blocks - 1, self._size))
