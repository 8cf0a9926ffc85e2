"""Runs a step's chunks on the model, and hands the sampled tokens to their sequences."""

import time
import traceback
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from glisk.backends.sampling import SampledToken
from glisk.engine.caches.manager import CacheManager
from glisk.engine.drafts.speculator import Speculator
from glisk.engine.encoder.cache import EncoderCache
from glisk.engine.protocols import ModelRunner, PromptReader
from glisk.engine.scheduler import ScheduledChunk, Scheduler
from glisk.engine.sequence import Sequence
from glisk.engine.stats import EngineStats
from glisk.errors import GliskError
from glisk.step import Chunk, ChunkResult, EmbeddingRows, PendingTokens, Readout, SampleRequest

NO_READOUT = Readout()
NEXT_TOKEN = Readout(rows=1)

# The sequences that are over, each with its error if it failed.
FinishedSequences: TypeAlias = dict[Sequence, Exception | None]


@dataclass(slots=True, eq=False)
class SamplingChunk:
    """A computed chunk whose rows are being sampled, one in each round."""

    scheduled: ScheduledChunk
    result: ChunkResult
    accepted: int = 0  # How many of its draft tokens have proved right.


SampledRound: TypeAlias = dict[SamplingChunk, SampledToken | GliskError]


class PendingStep(NamedTuple):
    """A step whose tokens the device is still choosing."""

    requests: dict[Sequence, tuple[int, SamplingChunk]]  # With their places among the samples.
    wait: PendingTokens


@dataclass(eq=False)
class Executor:
    """Runs a step's plan on the model, and samples its tokens.

    If it `overlaps`, a step's tokens are left pending, and collected only once the next step is
    queued behind them. So the device has work while the host parses, plans and builds rules. A
    sequence that turns out to have ended was then computed one token too far, which nobody sees.

    A listener is asked for a rule only once the token before is final. So a token gets the same
    random draw with or without drafts or overlap, and no grammar or penalty is ever rolled back.
    """

    model: ModelRunner
    scheduler: Scheduler
    caches: CacheManager
    embeddings: EncoderCache
    speculator: Speculator | None
    stats: EngineStats
    overlaps: bool

    def __post_init__(self) -> None:
        self._reads_states = self.speculator is not None and self.speculator.wants_states
        self._pending: PendingStep | None = None
        self._endings: FinishedSequences = {}

    @property
    def has_pending(self) -> bool:
        return self._pending is not None

    def remove(self, sequence: Sequence) -> None:
        if self._pending:
            self._pending.requests.pop(sequence, None)

    def run(self, plan: list[ScheduledChunk]) -> FinishedSequences:
        """Runs and records the chunks, and collects the tokens of the step before."""
        self._endings = {}
        if not (plan and self._try_batch(plan)):
            self._collect()
            # Each goes alone, so that only the one at fault fails. By now the error has gone, and
            # with it the tensors of an attempt that ran out of memory.
            for scheduled in plan:
                if scheduled.sequence not in self._endings:
                    self._try_batch([scheduled])
        endings, self._endings = self._endings, {}
        return endings

    def _try_batch(self, plan: list[ScheduledChunk]) -> bool:
        """Runs the chunks together. Returns False, having changed nothing, if several raise."""
        began = time.perf_counter()
        try:
            results = self.model.forward([self._chunk(scheduled) for scheduled in plan])
        except Exception as error:
            if len(plan) > 1:
                return False
            self._collect()
            self._fail(plan[0].sequence, error)
            return True
        self._collect()
        sampling = self._take_results(plan, results)
        if not self._leave_pending(sampling):
            while sampling:
                sampling = self._sample_round(sampling)
        self._count_time(plan, time.perf_counter() - began)
        return True

    def _chunk(self, scheduled: ScheduledChunk) -> Chunk:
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
        readout = _readout(scheduled)
        if reader := _prompt_reader_of(scheduled):
            wanted = reader.readout(sequence.prompt, range(start, stop))
            readout = replace(wanted, rows=readout.rows)
        return Chunk(
            start,
            sequence.tokens[start:stop] + scheduled.draft,
            sequence.prompt.positions_within(start, stop),
            embedding_rows,
            self.caches.tables(sequence),
            replace(readout, states=True) if self._reads_states else readout,
            sequence.prompt.adapter,
        )

    def _take_results(
        self, plan: list[ScheduledChunk], results: list[ChunkResult]
    ) -> list[SamplingChunk]:
        """Returns the chunks that have rows to sample, and records the others."""
        sampling = []
        for scheduled, result in zip(plan, results, strict=True):
            sequence = scheduled.sequence
            if sequence in self._endings:
                continue
            if prompt_reader := _prompt_reader_of(scheduled):
                prompt_reader.receive(range(scheduled.start, scheduled.stop), result)
            if result.rows:
                sampling.append(SamplingChunk(scheduled, result))
                continue
            self._record(SamplingChunk(scheduled, result))
            if scheduled.stop == len(sequence.tokens):
                self._endings[sequence] = None
        return sampling

    def _leave_pending(self, sampling: list[SamplingChunk]) -> bool:
        """Samples without waiting, unless drafts need the tokens. Returns whether it did."""
        if not (self.overlaps and sampling) or any(item.scheduled.draft for item in sampling):
            return False
        if self.speculator and self.speculator.expects_drafts(self.scheduler.running):
            return False
        requests = self._sample_requests(sampling)
        try:
            wait = self.model.start_sampling(list(requests.values()))
        except Exception:
            self._accept_round(self._sample_each(requests))
            return True
        places = {item.scheduled.sequence: (place, item) for place, item in enumerate(requests)}
        self._pending = PendingStep(places, wait)
        for sequence, (place, item) in places.items():
            self._record(item)
            if sequence.tokens_left > 1:
                sequence.append_pending(place)
        return True

    def _collect(self) -> None:
        """Waits for any pending tokens, and hands them over. An error here is the device's."""
        if self._pending is None:
            return
        requests, wait = self._pending
        self._pending = None
        samples = wait()
        for place, item in requests.values():
            self._accept(item, samples[place])

    def _sample_requests(self, sampling: list[SamplingChunk]) -> dict[SamplingChunk, SampleRequest]:
        """Asks for each chunk's next rule. A sequence whose listener raises fails."""
        requests = {}
        for item in sampling:
            sequence = item.scheduled.sequence
            row = item.result.rows[item.accepted]
            try:
                requests[item] = SampleRequest(row, sequence.listener.rule())
            except Exception as error:
                self._fail(sequence, error)
        return requests

    def _sample_round(self, sampling: list[SamplingChunk]) -> list[SamplingChunk]:
        """Samples the next row of each chunk. Returns those that have another valid row."""
        requests = self._sample_requests(sampling)
        try:
            samples = dict(zip(requests, self.model.sample(list(requests.values())), strict=True))
        except Exception:
            samples = self._sample_each(requests)
        return self._accept_round(samples)

    def _sample_each(self, requests: dict[SamplingChunk, SampleRequest]) -> SampledRound:
        """Samples the rows one at a time, so that only the one at fault fails."""
        samples = {}
        for item, pick in requests.items():
            try:
                (samples[item],) = self.model.sample([pick])
            except Exception as error:
                self._fail(item.scheduled.sequence, error)
        return samples

    def _accept_round(self, samples: SampledRound) -> list[SamplingChunk]:
        """Hands each sequence its token. Returns those whose token was the drafted one, so that
        their next row is valid too, and records the others.
        """
        verified = []
        for item, sampled in samples.items():
            sequence = item.scheduled.sequence
            self._accept(item, sampled)
            drafted = item.scheduled.draft[item.accepted : item.accepted + 1]
            if sequence not in self._endings and drafted == sequence.tokens[-1:]:
                item.accepted += 1
                verified.append(item)
            elif self._endings.get(sequence) is None:
                self._record(item)
        return verified

    def _accept(self, item: SamplingChunk, sampled: SampledToken | GliskError) -> None:
        sequence = item.scheduled.sequence
        if isinstance(sampled, GliskError):
            self._fail(sequence, sampled)
            return
        try:
            sequence.append(sampled.token)
            self.stats.generated_tokens += 1
            if not sequence.listener.accept(sampled):
                self._endings[sequence] = None
        except Exception as error:
            self._fail(sequence, error)

    def _record(self, item: SamplingChunk) -> None:
        scheduled = item.scheduled
        sequence = scheduled.sequence
        self.scheduler.record(scheduled, scheduled.known_stop - scheduled.start + item.accepted)
        kept = sequence.computed - scheduled.start
        if self.speculator and kept and item.result.states is not None:
            self.speculator.observe(sequence, scheduled.start, item.result.states[:kept])
        if scheduled.draft:
            self.stats.drafts += 1
            self.stats.draft_tokens += len(scheduled.draft)
            self.stats.accepted_draft_tokens += item.accepted
        if scheduled.start < len(sequence.prompt) <= scheduled.stop:
            for span in sequence.prompt.spans:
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
        traceback.clear_frames(error.__traceback__)  # Their tensors may be what fills the memory.
        self._endings.setdefault(sequence, error)


def _prompt_reader_of(scheduled: ScheduledChunk) -> PromptReader | None:
    prompt_reader = scheduled.sequence.prompt_reader
    return prompt_reader if prompt_reader and scheduled.stop > prompt_reader.start else None


def _readout(scheduled: ScheduledChunk) -> Readout:
    """Asks for the logits of the last known token and of each draft token, if the chunk has any."""
    sequence = scheduled.sequence
    if scheduled.stop < len(sequence.tokens) or not sequence.tokens_left:
        return NO_READOUT
    return Readout(rows=1 + len(scheduled.draft)) if scheduled.draft else NEXT_TOKEN
