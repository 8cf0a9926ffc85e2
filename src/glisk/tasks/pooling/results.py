"""What embedding and scoring return, with vLLM's names."""

from dataclasses import dataclass


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int


@dataclass(slots=True)
class ScoringRequestOutput:
    outputs: ScoringOutput
    prompt_token_ids: list[int]  # With an embedder, the query's and then the document's.
    num_cached_tokens: int
