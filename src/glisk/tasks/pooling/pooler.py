"""Embeds and scores any number of inputs, keeping the engine full."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from glisk.config.params import PoolingParams
from glisk.engine.sequence import Sequence as EngineSequence
from glisk.errors import EngineError, InputError, error_context
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.loading.tasks import Task, require_task
from glisk.models.pooling import Pooling
from glisk.outputs.results import RequestMetrics
from glisk.prompt.prompt import Adapter, Prompt
from glisk.runtime.handles import FutureListener, SequenceHandle
from glisk.runtime.runtime import Runtime
from glisk.runtime.stats import RequestStats
from glisk.step import ChunkResult, Readout
from glisk.tasks.pooling.inputs import CONTENT, PromptInput, query_for_each
from glisk.tasks.pooling.prompts import PoolingPrompts
from glisk.tasks.pooling.results import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from glisk.utils.in_order import in_order
from glisk.utils.interrupts import Interrupt, never_interrupt
from glisk.utils.types import Floats

TEXT_BATCH = 512


class PoolingResult(NamedTuple):
    vector: Floats  # Before any activation.
    token_ids: list[int]
    cached_tokens: int


class PoolingReader(FutureListener[Floats]):
    """The `PromptReader` that pools a prompt's states, chunk by chunk."""

    def __init__(self, prompt: Prompt, pooling: Pooling) -> None:
        super().__init__()
        self._length = prompt.pruned_length
        self._pooling = pooling
        self._unread = pooling.rows(prompt.pruned_length)
        self._total: Floats | None = None

    @property
    def start(self) -> int:
        return self._unread.start if self._unread else self._length

    def readout(self, prompt: Prompt, tokens: range) -> Readout:
        first = self._unread.start - tokens.start
        return Readout(vectors=range(first, min(first + len(self._unread), len(tokens))))

    def receive(self, tokens: range, result: ChunkResult) -> None:
        assert result.vectors is not None
        self._total = self._pooling.add(self._total, result.vectors)
        self._unread = self._unread[len(result.vectors) :]
        if not self._unread:
            self.future.set_result(self._total)


@dataclass(frozen=True)
class Pooler:
    """Embeds or scores the inputs of one call, whose URLs must have been fetched.

    `advance` and `on_finish` are called for each finished prompt.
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
        require_task(self.runtime.tasks, Task.SCORE)
        assert self.runtime.pooling
        return self.runtime.pooling

    def embed(self, inputs: Sequence[PromptInput]) -> list[EmbeddingRequestOutput]:
        require_task(self.runtime.tasks, Task.EMBED)
        results = []
        for whole, ids, cached in self._pool(inputs, "input"):
            vector = self._shortened(whole)
            embedding = _unit(vector) if self._activates else vector
            results.append(EmbeddingRequestOutput(EmbeddingOutput(embedding.tolist()), ids, cached))
        return results

    def unit_vectors(self, contents: Sequence[str | Media]) -> Floats:
        """Returns a row of length 1 for each text or file."""
        require_task(self.runtime.tasks, Task.EMBED)
        inputs = [Conversation([Turn(CONTENT, [each])], PromptOptions()) for each in contents]
        return np.array([_unit(result.vector) for result in self._pool(inputs, "input")])

    def embed_whole(self, text: str) -> list[float]:
        """Embeds a text of any length. One that is too long gets the mean of its parts' vectors."""
        parts = PoolingPrompts(self.runtime, self.pooling).parts(text, self.params, self.interrupt)
        vectors = [result.outputs.embedding for result in self.embed(parts)]
        if len(vectors) == 1:
            return vectors[0]
        mean: Floats = np.array(vectors, np.float32).mean(axis=0)
        embedding: list[float] = (_unit(mean) if self._activates else mean).tolist()
        return embedding

    def score(
        self, queries: Sequence[Conversation], documents: Sequence[Conversation]
    ) -> list[ScoringRequestOutput]:
        """Scores each document against its query: by a reranker, or by an embedder's cosine.

        A text that is too long for a reranker gets the score of its best part.
        """
        numbers = query_for_each(queries, documents)
        builder = PoolingPrompts(self.runtime, self.pooling)
        queries = [builder.cut(each, self.params.max_tokens_per_query) for each in queries]
        documents = [builder.cut(each, self.params.max_tokens_per_doc) for each in documents]
        if not self.pooling.is_reranker:
            embedded = list(self._pool(queries, "query"))
            pooled = zip(numbers, self._pool(documents, "document"), strict=True)
            return [self._cosine(embedded[number], document) for number, document in pooled]
        parts: list[list[Conversation]] = []
        for number, document in zip(numbers, documents, strict=True):
            self.interrupt()
            with error_context(_place("document", len(parts), len(documents))):
                parts.append(builder.pairs(queries[number], document, self.params, self.interrupt))
        owners = [number for number, own in enumerate(parts) for _ in own]
        pooled_parts = self._pool([pair for own in parts for pair in own], "document", owners)
        with contextlib.closing(pooled_parts):
            return [self._best(list(islice(pooled_parts, len(own)))) for own in parts]

    def _best(self, parts: Sequence[PoolingResult]) -> ScoringRequestOutput:
        logit = max(float(part.vector[0]) for part in parts)
        return ScoringRequestOutput(
            ScoringOutput((1 + math.tanh(logit / 2)) / 2 if self._activates else logit),
            [token for part in parts for token in part.token_ids],
            sum(part.cached_tokens for part in parts),
        )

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

    def _pool(
        self, inputs: Sequence[PromptInput], name: str, numbers: Sequence[int] = ()
    ) -> Generator[PoolingResult, None, None]:
        """Yields each input's pooled vector. `numbers` are theirs in errors, if not their places.

        Texts go in large batches, since work on this thread stalls the kernels' threads. Files go
        one by one, so that some are decoded while others are encoded.
        """
        self.runtime.require_own_process()
        has_files = any(given.media for given in inputs)
        depth = 2 * self.runtime.max_num_seqs if has_files else 1
        media_seconds: deque[float] = deque()
        prompts = self._prompts(inputs, name, numbers or range(len(inputs)), media_seconds)
        submitted = self._submit(prompts, 1 if has_files else TEXT_BATCH)
        with contextlib.closing(in_order(submitted, depth)) as handles:
            for handle in handles:
                for sequence, total in zip(handle.sequences, handle.results(), strict=True):
                    yield self._finish(sequence, total, media_seconds.popleft())

    def _prompts(
        self,
        inputs: Sequence[PromptInput],
        name: str,
        numbers: Sequence[int],
        seconds: deque[float],
    ) -> Iterator[Prompt]:
        """Yields each input's prompt, and appends to `seconds` how long it took to build."""
        builder = PoolingPrompts(self.runtime, self.pooling)
        for number, given in zip(numbers, inputs, strict=True):
            self.interrupt()
            began = time.perf_counter()
            with error_context(_place(name, number, numbers[-1] + 1)):
                prompt = builder.build(given, self.params, self.interrupt)
            seconds.append(time.perf_counter() - began)
            yield prompt.adapted(self.adapter)

    def _submit(self, prompts: Iterator[Prompt], size: int) -> Iterator[SequenceHandle[Floats]]:
        group = object()
        while batch := list(islice(prompts, size)):
            readers = [PoolingReader(prompt, self.pooling) for prompt in batch]
            sequences = [
                EngineSequence(
                    prompt, reader, self.priority, max_tokens=0, group=group, prompt_reader=reader
                )
                for prompt, reader in zip(batch, readers, strict=True)
            ]
            futures = [reader.future for reader in readers]
            yield self.runtime.submit_sequences(sequences, futures, self.interrupt)

    def _finish(
        self, sequence: EngineSequence, total: Floats, media_seconds: float
    ) -> PoolingResult:
        vector = self.pooling.finish(total, len(sequence.prompt))
        if not np.isfinite(vector).all():
            raise EngineError("the model gave values that are not finite")
        self.advance(1)
        stats = RequestStats(RequestMetrics(media_seconds=media_seconds))
        stats.add(len(sequence.prompt), 0, sequence.usage)
        self.on_finish(stats)
        return PoolingResult(vector, sequence.tokens, sequence.usage.cached_tokens or 0)


def _place(name: str, number: int, count: int) -> str:
    return f"{name} {number}" if count > 1 else f"the {name}"


def _unit(vector: Floats) -> Floats:
    return vector / np.float32(max(math.sqrt(np.square(vector).sum()), 1e-12))
