"""Gives each generating sequence the draft that is likely to pay best, if any is."""

from glisk.backends.ops import StepCost, Tensor
from glisk.engine.drafts.pacing import ModelDrafts
from glisk.engine.drafts.payoff import NO_PAYOFF, DraftCost
from glisk.engine.sequence import Sequence

STEP_GUESSES = 64  # Of all sequences together. Each has a row of logits.


class Speculator:
    def __init__(self, step: StepCost, longest: int, model: ModelDrafts | None = None) -> None:
        self._step = step
        self._longest = longest
        self._model = model
        self.wants_states = model is not None and model.wants_states

    def observe(self, sequence: Sequence, start: int, states: Tensor) -> None:
        if self._model:
            self._model.observe(sequence, start, states)

    def propose(self, running: list[Sequence]) -> None:
        """Sets the `draft` of the sequences that have drafters, and only one token to compute."""
        generating = [s for s in running if len(s.prompt) <= s.computed == len(s.tokens) - 1]
        # The fuller the batch, the less a sequence saves by needing fewer steps.
        count = len(generating) or 1
        cost = DraftCost(1 + self._step.fixed / count, self._step.drafts / count)
        longest = min(self._longest, STEP_GUESSES // count)
        unserved = {}
        for sequence in generating:
            most = min(longest, sequence.tokens_left - 1)
            if sequence.drafters and most > 0:
                sequence.draft = _best_draft(sequence, most, cost)
                if not sequence.draft:
                    unserved[sequence] = most
        if self._model:
            for sequence, draft in self._model.propose(unserved, cost).items():
                sequence.draft = draft

    def remove(self, sequence: Sequence) -> None:
        if self._model:
            self._model.remove(sequence)

    def close(self) -> None:
        if self._model:
            self._model.close()


def _best_draft(sequence: Sequence, most: int, cost: DraftCost) -> list[int]:
    best = NO_PAYOFF
    tokens: list[int] = []
    for drafter in sequence.drafters:
        draft = drafter.propose(most)
        payoff = cost.best_payoff(draft.chances)
        if payoff.gain > best.gain:
            best = payoff
            tokens = list(draft.tokens[: payoff.guesses])
    return tokens
