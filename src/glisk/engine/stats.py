"""Running totals. The engine's thread writes them; anybody may read them."""

from dataclasses import dataclass


@dataclass
class EngineStats:
    prefix_queries: int = 0  # Prompt tokens admitted.
    prefix_hits: int = 0
    preemptions: int = 0
    piece_hits: int = 0  # Spans whose embeddings were found in the encoder cache.
    pieces_encoded: int = 0
    pieces_loaded: int = 0  # From a tier, encoders included.
    blocks_loaded: int = 0
    generated_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    tower_seconds: float = 0.0
    prefill_seconds: float = 0.0
    generate_seconds: float = 0.0
