"""A request, as the scheduler sees it."""

import hashlib
import itertools
from dataclasses import dataclass

import numpy as np

from glisk.engine.protocols import SequenceListener
from glisk.prompt.prompt import Prompt, Span

_arrivals = itertools.count()


@dataclass
class Usage:
    """What a sequence cost. Time that a step shares is divided by tokens."""

    cached_tokens: int | None = None  # Found in the prefix cache at first admission.
    pieces_encoded: int = 0
    tower_seconds: float = 0.0
    prefill_seconds: float = 0.0


class Sequence:
    """There are no phases: `tokens` are known, `computed` of them are in the KV cache."""

    def __init__(self, prompt: Prompt, listener: SequenceListener, priority: int = 0) -> None:
        self.listener = listener
        self.rank = priority, next(_arrivals)  # Lower goes first.
        self.usage = Usage()
        self.computed = 0
        self.blocks: list[int] = []
        self.pins: list[Span] = []  # Their embeddings are held in the encoder cache.
        self.blocked_on: Span | None = None  # Its embeddings are needed before going on.
        self.restoring = False  # Its blocks are being looked for in the tiers.
        self.state: int | None = None  # For recurrent layers: the slot as of `computed`,
        self.next_state: int | None = None  # the slot that the next chunk writes,
        self.snapshot_positions: list[int] = []  # and where snapshots are to be kept.
        self.start_with(prompt)

    def start_with(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.tokens: list[int] = prompt.token_ids.tolist()
        self._keys: list[bytes] = []

    def block_key(self, index: int, block_size: int) -> bytes:
        """Covers all that the block's keys and values depend on. Its tokens must be known."""
        while len(self._keys) <= index:
            start = len(self._keys) * block_size
            stop = start + block_size
            key = hashlib.sha256(self._keys[-1] if self._keys else self.prompt.salt)
            key.update(np.array(self.tokens[start:stop], np.int32).tobytes())
            key.update(self.prompt.positions_within(start, stop).tobytes())
            for span in self.prompt.spans_within(start, stop):
                # Each token of a two-way span depends on all of its rows.
                rows = span.rows if span.bidirectional else span.rows_within(start, stop)
                header = max(span.start, start), len(rows), span.bidirectional
                key.update(span.piece.key + np.array([*header, *rows], np.int32).tobytes())
            self._keys.append(key.digest())
        return self._keys[index]
