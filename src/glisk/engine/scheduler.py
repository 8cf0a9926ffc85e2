"""Decides what each step computes. Integers and queues only: no tensors, no clock."""

from bisect import insort
from dataclasses import dataclass, field
from typing import Protocol

from glisk.engine.caches.manager import CacheManager
from glisk.engine.fair_queue import FairQueue
from glisk.engine.sequence import Sequence, by_order
from glisk.engine.stats import EngineStats


class EncoderInputs(Protocol):
    """Provides what tokens need beside their ids, which may take some steps to arrive."""

    def is_ready(self, sequence: Sequence) -> bool:
        """Returns False while the sequence waits for something that `ready_until` missed."""

    def ready_until(self, sequence: Sequence, start: int, stop: int) -> int:
        """Holds the inputs of [start, stop) up to the first that is missing, and asks for that one.
        Returns where the tokens that can be computed end.
        """

    def release(self, sequence: Sequence, before: int) -> None:
        """Lets go of the inputs that no token from `before` on needs."""

    def remove(self, sequence: Sequence) -> None:
        """Lets go of all that the sequence holds or waits for."""


@dataclass(slots=True, eq=False)
class ScheduledChunk:
    """Tokens [start, stop) of a sequence. The last `len(draft)` of them are drafted."""

    sequence: Sequence
    start: int
    stop: int
    draft: list[int]

    @property
    def known_stop(self) -> int:
        return self.stop - len(self.draft)


@dataclass(eq=False)
class Scheduler:
    """Each step spends one budget on the gaps between known and computed tokens. A short prompt
    may go before a long one that came a little earlier.

    A running sequence has room in the caches for its next chunk, and in most for all of its known
    tokens, so it is nearly always generation that runs out of room.
    """

    caches: CacheManager
    inputs: EncoderInputs
    stats: EngineStats
    token_budget: int
    max_sequences: int
    # While any sequence generates, prompts get no more than this, so that it never pauses for long.
    prefill_budget: int | None = None
    waiting: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._queue = FairQueue(lambda sequence: len(sequence.tokens) - sequence.computed)

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=by_order)

    def remove(self, sequence: Sequence) -> None:
        """Frees all that the sequence holds. Does nothing if it has already left."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.caches.release(sequence)
            self.inputs.remove(sequence)
            self._queue.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> list[ScheduledChunk]:
        """Admits and preempts sequences, and returns the chunks of the next step."""
        preempted = self._grow_running()
        if self.waiting and not preempted:
            self._admit_waiting()
        ready = [s for s in self.running if self.caches.is_ready(s) and self.inputs.is_ready(s)]
        chunks = []
        budget = self._budget(ready)
        for index, sequence in enumerate(self._queue.ordered(ready)):
            if budget <= 0:
                break
            # Each later sequence is left a token, so that a long prompt freezes no stream.
            later = len(ready) - index - 1
            if chunk := self._next_chunk(sequence, max(1, budget - later)):
                chunks.append(chunk)
                budget -= chunk.stop - chunk.start
        return chunks

    def record(self, chunk: ScheduledChunk, kept: int) -> None:
        """Notes that a chunk was computed, and that its first `kept` tokens are the sequence's."""
        sequence = chunk.sequence
        self.caches.commit(sequence, chunk.start + kept, written=chunk.stop)
        self.inputs.release(sequence, before=sequence.computed)
        self._queue.record(kept)

    def _budget(self, ready: list[Sequence]) -> int:
        generating = sum(1 + len(s.draft) for s in ready if s.computed >= len(s.prompt))
        if not (generating and self.prefill_budget):
            return self.token_budget
        return min(self.token_budget, max(len(ready), generating + self.prefill_budget))

    def _grow_running(self) -> bool:
        """Makes room for new tokens. Returns whether any sequence was preempted for it."""
        preempted = False
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.caches.can_hold(sequence, len(sequence.tokens)):
                self.caches.hold(sequence, len(sequence.tokens))
                index += 1
            else:
                preempted = True
                self._preempt(self.running[-1])
        return preempted

    def _preempt(self, sequence: Sequence) -> None:
        """Sends a sequence back to wait. It will be computed again."""
        self.remove(sequence)
        self.add(sequence)
        self.stats.preemptions += 1

    def _admit_waiting(self) -> None:
        for sequence in self.waiting[: self.max_sequences]:
            if len(self.running) >= self.max_sequences:
                return
            hit = self.caches.find_prefix(sequence)
            if self.caches.will_extend(sequence, hit, self.running):
                continue
            if not self.caches.can_admit(sequence, hit):
                return
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=by_order)
            self.caches.admit(sequence, hit)

    def _next_chunk(self, sequence: Sequence, room: int) -> ScheduledChunk | None:
        """Returns a chunk of about `room` tokens at most, or None if its inputs are missing."""
        start = sequence.computed
        known = len(sequence.tokens)
        stop = self.caches.chunk_end(sequence, min(known, start + room))
        stop = sequence.prompt.chunk_end(start, stop)
        stop = self.inputs.ready_until(sequence, start, stop)
        if stop == start:
            return None
        draft = []
        if sequence.draft and start + 1 == known:
            draft = self._hold_draft(sequence, room - 1)
        return ScheduledChunk(sequence, start, stop + len(draft), draft)

    def _hold_draft(self, sequence: Sequence, room: int) -> list[int]:
        """Returns as much of the draft as there is room for. Nobody is preempted for one."""
        draft = sequence.draft[:room]
        stop = len(sequence.tokens) + len(draft)
        if not self.caches.can_hold(sequence, stop):
            return []
        self.caches.hold(sequence, stop)
        return draft
