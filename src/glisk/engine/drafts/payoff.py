"""Decides how many draft tokens are worth verifying. Costs count rows of a step's batch."""

from collections.abc import Iterable
from typing import NamedTuple


class Payoff(NamedTuple):
    gain: float  # The expected rate of tokens, as a multiple of that without a draft.
    tokens: int


NO_PAYOFF = Payoff(1.0, 0)


class DraftCost(NamedTuple):
    """What a step costs one of its sequences."""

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
