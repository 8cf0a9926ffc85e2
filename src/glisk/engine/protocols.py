"""What the engine drives, and whom it answers to."""

from collections.abc import Callable, Generator
from collections.abc import Sequence as Many
from typing import Protocol

from glisk.backends.ops import Floats, Tensor
from glisk.backends.sampling import Sampled, SamplingRule
from glisk.errors import GliskError
from glisk.prompt.prompt import Pixels, Prompt
from glisk.step import Chunk


class Model(Protocol):
    def forward(self, chunks: Many[Chunk], rules: Many[SamplingRule]) -> list[Sampled]:
        """Computes the chunks, and samples by one rule for each that wants logits.
        Running it again gives the same result.
        """

    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        """A piece's embeddings, one row per token. Yields every few milliseconds."""

    def features(self, embeddings: Tensor) -> Floats:
        """The part of the embeddings that pruning compares."""

    def dump(self, embeddings: Tensor) -> bytes: ...

    def undump(self, value: bytes) -> Tensor: ...

    def read_blocks(
        self, blocks: Many[int], *, states: bool = False
    ) -> tuple[Callable[[], Many[bytes]], int]:
        """Starts to copy KV blocks, or slots of state, as they are now. Returns a function that
        waits for each one's bytes, on any thread, and their total size.
        """

    def write_blocks(
        self, blocks: Many[int], values: Many[bytes], *, states: bool = False
    ) -> None: ...


class SequenceListener(Protocol):
    """One answer in the making. All of it is called on the engine's thread."""

    def begin(self, prompt: Prompt) -> None:
        """The final prompt, once any pruning is done."""

    def rule(self) -> SamplingRule:
        """How to choose the next token. Called once per token."""

    def accept(self, sampled: Sampled) -> bool:
        """Whether to go on."""

    def fail(self, error: GliskError) -> None: ...
