"""What proposes a sequence's next tokens, and how many of them are worth verifying."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

DECAY = 1 - 1 / 64  # About the latest 64 draft tokens decide an acceptance rate.
PRIOR_DRAFT_TOKENS = 3  # A prior counts as this many.


class Draft(NamedTuple):
    tokens: Sequence[int]
    probabilities: Sequence[float]  # That each token is right, if those before it are.


NO_DRAFT = Draft((), ())


class Drafter(Protocol):
    """Follows one answer, and proposes its next tokens at almost no cost."""

    def begin(self, prompt: Sequence[int]) -> None:
        """Receives the prompt's tokens, before any of the answer's."""

    def accept(self, token: int) -> None:
        """Receives the answer's next token."""

    def propose(self, max_draft_tokens: int) -> Draft: ...


class AcceptanceRate:
    """The share of draft tokens that were right, in which older ones count for less."""

    def __init__(self) -> None:
        self._hits = 0.0
        self._total = 0.0

    def record(self, hit: bool) -> None:
        self._hits = self._hits * DECAY + hit
        self._total = self._total * DECAY + 1

    def probability(self, prior: float) -> float:
        """Estimates the probability that the next draft token is right."""
        return (self._hits + PRIOR_DRAFT_TOKENS * prior) / (self._total + PRIOR_DRAFT_TOKENS)


class Payoff(NamedTuple):
    gain: float  # The expected rate of tokens, as a multiple of that without a draft.
    tokens: int


NO_PAYOFF = Payoff(1.0, 0)


class DraftCost(NamedTuple):
    """What a step costs one of its sequences, counted in rows of its batch."""

    plain: float  # Without a draft.
    surcharge: float  # For having a draft at all.
    per_token: float = 1.0

    def best_payoff(self, probabilities: Iterable[float]) -> Payoff:
        """Returns the length of draft that gives the most tokens for its cost."""
        best = NO_PAYOFF
        survival = 1.0
        tokens = 1.0
        for count, probability in enumerate(probabilities, 1):
            survival *= probability
            if survival * self.plain < best.gain * self.per_token:
                break  # This token lowers the rate, and later ones are less likely still.
            tokens += survival
            gain = tokens * self.plain / (self.plain + self.surcharge + count * self.per_token)
            if gain > best.gain:
                best = Payoff(gain, count)
        return best
