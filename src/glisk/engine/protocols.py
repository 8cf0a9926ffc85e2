"""The interfaces between the engine and the model, and between the engine and a request."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from glisk.backends.ops import Tensor
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.errors import GliskError
from glisk.prompt.prompt import Adapter, PieceData, Prompt
from glisk.step import CacheKind, Chunk, ChunkResult, PendingTokens, Readout, SampleRequest
from glisk.utils.types import Floats


class ModelRunner(Protocol):
    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """Computes the chunks as one batch. Running it again gives the same result."""

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampledToken | GliskError]:
        """Chooses a token for each request, from the logits of the latest `forward`."""

    def start_sampling(self, requests: Sequence[SampleRequest]) -> PendingTokens:
        """Queues what `sample` does. The result waits for it. Until the next call, a chunk's last
        token may be a `pending_token` of these requests.
        """

    def encode(
        self, encoder: str, pieces: Sequence[PieceData], adapter: Adapter | None = None
    ) -> Generator[None, None, list[Tensor]]:
        """Returns each piece's embeddings, one row per token. Yields every few milliseconds."""

    def features(self, embeddings: Tensor) -> Floats:
        """Returns the part of the embeddings that pruning compares."""

    def serialize(self, embeddings: Tensor) -> bytes: ...

    def deserialize(self, value: bytes) -> Tensor: ...

    def block_bytes(self, kind: CacheKind) -> int:
        """Returns the size of one block, over all the layers of this kind."""

    def read_blocks(self, kind: CacheKind, blocks: Sequence[int]) -> Callable[[], Sequence[bytes]]:
        """Starts to copy the blocks as they are now. The result waits for them, on any thread."""

    def write_blocks(self, kind: CacheKind, blocks: Sequence[int], values: Sequence[bytes]) -> None:
        """Copies values that `read_blocks` returned into these blocks."""

    def on_device(self) -> AbstractContextManager[object]:
        """A thread makes the other calls within this block."""

    def require_working(self) -> None:
        """Raises if an error has left the model unable to run at all."""

    def close(self) -> None:
        """Lets the weights and caches be freed as soon as the runner is dropped."""


class SequenceListener(Protocol):
    """Steers one answer and receives its tokens. It is called on the engine's thread."""

    def begin(self, prompt: Prompt) -> None:
        """Receives the final prompt, once any pruning is done."""

    def rule(self) -> SamplingRule:
        """Returns how to choose the next token. It is called once per token."""

    def accept(self, sampled: SampledToken) -> bool:
        """Receives the next token. Returns whether the answer goes on."""

    def fail(self, error: GliskError) -> None: ...


class PromptReader(Protocol):
    """Reads more of a prompt's tokens than their logits. It is called on the engine's thread."""

    @property
    def start(self) -> int:
        """The first token that it has yet to read. None from there on comes from a cache."""

    def readout(self, prompt: Prompt, tokens: range) -> Readout:
        """Returns what it wants of a chunk that ends past `start`."""

    def receive(self, tokens: range, result: ChunkResult) -> None: ...
