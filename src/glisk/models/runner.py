"""A loaded model, as the engine drives it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from glisk.backends.ops import Ops, Tensor
from glisk.backends.sampling import SampledToken, SamplingRule, TokenLogprob
from glisk.errors import EngineError, GliskError
from glisk.models.encoder import Encoder
from glisk.models.stack import Stack, all_rows
from glisk.prompt.prompt import Adapter, PieceData
from glisk.step import CacheKind, Chunk, ChunkResult, LogprobTargets, PendingTokens, SampleRequest
from glisk.utils.types import Floats

WIDTH_BYTES = 4  # Serialized embeddings begin with their width.
SCORED_ROWS = 64  # Rows scored at a time. With the largest vocabulary their logits take 67 MB.


class LocalModelRunner:
    """The `ModelRunner` of a model that is wholly in this process."""

    _logits: Tensor  # Of the latest `forward`.

    def __init__(self, decoder: Stack, encoders: Mapping[str, Encoder]) -> None:
        self.ops = decoder.ops
        self.decoder = decoder
        self.encoders = encoders

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        self._logits, hidden, attention, emissions = self.decoder.forward(chunks)
        states = None
        if hidden is not None and any(c.readout.states or c.readout.vectors for c in chunks):
            states = self.decoder.states(hidden)
        results = []
        rows = range(0)
        tokens = slice(0, 0)
        for number, chunk in enumerate(chunks):
            readout = chunk.readout
            rows = range(rows.stop, rows.stop + readout.rows)
            tokens = slice(tokens.stop, tokens.stop + len(chunk.token_ids))
            result = ChunkResult(rows, attention=attention.get(number))
            if emissions:
                result.emissions = emissions[number]
            if readout.logits:
                result.logits = self._copy(self._logits, rows)
            if readout.states and states is not None:
                result.states = states[tokens]
            if readout.vectors and states is not None:
                result.vectors = self._copy(states[tokens], readout.vectors)
            if readout.targets and hidden is not None:
                result.scores = self._score(hidden[tokens], readout.targets, chunk.adapter)
            results.append(result)
        return results

    def _copy(self, x: Tensor, rows: range) -> Floats:
        return self.ops.numpy(x[rows.start : rows.stop]).copy()

    def _score(
        self, hidden: Tensor, targets: LogprobTargets, adapter: Adapter | None
    ) -> list[tuple[TokenLogprob, ...]]:
        """Returns the logprobs of the prompt's tokens, from their hidden states."""
        self.ops.use_adapters(all_rows(adapter))
        rules = [SamplingRule(forced=t, logprobs=targets.alternatives) for t in targets.tokens]
        scores = []
        for start in range(0, len(rules), SCORED_ROWS):
            batch = rules[start : start + SCORED_ROWS]
            logits = self.decoder.logits(hidden[start : start + len(batch)])
            for sampled in self.ops.sample(logits, batch):
                if sampled is None:
                    raise EngineError("the model gave no finite logits for a token of the prompt")
                scores.append(sampled.scores)
        return scores

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampledToken | GliskError]:
        rules = [request.rule for request in requests]
        return _with_errors(self.ops.sample(self._logits_for(requests), rules))

    def start_sampling(self, requests: Sequence[SampleRequest]) -> PendingTokens:
        rules = [request.rule for request in requests]
        wait = self.ops.start_sampling(self._logits_for(requests), rules)
        return lambda: _with_errors(wait())

    def _logits_for(self, requests: Sequence[SampleRequest]) -> Tensor:
        rows = [request.row for request in requests]
        if rows == list(range(self._logits.shape[0])):
            return self._logits
        return self.ops.take(self._logits, rows)

    def encode(
        self, encoder: str, pieces: Sequence[PieceData], adapter: Adapter | None = None
    ) -> Generator[None, None, list[Tensor]]:
        steps = self.encoders[encoder].encode(pieces)
        while True:
            self.ops.use_adapters(all_rows(adapter))  # Other work runs during each pause.
            try:
                next(steps)
            except StopIteration as done:
                self.ops.synchronize()
                embeddings: list[Tensor] = done.value
                return embeddings
            yield

    def features(self, embeddings: Tensor) -> Floats:
        return self.ops.numpy(embeddings[:, : self.decoder.config.hidden_size])

    def serialize(self, embeddings: Tensor) -> bytes:
        return serialize_embeddings(self.ops, embeddings)

    def deserialize(self, value: bytes) -> Tensor:
        width = int.from_bytes(value[:WIDTH_BYTES], "little")
        values = np.frombuffer(value, "<f4", offset=WIDTH_BYTES).astype(np.float32)
        return self.ops.tensor(values.reshape(-1, width))

    def block_bytes(self, kind: CacheKind) -> int:
        return self.decoder.config.block_bytes(kind, self.ops)

    def read_blocks(self, kind: CacheKind, blocks: Sequence[int]) -> Callable[[], list[bytes]]:
        if not (caches := self.decoder.caches(kind)):  # Only other stages have such layers.
            return lambda: [b""] * len(blocks)
        wait_for_copy = self.ops.read_blocks(caches, blocks)
        return lambda: [block.tobytes() for block in wait_for_copy()]

    def write_blocks(self, kind: CacheKind, blocks: Sequence[int], values: Sequence[bytes]) -> None:
        if caches := self.decoder.caches(kind):
            data = np.stack([np.frombuffer(value, np.uint8) for value in values])
            self.ops.write_blocks(caches, blocks, data)

    def on_device(self) -> AbstractContextManager[object]:
        return self.ops.on_device()

    def require_working(self) -> None:
        self.ops.require_working()

    def close(self) -> None:
        self.ops.drop_graphs()
        self.ops.use_adapters(())


def _with_errors(samples: Sequence[SampledToken | None]) -> list[SampledToken | GliskError]:
    """Replaces each failed sample by an error."""
    cause = "the model gave no finite logit for any allowed token"
    return [sampled or EngineError(cause) for sampled in samples]


def serialize_embeddings(ops: Ops, embeddings: Tensor) -> bytes:
    """Returns the width, then the values in float32, which holds any back end's exactly."""
    values = ops.numpy(embeddings).astype("<f4")
    return int(values.shape[1]).to_bytes(WIDTH_BYTES, "little") + values.tobytes()
