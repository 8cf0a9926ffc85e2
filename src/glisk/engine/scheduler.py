"""Decides what each step computes. Integers and queues only: no tensors, no clock."""

from bisect import insort
from dataclasses import dataclass

from glisk.engine.caches.blocks import BlockPool
from glisk.engine.caches.state import States
from glisk.engine.encoder_cache import EncoderCache
from glisk.engine.sequence import Sequence
from glisk.engine.stats import Stats
from glisk.prompt.prompt import Span


@dataclass(frozen=True)
class SchedulerConfig:
    block_size: int
    blocks: int
    token_budget: int
    max_sequences: int
    prefix_caching: bool = True
    states: int = 0  # Slots, if the model has recurrent layers.
    restores: bool = False  # An admitted sequence waits while tiers are asked for its blocks.


@dataclass(frozen=True, slots=True)
class ScheduledChunk:
    """Compute tokens [start, stop) of a sequence."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def samples(self) -> bool:
        return self.stop == len(self.sequence.tokens)


class Scheduler:
    """Each step spends one budget on the gaps between known and computed tokens, in rank order.

    A running sequence holds blocks for all of its known tokens, so only generation can run out.
    It pins embeddings only between reaching a span and passing it, so one that is blocked on the
    tower holds no pin for long, and sequences cannot deadlock over the encoder cache.
    """

    def __init__(self, config: SchedulerConfig, embeddings: EncoderCache, stats: Stats) -> None:
        self.config = config
        self.pool = BlockPool(config.blocks)
        self.states = States(config.states, config.block_size, config.prefix_caching)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._embeddings = embeddings
        self._stats = stats

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda s: s.rank)

    def remove(self, sequence: Sequence) -> None:
        """Does nothing if the sequence has already left."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence.blocks)
            self.states.release(sequence)
            self._unpin(sequence, len(sequence.tokens))
            sequence.blocks, sequence.computed, sequence.blocked_on = [], 0, None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> tuple[ScheduledChunk, ...]:
        if self._grow_running():
            self._admit()
        plan, budget = [], self.config.token_budget
        # Each later sequence is left a token, so that a long prompt does not freeze their streams.
        ready = [s for s in self.running if s.blocked_on is None and not s.restoring]
        for place, sequence in enumerate(ready, 1):
            if budget <= 0:
                break
            stop = self._reach(sequence, max(1, budget - (len(ready) - place)))
            if stop > sequence.computed:
                self.states.prepare(sequence)
                plan.append(ScheduledChunk(sequence, sequence.computed, stop))
                budget -= stop - sequence.computed
        return tuple(plan)

    def record(self, work: ScheduledChunk) -> bytes | None:
        """Returns the key of the snapshot that the work ended in, if that is worth keeping."""
        sequence, size = work.sequence, self.config.block_size
        sequence.computed = work.stop
        self._unpin(sequence, work.stop)
        if self.config.prefix_caching:
            for index in range(work.start // size, work.stop // size):
                self.pool.publish(sequence.blocks[index], sequence.block_key(index, size))
        return self.states.advance(sequence)

    def piece_arrived(self, key: bytes) -> None:
        for sequence in self.running:
            if sequence.blocked_on and sequence.blocked_on.piece.key == key:
                self._pin(sequence, sequence.blocked_on)
                sequence.blocked_on = None

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.config.block_size)

    def _grow_running(self) -> bool:
        """Finds room for new tokens, preempting from the back. Whether nobody was preempted."""
        index, undisturbed = 0, True
        while index < len(self.running):
            sequence = self.running[index]
            missing = self._blocks_for(sequence) - len(sequence.blocks)
            if missing > self.pool.free:
                victim = self.running[-1]
                self.remove(victim)
                self.add(victim)
                self._stats.preemptions += 1
                undisturbed = False
                continue
            if missing:
                sequence.blocks += self.pool.take((), missing)
            index += 1
        return undisturbed

    def _admit(self) -> None:
        size = self.config.block_size
        for sequence in self.waiting[: self.config.max_sequences]:
            count = len(self.running) + 1
            if count > self.config.max_sequences or not self.states.can_run(count):
                return
            shared = self._cached_prefix(sequence)
            if self._being_computed(sequence, len(shared)):
                continue
            cached = len(shared)
            while not self._resumable(sequence, len(shared)):
                shared.pop()
            fresh = self._blocks_for(sequence) - len(shared)
            # A block in hand for each running sequence, or admission would cause preemption.
            if not self.pool.can_take(shared, fresh + len(self.running)):
                return
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=lambda s: s.rank)
            sequence.blocks, sequence.computed = self.pool.take(shared, fresh), len(shared) * size
            self.states.admit(sequence, len(shared), cached)
            sequence.restoring = self.config.restores and len(shared) < self.shareable_blocks(
                sequence
            )
            if sequence.usage.cached_tokens is None:
                sequence.usage.cached_tokens = sequence.computed
                self._stats.prefix_queries += len(sequence.tokens)
                self._stats.prefix_hits += sequence.computed

    def _resumable(self, sequence: Sequence, blocks: int) -> bool:
        cut = sequence.prompt.bidirectional_span_cut_at(blocks * self.config.block_size)
        return not cut and self.states.resumable(sequence, blocks)

    def shareable_blocks(self, sequence: Sequence) -> int:
        """The last token is always computed, for its logits."""
        return self.config.prefix_caching * (len(sequence.tokens) - 1) // self.config.block_size

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        blocks = []
        for index in range(self.shareable_blocks(sequence)):
            block = self.pool.find(sequence.block_key(index, self.config.block_size))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _being_computed(self, sequence: Sequence, index: int) -> bool:
        """Whether waiting will turn this block into a hit, as for n > 1 or a shared picture."""
        size = self.config.block_size
        return index < self.shareable_blocks(sequence) and any(
            other.computed < (index + 1) * size <= len(other.tokens)
            and other.block_key(index, size) == sequence.block_key(index, size)
            for other in self.running
        )

    def _reach(self, sequence: Sequence, room: int) -> int:
        """Where the next chunk ends. Pins its embeddings, or blocks on the first missing one."""
        start = sequence.computed
        stop = self.states.cut(sequence, min(len(sequence.tokens), start + room))
        if cut := sequence.prompt.bidirectional_span_cut_at(stop):
            stop = cut.start if cut.start > start else cut.stop  # Whole, even beyond the budget.
        for span in sequence.prompt.spans_within(start, stop):
            if span in sequence.pins:
                continue
            if span.piece.key not in self._embeddings:
                sequence.blocked_on = span
                return max(start, span.start)
            self._pin(sequence, span)
            self._stats.piece_hits += 1
        return stop

    def _pin(self, sequence: Sequence, span: Span) -> None:
        self._embeddings.pin(span.piece.key)
        sequence.pins.append(span)

    def _unpin(self, sequence: Sequence, computed: int) -> None:
        while sequence.pins and sequence.pins[0].stop <= computed:
            self._embeddings.unpin(sequence.pins.pop(0).piece.key)
