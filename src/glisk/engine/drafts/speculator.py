"""Gives each generating sequence the draft that is likely to pay best, if any is."""

from typing import Any

from glisk.backends.defaults import StepCost
from glisk.backends.ops import Tensor
from glisk.engine.drafts.drafter import NO_PAYOFF, DraftCost
from glisk.engine.drafts.proposer import ModelProposer
from glisk.engine.sequence import Sequence

MAX_STEP_DRAFT_TOKENS = 64  # Of all sequences together. Each has a row of logits.


class Speculator:
    """Sets the sequences' drafts before each step, from their drafters or else from a model."""

    def __init__(
        self, step: StepCost, max_draft_tokens: int, model: ModelProposer[Any] | None = None
    ) -> None:
        self._step = step
        self._max_draft_tokens = max_draft_tokens
        self._model = model
        self.wants_states = model is not None and model.wants_states

    def observe(self, sequence: Sequence, start: int, states: Tensor) -> None:
        if self._model:
            self._model.observe(sequence, start, states)

    def propose(self, running: list[Sequence]) -> None:
        """Sets the `draft` of the sequences that have drafters, and only one token to compute."""
        limits, cost = self._limits(running)
        for sequence, limit in limits.items():
            sequence.draft = _best_draft(sequence, limit, cost)
        if self._model:
            unserved = {sequence: limit for sequence, limit in limits.items() if not sequence.draft}
            for sequence, draft in self._model.propose(unserved, cost).items():
                sequence.draft = draft

    def expects_drafts(self, running: list[Sequence]) -> bool:
        """Returns whether a draft would pay now, and so probably will after the next token."""
        limits, cost = self._limits(running)
        return bool(self._model) or any(_best_draft(s, limit, cost) for s, limit in limits.items())

    def _limits(self, running: list[Sequence]) -> tuple[dict[Sequence, int], DraftCost]:
        """Returns the longest draft for each sequence that may have one, and what drafts cost."""
        generating = [s for s in running if len(s.prompt) <= s.computed == len(s.tokens) - 1]
        # The fuller the batch, the less a sequence saves by needing fewer steps.
        count = len(generating) or 1
        cost = DraftCost(1 + self._step.fixed / count, self._step.drafts / count)
        longest = min(self._max_draft_tokens, MAX_STEP_DRAFT_TOKENS // count)
        limits = {s: min(longest, s.tokens_left - 1) for s in generating if s.drafters}
        return {sequence: limit for sequence, limit in limits.items() if limit > 0}, cost

    def remove(self, sequence: Sequence) -> None:
        if self._model:
            self._model.remove(sequence)

    def close(self) -> None:
        if self._model:
            self._model.close()


def _best_draft(sequence: Sequence, max_draft_tokens: int, cost: DraftCost) -> list[int]:
    best = NO_PAYOFF
    tokens: list[int] = []
    for drafter in sequence.drafters:
        draft = drafter.propose(max_draft_tokens)
        payoff = cost.best_payoff(draft.probabilities)
        if payoff.gain > best.gain:
            best = payoff
            tokens = list(draft.tokens[: payoff.tokens])
    return tokens
