"""Decides how many guesses are worth checking. Costs count rows of a step's batch."""

from collections.abc import Iterable
from typing import NamedTuple


class Payoff(NamedTuple):
    gain: float  # The expected rate of tokens, as a multiple of that without guesses.
    guesses: int


NO_PAYOFF = Payoff(1.0, 0)


class DraftCost(NamedTuple):
    """What a step costs one of its sequences."""

    plain: float  # Without guesses.
    surcharge: float  # For having any.
    guess: float = 1.0  # For each.

    def best_payoff(self, probabilities: Iterable[float]) -> Payoff:
        """Returns the number of first guesses that gives the most tokens for its cost."""
        best = NO_PAYOFF
        survival = 1.0
        tokens = 1.0
        for count, probability in enumerate(probabilities, 1):
            survival *= probability
            if survival * self.plain < best.gain * self.guess:
                break  # This guess lowers the rate, and later ones are less likely still.
            tokens += survival
            gain = tokens * self.plain / (self.plain + self.surcharge + count * self.guess)
            if gain > best.gain:
                best = Payoff(gain, count)
        return best
