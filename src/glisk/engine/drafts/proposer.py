"""What the engine asks of drafts that cost a model's step, and how often it asks."""

from collections.abc import Iterable
from collections.abc import Sequence as Many
from typing import Protocol

from glisk.backends.ops import Tensor
from glisk.engine.drafts.drafter import AcceptanceRate
from glisk.engine.drafts.payoff import DraftCost
from glisk.engine.sequence import Sequence

PRIOR = 0.75
FIRST_BACKOFF_TOKENS = 32  # In tokens.


class ModelProposer(Protocol):
    wants_states: bool

    def observe(self, sequence: Sequence, start: int, states: Tensor) -> None:
        """If it `wants_states`, receives those of the tokens from `start` on that a step kept."""

    def propose(
        self, max_draft_tokens: dict[Sequence, int], cost: DraftCost
    ) -> dict[Sequence, list[int]]:
        """Returns up to `max_draft_tokens` for each sequence, as far as they are likely to pay."""

    def remove(self, sequence: Sequence) -> None: ...

    def close(self) -> None: ...


class DraftBackoff:
    """Follows one sequence. While guesses do not pay, one is tried after ever longer rests."""

    def __init__(self) -> None:
        self._rate = AcceptanceRate()
        self._rest = FIRST_BACKOFF_TOKENS
        self._last_tried = 0  # The sequence's length then.

    def score(self, guesses: Iterable[int], tokens: Many[int]) -> int:
        """Returns how many of the first guesses were right."""
        right = 0
        for guess, token in zip(guesses, tokens, strict=False):
            self._rate.record(guess == token)
            if guess != token:
                break
            right += 1
        return right

    def plan(self, length: int, max_draft_tokens: int, cost: DraftCost) -> int:
        """Decides how many guesses to make now."""
        if count := cost.best_payoff([self._rate.probability(PRIOR)] * max_draft_tokens).guesses:
            self._rest = FIRST_BACKOFF_TOKENS
            self._last_tried = length
            return count
        rested = self._last_tried and length >= self._last_tried + self._rest
        if not rested or not cost.best_payoff([PRIOR]).guesses:
            return 0
        self._rest *= 2
        self._last_tried = length
        return 1
