"""How a family's embedders and rerankers are prompted."""

from collections.abc import Mapping
from typing import NamedTuple


class Retrieval(NamedTuple):
    pair: str | None = None  # A reranker's prompt, around {instruction}, {query} and {document}.
    pair_instruction: str = ""
    # If set, all that is embedded is a user's message, and by default this is the system's.
    instruction: str | None = None
    mm_processor_kwargs: Mapping[str, int] = {}  # Under any that the caller or the engine has.
