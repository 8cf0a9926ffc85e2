"""The step: plan, run, record, then a slice of encoding."""

import logging
import time
import traceback
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace

from glisk.backends.sampling import Sampled, SamplingRule
from glisk.engine.caches.group import CacheConfig
from glisk.engine.caches.manager import CacheManager
from glisk.engine.caches.offload import CacheOffload
from glisk.engine.drafts.speculator import Speculator
from glisk.engine.encoder_cache import EncoderCache
from glisk.engine.encoder_queue import EncoderQueue, EncodingError
from glisk.engine.piece_offload import PieceOffload
from glisk.engine.protocols import ModelRunner, Tap
from glisk.engine.scheduler import ScheduledChunk, Scheduler
from glisk.engine.scoring import Scorer
from glisk.engine.sequence import Sequence
from glisk.engine.shares import Shares
from glisk.engine.stats import Stats
from glisk.errors import EngineError, GliskError, one_line
from glisk.prompt.prompt import Piece, Prompt
from glisk.step import CacheKind, Chunk, ChunkResult, EmbeddingRows, Pick, Readout
from glisk.tiers.stack import TierStack

log = logging.getLogger(__name__)

NO_READOUT = Readout()
NEXT_TOKEN = Readout(rows=1)


@dataclass(frozen=True)
class EngineConfig:
    block_size: int
    cache_sizes: Mapping[CacheKind, int]  # The number of blocks of each kind that the model has.
    token_budget: int
    max_sequences: int
    encoder_cache_bytes: int
    prefix_caching: bool = True
    window: int = 0  # The longest of the sliding layers.
    pieces_ahead: int = 1  # How many of a sequence's pieces the tiers are asked for at once.
    # What other streams wait between tokens while a picture is encoded. A shorter slice would spend
    # more of the picture's time on their decode steps.
    slice_seconds: float = 0.04


@dataclass(slots=True)
class Sampling:
    """A computed chunk whose rows are being sampled, one in each round."""

    scheduled: ScheduledChunk
    result: ChunkResult
    accepted: int = 0  # How many of its guesses have proved right.


class Engine:
    """Not thread-safe: see `EngineThread`."""

    def __init__(
        self,
        model: ModelRunner,
        config: EngineConfig,
        tiers: TierStack | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.model = model
        self.tiers = tiers
        self._speculator = speculator
        self._reads_states = speculator is not None and speculator.wants_states
        self.stats = Stats()
        self.embeddings = EncoderCache(config.encoder_cache_bytes)
        cache_offload = None
        piece_offload = None
        if tiers and tiers.has_stores:
            cache_offload = CacheOffload(tiers, model)
        if tiers:
            piece_offload = PieceOffload(tiers, model, self.embeddings, config.pieces_ahead)
        caching = CacheConfig(
            config.block_size, config.prefix_caching, config.window, config.token_budget
        )
        self.caches = CacheManager(config.cache_sizes, caching, cache_offload, self.stats)
        self._encoders = EncoderQueue(model, self.embeddings, piece_offload, self.stats)
        self.scheduler = Scheduler(
            self.caches,
            self._encoders,
            self.stats,
            token_budget=config.token_budget,
            max_sequences=config.max_sequences,
        )
        self._shares = Shares(self.scheduler, config.max_sequences)
        self._slice_seconds = config.slice_seconds
        self._scorer = Scorer(model, self.embeddings)
        self._pruning: dict[Sequence, Generator[Piece, None, Prompt]] = {}

    @property
    def sequences(self) -> list[Sequence]:
        return [
            *self.scheduler.running,
            *self.scheduler.waiting,
            *self._shares.held,
            *self._pruning,
        ]

    def add(self, sequence: Sequence) -> None:
        if sequence.prompt.prunings:
            self._pruning[sequence] = self._scorer.pruned(sequence.prompt)
        else:
            sequence.begin()
            self._shares.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._pruning.pop(sequence, None)
        self._encoders.remove(sequence)
        self._shares.remove(sequence)
        if self._speculator:
            self._speculator.remove(sequence)

    def close(self) -> None:
        """Lets the models be freed as soon as the engine is dropped."""
        self.model.close()
        if self._speculator:
            self._speculator.close()

    def step(self) -> bool:
        """Returns whether anything advanced. If not, any sequences wait for pixels or a tier."""
        if self._pruning:
            self._prune()
        if self._speculator:
            self._speculator.propose(self.scheduler.running)
        plan = self.scheduler.plan()
        if plan:
            self._compute(plan)
        restored = self.caches.advance()
        encoded = self._encode()
        moved = self._shares.balance()
        return bool(plan) or restored or encoded or moved

    def _prune(self) -> None:
        """Scores the pieces that have arrived, and schedules the prompts that are now pruned."""
        for sequence, steps in list(self._pruning.items()):
            if not self._encoders.is_ready(sequence):
                continue
            try:
                self._encoders.request(sequence, next(steps))
            except StopIteration as done:
                del self._pruning[sequence]
                sequence.set_prompt(done.value)
                self.add(sequence)
            except Exception as error:
                self._fail(sequence, error)

    def _encode(self) -> bool:
        try:
            return self._encoders.advance(self._slice_seconds)
        except EncodingError as error:
            self._fail(error.sequence, error.cause)
            return True

    def _compute(self, plan: list[ScheduledChunk]) -> None:
        """Runs the plan. A chunk that reaches its sequence's last token gets a sampling rule."""
        batch: dict[ScheduledChunk, SamplingRule | None] = {}
        for scheduled in plan:
            sequence = scheduled.sequence
            if scheduled.stop < len(sequence.tokens) or not sequence.tokens_left:
                batch[scheduled] = None
            elif rule := self._next_rule(sequence):
                batch[scheduled] = rule
        if not batch or self._try_batch(batch):
            return
        # Each goes alone, so that only the one at fault fails. By now the error has gone, and with
        # it the tensors of an attempt that ran out of memory.
        for scheduled, rule in batch.items():
            self._try_batch({scheduled: rule})

    def _try_batch(self, batch: dict[ScheduledChunk, SamplingRule | None]) -> bool:
        """Runs and records the chunks. Returns False, having changed nothing, if there are several
        and the model raises.
        """
        began = time.perf_counter()
        try:
            chunks = [self._chunk(scheduled, rule is not None) for scheduled, rule in batch.items()]
            results = self.model.forward(chunks)
            rules = zip(results, batch.values(), strict=True)
            samples = self.model.sample([Pick(r.rows[0], rule) for r, rule in rules if rule])
        except Exception as error:
            if len(batch) > 1:
                return False
            (scheduled,) = batch
            self._fail(scheduled.sequence, error)
            return True
        self._count_time(list(batch), time.perf_counter() - began)
        sampling = []
        for scheduled, result in zip(batch, results, strict=True):
            if tap := _tap_of(scheduled):
                tap.receive(range(scheduled.start, scheduled.stop), result)
            if result.rows:
                sampling.append(Sampling(scheduled, result))
            else:
                self._record(scheduled, result, accepted=0)
                if scheduled.stop == len(scheduled.sequence.tokens):
                    self.remove(scheduled.sequence)
        while sampling := self._accept_round(sampling, samples):
            sampling, samples = self._sample_round(sampling)
        return True

    def _chunk(self, scheduled: ScheduledChunk, samples: bool) -> Chunk:
        sequence = scheduled.sequence
        start, stop = scheduled.start, scheduled.stop
        embedding_rows = [
            EmbeddingRows(
                offset=max(span.start - start, 0),
                embeddings=self.embeddings[span.piece.key],
                rows=span.rows_within(start, stop),
                bidirectional=span.bidirectional,
            )
            for span in sequence.prompt.spans_within(start, stop)
        ]
        readout = _readout(scheduled) if samples else NO_READOUT
        if tap := _tap_of(scheduled):
            readout = replace(tap.readout(sequence.prompt, range(start, stop)), rows=readout.rows)
        return Chunk(
            start,
            sequence.tokens[start:stop] + scheduled.draft,
            sequence.prompt.positions_within(start, stop),
            embedding_rows,
            self.caches.tables(sequence),
            replace(readout, states=True) if self._reads_states else readout,
            sequence.prompt.adapter,
        )

    def _accept_round(
        self, sampling: list[Sampling], samples: list[Sampled | GliskError]
    ) -> list[Sampling]:
        """Hands each sequence its token. Returns those whose token was the one they had guessed,
        so that their next row is valid too, and records the others.
        """
        guessed_right = []
        for item, sampled in zip(sampling, samples, strict=True):
            sequence = item.scheduled.sequence
            if isinstance(sampled, GliskError):
                self._fail(sequence, sampled)
                continue
            try:
                goes_on = self._accept(item, sampled)
            except Exception as error:
                self._fail(sequence, error)
                continue
            draft = item.scheduled.draft
            if goes_on and item.accepted < len(draft) and draft[item.accepted] == sampled.token:
                item.accepted += 1
                guessed_right.append(item)
                continue
            self._record(item.scheduled, item.result, item.accepted)
            if not goes_on:
                self.remove(sequence)
        return guessed_right

    def _accept(self, item: Sampling, sampled: Sampled) -> bool:
        sequence = item.scheduled.sequence
        if sequence.on_logits and item.result.logits is not None:
            sequence.on_logits(item.result.logits[item.accepted])
        sequence.append(sampled.token)
        self.stats.generated_tokens += 1
        return sequence.listener.accept(sampled)

    def _sample_round(
        self, sampling: list[Sampling]
    ) -> tuple[list[Sampling], list[Sampled | GliskError]]:
        """Samples the next row of each chunk. Returns the chunks that are left, and their samples.

        A listener is asked for a rule only once the token before is final. So a token gets the same
        random draw with or without guesses, and no grammar or penalty is ever rolled back.
        """
        left = []
        picks = []
        for item in sampling:
            if rule := self._next_rule(item.scheduled.sequence):
                left.append(item)
                picks.append(Pick(item.result.rows[item.accepted], rule))
        try:
            return left, self.model.sample(picks)
        except Exception as error:
            for item in left:
                self._fail(item.scheduled.sequence, error)
            return [], []

    def _next_rule(self, sequence: Sequence) -> SamplingRule | None:
        """Returns None, and fails the sequence, if its listener raises."""
        try:
            return sequence.listener.rule()
        except Exception as error:
            self._fail(sequence, error)
            return None

    def _record(self, scheduled: ScheduledChunk, result: ChunkResult, accepted: int) -> None:
        self.scheduler.record(scheduled, kept=scheduled.known_stop - scheduled.start + accepted)
        kept = scheduled.sequence.computed - scheduled.start
        if self._speculator and kept and result.states is not None:
            self._speculator.observe(scheduled.sequence, scheduled.start, result.states[:kept])
        if scheduled.draft:
            self.stats.drafts += 1
            self.stats.draft_tokens += len(scheduled.draft)
            self.stats.accepted_draft_tokens += accepted
        prompt = scheduled.sequence.prompt
        if scheduled.start < len(prompt) <= scheduled.stop:
            for span in prompt.spans:
                span.piece.source.release()

    def _count_time(self, plan: list[ScheduledChunk], seconds: float) -> None:
        per_token = seconds / sum(scheduled.stop - scheduled.start for scheduled in plan)
        for scheduled in plan:
            share = per_token * (scheduled.stop - scheduled.start)
            if scheduled.start >= len(scheduled.sequence.prompt):
                self.stats.generate_seconds += share
            else:
                self.stats.prefill_seconds += share
                scheduled.sequence.usage.prefill_seconds += share

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.remove(sequence)
        if not isinstance(error, GliskError):
            log.error("A request failed", exc_info=error)
            traceback.clear_frames(error.__traceback__)  # A handler may keep the record.
            error = EngineError(f"the request failed in the engine: {one_line(error)}")
        sequence.listener.fail(error)


def _tap_of(scheduled: ScheduledChunk) -> Tap | None:
    tap = scheduled.sequence.tap
    return tap if tap and scheduled.stop > tap.start else None


def _readout(scheduled: ScheduledChunk) -> Readout:
    """Asks for the logits of the last known token, and of each guess."""
    on_host = scheduled.sequence.on_logits is not None
    if not scheduled.draft and not on_host:
        return NEXT_TOKEN
    return Readout(rows=1 + len(scheduled.draft), logits=on_host)
