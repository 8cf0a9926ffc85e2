"""Gives each generating sequence the draft that is likely to pay best, if any is."""

from glisk.backends.defaults import StepCost
from glisk.backends.ops import Tensor
from glisk.engine.drafts.payoff import NO_PAYOFF, DraftCost
from glisk.engine.drafts.proposer import ModelProposer
from glisk.engine.sequence import Sequence

MAX_STEP_DRAFT_TOKENS = 64  # Of all sequences together. Each has a row of logits.


class Speculator:
    def __init__(
        self, step: StepCost, max_draft_tokens: int, model: ModelProposer | None = None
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
        room, cost = self._room(running)
        for sequence, max_draft_tokens in room.items():
            sequence.draft = _best_draft(sequence, max_draft_tokens, cost)
        if self._model:
            unserved = {
                sequence: max_draft_tokens
                for sequence, max_draft_tokens in room.items()
                if not sequence.draft
            }
            for sequence, draft in self._model.propose(unserved, cost).items():
                sequence.draft = draft

    def expects_drafts(self, running: list[Sequence]) -> bool:
        """Returns whether a draft would pay now, and so probably will after the next token."""
        room, cost = self._room(running)
        return bool(self._model) or any(
            _best_draft(s, max_draft_tokens, cost) for s, max_draft_tokens in room.items()
        )

    def _room(self, running: list[Sequence]) -> tuple[dict[Sequence, int], DraftCost]:
        """Returns the most guesses for each sequence that may have some, and what they cost."""
        generating = [s for s in running if len(s.prompt) <= s.computed == len(s.tokens) - 1]
        # The fuller the batch, the less a sequence saves by needing fewer steps.
        count = len(generating) or 1
        cost = DraftCost(1 + self._step.fixed / count, self._step.drafts / count)
        max_draft_tokens = min(self._max_draft_tokens, MAX_STEP_DRAFT_TOKENS // count)
        room = {s: min(max_draft_tokens, s.tokens_left - 1) for s in generating if s.drafters}
        return {
            sequence: max_draft_tokens
            for sequence, max_draft_tokens in room.items()
            if max_draft_tokens > 0
        }, cost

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
            tokens = list(draft.tokens[: payoff.guesses])
    return tokens
