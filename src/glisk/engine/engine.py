"""The step: plan, run, record, then a slice of the tower."""

import logging
import time
import traceback
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from glisk.backends.ops import Tensor
from glisk.backends.sampling import Sampled, SamplingRule
from glisk.engine.encoder_cache import EncoderCache
from glisk.engine.offload import Offload
from glisk.engine.protocols import Model
from glisk.engine.scheduler import ScheduledChunk, Scheduler, SchedulerConfig
from glisk.engine.scoring import Scorer
from glisk.engine.sequence import Sequence
from glisk.engine.stats import Stats
from glisk.errors import EngineError, GliskError, one_line
from glisk.prompt.prompt import Piece, Prompt
from glisk.step import Chunk, EmbeddingRows
from glisk.tiers.stack import TierStack

log = logging.getLogger(__name__)

# What other streams wait between tokens while a picture is encoded. A shorter slice would spend
# more of the picture's time on their decode steps.
SLICE_SECONDS = 0.04


@dataclass
class Encoding:
    """The piece that the tower is working on."""

    key: bytes
    steps: Generator[None, None, Tensor]
    result: Tensor | None = None  # Waits here while the encoder cache is full of pinned entries.


class Engine:
    """Not thread-safe: see `EngineThread`."""

    def __init__(
        self,
        model: Model,
        config: SchedulerConfig,
        encoder_cache_bytes: int,
        slice_seconds: float = SLICE_SECONDS,
        tiers: TierStack | None = None,
        pieces_ahead: int = 1,
    ) -> None:
        self.model = model
        self.stats = Stats()
        self.embeddings = EncoderCache(encoder_cache_bytes)
        self.scheduler = Scheduler(config, self.embeddings, self.stats)
        self._slice_seconds = slice_seconds
        self._scorer = Scorer(model, self.embeddings)
        self._scoring: dict[Sequence, Generator[Piece, None, Prompt]] = {}
        self._encoding: Encoding | None = None
        parts = model, self.scheduler, self.embeddings, self.stats
        self.tiers, self._offload = tiers, tiers and Offload(tiers, pieces_ahead, *parts)

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting, *self._scoring]

    def add(self, sequence: Sequence) -> None:
        if sequence.prompt.prunings:
            self._scoring[sequence] = self._scorer.pruned(sequence.prompt)
        else:
            sequence.listener.begin(sequence.prompt)
            self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._scoring.pop(sequence, None)
        self.scheduler.remove(sequence)
        if self._offload:
            self._offload.forget(sequence)

    def step(self) -> bool:
        """Whether anything advanced. If not, any sequences left wait for pixels or a tier."""
        wanted = self._score()
        plan = self.scheduler.plan()
        if plan:
            self._compute(plan)
        wanted |= {s: s.blocked_on.piece for s in self.scheduler.running if s.blocked_on}
        advanced = bool(plan)
        if self._offload:
            advanced |= self._offload.restore()
            wanted, arrived = self._offload.find_pieces(wanted)
            if arrived:
                return True
        return self._encode(wanted) or advanced

    def _score(self) -> dict[Sequence, Piece]:
        wanted = {}
        for sequence, scoring in list(self._scoring.items()):
            try:
                wanted[sequence] = next(scoring)
            except StopIteration as done:
                del self._scoring[sequence]
                sequence.start_with(done.value)
                self.add(sequence)
            except Exception as error:
                self._fail(sequence, error)
        return wanted

    def _compute(self, plan: tuple[ScheduledChunk, ...]) -> None:
        batch: dict[ScheduledChunk, SamplingRule | None] = {}
        for work in plan:
            try:
                batch[work] = work.sequence.listener.rule() if work.samples else None
            except Exception as error:
                self._fail(work.sequence, error)
        if batch:
            self._run(batch)

    def _run(self, batch: dict[ScheduledChunk, SamplingRule | None]) -> None:
        began = time.perf_counter()
        samples: Iterator[Sampled] | None
        try:
            chunks = [self._chunk(work) for work in batch]
            samples = iter(self.model.forward(chunks, [rule for rule in batch.values() if rule]))
        except Exception as error:
            samples = None
            if len(batch) == 1:
                return self._fail(next(iter(batch)).sequence, error)
        if samples is None:
            # Each goes alone, so that only the one at fault fails. By now the error has gone, and
            # with it the tensors of an attempt that ran out of memory.
            for work, rule in batch.items():
                self._run({work: rule})
            return
        per_token = (time.perf_counter() - began) / sum(work.stop - work.start for work in batch)
        for work, rule in batch.items():
            self._record(work, next(samples) if rule else None, per_token)

    def _chunk(self, work: ScheduledChunk) -> Chunk:
        sequence, start, stop = work.sequence, work.start, work.stop
        embedding_rows = [
            EmbeddingRows(
                max(span.start - start, 0),
                self.embeddings[span.piece.key],
                span.rows_within(start, stop),
                span.bidirectional,
            )
            for span in sequence.prompt.spans_within(start, stop)
        ]
        positions = sequence.prompt.positions_within(start, stop)
        ids = sequence.tokens[start:stop]
        states = sequence.state, sequence.next_state or 0
        return Chunk(start, ids, positions, embedding_rows, sequence.blocks, work.samples, states)

    def _record(
        self, work: ScheduledChunk, sampled: Sampled | None, seconds_per_token: float
    ) -> None:
        sequence, seconds = work.sequence, seconds_per_token * (work.stop - work.start)
        snapshot = self.scheduler.record(work)
        if self._offload:
            self._offload.keep_computed(work, snapshot)
        if work.start >= len(sequence.prompt):
            self.stats.generate_seconds += seconds
        else:
            self.stats.prefill_seconds += seconds
            sequence.usage.prefill_seconds += seconds
            if work.stop >= len(sequence.prompt):
                for span in sequence.prompt.spans:
                    span.piece.source.release()
        if sampled is None:
            return
        self.stats.generated_tokens += 1
        sequence.tokens.append(sampled.token)
        try:
            if not sequence.listener.accept(sampled):
                self.remove(sequence)
        except Exception as error:
            self._fail(sequence, error)

    def _encode(self, wanted: dict[Sequence, Piece]) -> bool:
        """Finishes the piece in hand, if anybody still wants it, before starting another."""
        if self._encoding and all(piece.key != self._encoding.key for piece in wanted.values()):
            self._encoding = None
        for sequence in sorted(wanted, key=lambda s: s.rank):
            piece = wanted[sequence]
            try:
                if self._encoding is None and (pixels := piece.source.request()).done():
                    steps = self.model.encode(pixels.result()[piece.index])
                    self._encoding = Encoding(piece.key, steps)
                if self._encoding and self._encoding.key == piece.key:
                    return self._advance(self._encoding, sequence)
            except Exception as error:
                self._encoding = None
                self._fail(sequence, error)
                return True
        return False

    def _advance(self, encoding: Encoding, owner: Sequence) -> bool:
        began = time.perf_counter()
        while encoding.result is None:
            try:
                next(encoding.steps)
            except StopIteration as done:
                encoding.result = done.value
            if time.perf_counter() - began >= self._slice_seconds:
                break
        seconds = time.perf_counter() - began
        self.stats.tower_seconds += seconds
        owner.usage.tower_seconds += seconds
        if encoding.result is not None and self.embeddings.can_add(encoding.result.nbytes):
            self.embeddings.add(encoding.key, encoding.result)
            self.scheduler.piece_arrived(encoding.key)
            if self._offload:
                self._offload.keep_piece(encoding.key, encoding.result)
            self.stats.pieces_encoded += 1
            owner.usage.pieces_encoded += 1
            self._encoding = None
        return True

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.remove(sequence)
        if not isinstance(error, GliskError):
            log.error("A request failed", exc_info=error)
            traceback.clear_frames(error.__traceback__)  # A handler may keep the record.
            error = EngineError(f"the request failed in the engine: {one_line(error)}")
        sequence.listener.fail(error)
