"""The values that pass between the engine and a model in one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glisk.prompt.prompt import Ints


@dataclass(frozen=True, slots=True)
class EmbeddingRows:
    """These rows of a piece's embeddings are a chunk's tokens from `offset` on."""

    offset: int
    embeddings: Any  # A back end's tensor.
    rows: range | Ints
    bidirectional: bool


@dataclass(frozen=True, slots=True)
class Chunk:
    """The tokens of one sequence that a step computes. They follow `start` cached ones."""

    start: int
    token_ids: Sequence[int]
    positions: Ints
    embedding_rows: Sequence[EmbeddingRows]
    blocks: Sequence[int]
    wants_logits: bool  # For its last token.
    # For recurrent layers: the slot to read, which is None at the start, and the slot to write.
    states: tuple[int | None, int] = (None, 0)
