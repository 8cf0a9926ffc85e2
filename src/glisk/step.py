"""The values that pass between the engine and a model in one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from glisk.backends.ops import Tensor
from glisk.backends.sampling import SampledToken, SamplingRule, TokenLogprob
from glisk.errors import GliskError
from glisk.prompt.prompt import Adapter
from glisk.utils.types import Floats, Ints

PendingTokens: TypeAlias = Callable[[], list[SampledToken | GliskError]]  # Calling it waits.


class CacheKind(StrEnum):
    """What a layer keeps of earlier tokens. Layers of one kind share a sequence's block table.

    The values begin the keys of entries in `--cache-dir`.
    """

    # Keys and values of every token. The table lists the blocks in order.
    FULL = "block"
    # The same for layers that have a window. Entries wholly behind it must not be read.
    SLIDING = "window"
    # One recurrent state, in a block that is called a slot. The table's last slot is written, and
    # the one before it is read. A sequence's first chunk has none to read.
    STATE = "state"


@dataclass(frozen=True, slots=True)
class EmbeddingRows:
    """These rows of a piece's embeddings are a chunk's tokens from `offset` on."""

    offset: int
    embeddings: Tensor
    rows: range | Ints
    bidirectional: bool


class LogprobTargets(NamedTuple):
    """Tokens to be scored, of which each follows one of a chunk's first rows."""

    tokens: Sequence[int]
    alternatives: int  # How many of the likeliest are scored beside each.


@dataclass(frozen=True, slots=True)
class Readout:
    """What the model is to return for a chunk."""

    rows: int = 0  # The logits of this many last tokens stay on the device, to be sampled from.
    logits: bool = False  # They are also copied to the host.
    states: bool = False  # Every token's hidden state, after the final norm.
    heads: Sequence[tuple[int, int]] = ()  # Layers and heads whose cross-attention is wanted.
    vectors: range = range(0)  # The rows whose states are copied to the host.
    targets: LogprobTargets | None = None

    @property
    def needs_all_rows(self) -> bool:
        """Whether every token has to go through every layer."""
        return bool(self.states or self.heads or self.vectors or self.targets)


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes. They follow `start` cached ones."""

    start: int
    token_ids: Sequence[int]
    positions: Ints
    embedding_rows: Sequence[EmbeddingRows]
    tables: Mapping[CacheKind, Sequence[int]]
    readout: Readout
    adapter: Adapter | None = None


class Emission(NamedTuple):
    """A transducer's token, with the encoder's row at which it came and how many rows it lasts."""

    token: int
    frame: int
    duration: int
    logprob: float


@dataclass(slots=True)
class ChunkResult:
    """What a chunk's `Readout` asked for."""

    rows: range  # Its rows among the step's logits.
    logits: Floats | None = None  # [rows, vocabulary]
    states: Tensor | None = None
    attention: Floats | None = None  # [heads, text tokens, source rows]
    vectors: Floats | None = None
    scores: Sequence[tuple[TokenLogprob, ...]] = ()  # Of each target, and then of the likeliest.
    emissions: Sequence[Emission] = ()  # All that a transducer made of the chunk.


class SampleRequest(NamedTuple):
    """A row of the step's logits, and how to choose a token from it."""

    row: int
    rule: SamplingRule
