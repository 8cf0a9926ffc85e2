"""Embeds and scores any number of inputs, keeping the engine full."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from glisk.backends.ops import Floats
from glisk.config.params import PoolingParams
from glisk.engine.sequence import Sequence as EngineSequence
from glisk.errors import EngineError, InputError, error_context
from glisk.inputs.conversation import Conversation
from glisk.models.pooling import Pooling
from glisk.prompt.prompt import Adapter
from glisk.runtime.runtime import Runtime
from glisk.runtime.stats import RequestStats
from glisk.tasks.pooling.inputs import PromptInput, paired, query_for_each
from glisk.tasks.pooling.prompts import PoolingPrompts
from glisk.tasks.pooling.reader import PoolingReader
from glisk.tasks.pooling.results import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from glisk.utils.interrupts import Interrupt, never_interrupt, result_of

TEXT_BATCH = 512


class PoolingResult(NamedTuple):
    vector: Floats  # Before any activation.
    token_ids: list[int]
    cached_tokens: int


class PoolingSequence(NamedTuple):
    """A sequence and its reader. If each held the other, their files would outlive the call."""

    reading: PoolingReader
    sequence: EngineSequence


@dataclass(frozen=True)
class Pooler:
    """Serves one call. Links must have been fetched. `advance` and `on_finish` are called for each
    finished prompt.
    """

    runtime: Runtime
    params: PoolingParams = field(default_factory=PoolingParams)
    adapter: Adapter | None = None
    priority: int = 0
    interrupt: Interrupt = never_interrupt
    advance: Callable[[int], None] = lambda _: None
    on_finish: Callable[[RequestStats], None] = lambda _: None

    @property
    def pooling(self) -> Pooling:
        if self.runtime.pooling is None:
            raise InputError("this model is not loaded to embed or score; use --runner pooling")
        return self.runtime.pooling

    def require_embedder(self) -> None:
        if self.pooling.is_reranker:
            raise InputError("this model is a reranker: it scores pairs, and embeds nothing")

    def embed(self, inputs: Sequence[PromptInput]) -> list[EmbeddingRequestOutput]:
        self.require_embedder()
        results = []
        for whole, ids, cached in self._pool(inputs, "input"):
            vector = self._shortened(whole)
            embedding = _unit(vector) if self._activates else vector
            results.append(EmbeddingRequestOutput(EmbeddingOutput(embedding.tolist()), ids, cached))
        return results

    def score(
        self, queries: Sequence[Conversation], documents: Sequence[Conversation]
    ) -> list[ScoringRequestOutput]:
        """A reranker reads each pair together. An embedder gives their cosine."""
        numbers = query_for_each(queries, documents)
        if not self.pooling.is_reranker:
            embedded = list(self._pool(queries, "query"))
            pooled = zip(numbers, self._pool(documents, "document"), strict=True)
            return [self._cosine(embedded[number], document) for number, document in pooled]
        pairs = [paired(queries[n], each) for n, each in zip(numbers, documents, strict=True)]
        results = []
        for (logit,), ids, cached in self._pool(pairs, "document"):
            score = (1 + math.tanh(logit / 2)) / 2 if self._activates else float(logit)
            results.append(ScoringRequestOutput(ScoringOutput(score), ids, cached))
        return results

    @property
    def _activates(self) -> bool:
        chosen = self.params.use_activation
        return self.pooling.activates if chosen is None else chosen

    def _shortened(self, vector: Floats) -> Floats:
        if (self.params.dimensions or 0) > len(vector):
            raise InputError(f"dimensions must be at most {len(vector)} for this model")
        return vector[: self.params.dimensions]

    def _cosine(self, query: PoolingResult, document: PoolingResult) -> ScoringRequestOutput:
        products = _unit(self._shortened(query.vector)) * _unit(self._shortened(document.vector))
        return ScoringRequestOutput(
            ScoringOutput(float(products.sum())),
            query.token_ids + document.token_ids,
            query.cached_tokens + document.cached_tokens,
        )

    def _pool(self, inputs: Sequence[PromptInput], name: str) -> Iterator[PoolingResult]:
        """Texts go in large batches, since work on this thread stalls the kernels' threads. Files
        go one by one, so that some are decoded while others are encoded.
        """
        self.runtime.require_own_process()
        has_files = any(given.media for given in inputs)
        size = 1 if has_files else TEXT_BATCH
        ahead = 2 * self.runtime.max_num_seqs if has_files else 0
        sequences = self._sequences(inputs, name)
        started: deque[PoolingSequence] = deque()
        try:
            while batch := list(islice(sequences, size)):
                started += batch
                self.runtime.thread.add(sequence for _, sequence in batch)
                yield from self._finish_all_but(ahead, started)
            yield from self._finish_all_but(0, started)
        finally:
            for _, sequence in started:
                self.runtime.thread.cancel(sequence)

    def _sequences(self, inputs: Sequence[PromptInput], name: str) -> Iterator[PoolingSequence]:
        prompts = PoolingPrompts(self.runtime, self.pooling)
        group = object()
        for number, given in enumerate(inputs):
            self.interrupt()
            began = time.perf_counter()
            with error_context(f"{name} {number}" if len(inputs) > 1 else f"the {name}"):
                prompt = prompts.build(given, self.params, self.interrupt)
            reading = PoolingReader(prompt.adapted(self.adapter), self.pooling)
            reading.stats.times.media_seconds = time.perf_counter() - began
            sequence = EngineSequence(
                reading.prompt,
                reading,
                self.priority,
                max_tokens=0,
                group=group,
                prompt_reader=reading,
            )
            yield PoolingSequence(reading, sequence)

    def _finish_all_but(
        self, count: int, started: deque[PoolingSequence]
    ) -> Iterator[PoolingResult]:
        if len(started) > count:
            result_of(
                started[-count - 1].reading.total, self.interrupt
            )  # One wait, for nearly all.
        while len(started) > count:
            yield self._finish(*started[0])
            started.popleft()

    def _finish(self, reading: PoolingReader, sequence: EngineSequence) -> PoolingResult:
        total = result_of(reading.total, self.interrupt)
        vector = self.pooling.finish(total, len(reading.prompt))
        if not np.isfinite(vector).all():
            raise EngineError("the model gave values that are not finite")
        self.advance(1)
        reading.stats.add(len(reading.prompt), 0, sequence.usage)
        self.on_finish(reading.stats)
        cached = sequence.usage.cached_tokens or 0
        return PoolingResult(vector, reading.prompt.token_ids.tolist(), cached)


def _unit(vector: Floats) -> Floats:
    return vector / np.float32(max(math.sqrt(np.square(vector).sum()), 1e-12))
