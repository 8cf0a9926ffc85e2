"""A loaded model, as the engine drives it."""

from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np

from glisk.backends.ops import Floats, Ops, Tensor
from glisk.backends.sampling import Sampled
from glisk.errors import EngineError, GliskError
from glisk.models.family import Encoder
from glisk.models.stack import Stack
from glisk.prompt.prompt import PieceData
from glisk.step import CacheKind, Chunk, ChunkResult, Pick

WIDTH_BYTES = 4


class Network:
    """The `ModelRunner` of a model that is all in this process."""

    _logits: Tensor  # Of the latest `forward`.

    def __init__(self, decoder: Stack, encoders: Mapping[str, Encoder]) -> None:
        self.ops = decoder.ops
        self.decoder = decoder
        self.encoders = encoders

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        self._logits, states, attention = self.decoder.forward(chunks)
        results = []
        start = 0
        first_token = 0
        for number, chunk in enumerate(chunks):
            stop = start + chunk.readout.rows
            result = ChunkResult(range(start, stop), attention=attention.get(number))
            if chunk.readout.logits:
                result.logits = self.ops.numpy(self._logits[start:stop]).copy()
            if chunk.readout.states and states is not None:
                result.states = states[first_token : first_token + len(chunk.token_ids)]
            results.append(result)
            start = stop
            first_token += len(chunk.token_ids)
        return results

    def sample(self, picks: Sequence[Pick]) -> list[Sampled | GliskError]:
        logits = self._logits
        rows = [pick.row for pick in picks]
        if rows != list(range(logits.shape[0])):
            logits = self.ops.take(logits, rows)
        return [
            sampled or EngineError("the model gave no finite logit for any allowed token")
            for sampled in self.ops.sample(logits, [pick.rule for pick in picks])
        ]

    def encode(self, encoder: str, data: PieceData) -> Generator[None, None, Tensor]:
        return self.encoders[encoder].encode(data)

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
        wait_for_copy = self.ops.read_blocks(self.decoder.caches(kind), blocks)
        return lambda: [block.tobytes() for block in wait_for_copy()]

    def write_blocks(self, kind: CacheKind, blocks: Sequence[int], values: Sequence[bytes]) -> None:
        data = np.stack([np.frombuffer(value, np.uint8) for value in values])
        self.ops.write_blocks(self.decoder.caches(kind), blocks, data)

    def close(self) -> None:
        self.ops.drop_recordings()


def serialize_embeddings(ops: Ops, embeddings: Tensor) -> bytes:
    """Returns the width, then the values in float32, which holds any back end's exactly."""
    values = ops.numpy(embeddings).astype("<f4")
    return int(values.shape[1]).to_bytes(WIDTH_BYTES, "little") + values.tobytes()


def run_to_end(steps: Generator[None, None, Tensor]) -> Tensor:
    """Finishes an encoding without pausing."""
    try:
        while True:
            next(steps)
    except StopIteration as done:
        embeddings: Tensor = done.value
        return embeddings
