"""One answer to a request, as the engine sees it."""

import hashlib
import itertools
import sys
from collections.abc import Collection, Hashable
from dataclasses import dataclass

import numpy as np

from glisk.backends.sampling import pending_token
from glisk.engine.drafts.drafter import Drafter
from glisk.engine.protocols import PromptReader, SequenceListener
from glisk.prompt.prompt import Prompt

_arrivals = itertools.count()


@dataclass
class Usage:
    """What a sequence cost. The time of a shared step is divided by tokens."""

    cached_tokens: int | None = None  # Found in the prefix cache at first admission.
    pieces_encoded: int = 0
    tower_seconds: float = 0.0
    prefill_seconds: float = 0.0


class Sequence:
    """A prompt and its answer so far. `tokens` are known, and the first `computed` are cached.

    There are no phases of prefill and decode. `drafters` propose tokens, but never past
    `max_tokens`, and if that is 0 the sequence ends with its prompt. The answers to one request
    have the same `group`.
    """

    def __init__(
        self,
        prompt: Prompt,
        listener: SequenceListener,
        priority: int = 0,
        *,
        drafters: Collection[Drafter] = (),
        max_tokens: int = sys.maxsize,
        group: Hashable | None = None,
        prompt_reader: PromptReader | None = None,
    ) -> None:
        self.prompt_reader = prompt_reader
        self.group = object() if group is None else group
        self.drafters = drafters
        self._max_tokens = max_tokens
        self.listener = listener
        self.order = (priority, next(_arrivals))  # Lower goes first.
        self.usage = Usage()
        self.computed = 0
        # What may follow `tokens`. The next step verifies as much of it as there is room for.
        self.draft: list[int] = []
        self.set_prompt(prompt)

    def set_prompt(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.tokens: list[int] = prompt.token_ids.tolist()
        self._block_keys: list[bytes] = []

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - (len(self.tokens) - len(self.prompt))

    def requeue(self) -> None:
        """Goes behind all others of its priority. It must not be in the scheduler."""
        self.order = (self.order[0], next(_arrivals))

    def begin(self) -> None:
        """Tells the listener and the drafters of the final prompt."""
        self.listener.begin(self.prompt)
        for drafter in self.drafters:
            drafter.begin(self.tokens)

    def append_pending(self, place: int) -> None:
        """Adds a stand-in for the next token, so that a step can be planned before it is known."""
        self.tokens.append(pending_token(place))

    def append(self, token: int) -> None:
        if self.tokens[-1] < 0:
            self.tokens.pop()
        self.tokens.append(token)
        self.draft = []
        for drafter in self.drafters:
            drafter.accept(token)

    def block_key(self, index: int, block_size: int) -> bytes:
        """Returns a hash of all that a whole block depends on, or nothing if a token is pending."""
        if self.tokens[(index + 1) * block_size - 1] < 0:
            return b""
        while len(self._block_keys) <= index:
            parent = self._block_keys[-1] if self._block_keys else self.prompt.salt
            start = len(self._block_keys) * block_size
            self._block_keys.append(self._hash_block(parent, start, start + block_size))
        return self._block_keys[index]

    def _hash_block(self, parent: bytes, start: int, stop: int) -> bytes:
        key = hashlib.sha256(parent)
        key.update(np.array(self.tokens[start:stop], np.int32).tobytes())
        key.update(self.prompt.positions_within(start, stop).tobytes())
        for span in self.prompt.spans_within(start, stop):
            # Each token of a bidirectional span depends on all of its rows.
            rows = span.rows if span.bidirectional else span.rows_within(start, stop)
            header = (max(span.start, start), len(rows), span.bidirectional)
            key.update(span.piece.key)
            key.update(np.array([*header, *rows], np.int32).tobytes())
        return key.digest()


def by_order(sequence: Sequence) -> tuple[int, int]:
    return sequence.order
