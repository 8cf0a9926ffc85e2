"""Drafts from the model's own head for multi-token prediction.

The head reads pairs of a token and the state of the token before. States exist only for what a step
has computed, so after a prefix hit the head's context begins where the hit ends.
"""

from dataclasses import dataclass

from glisk.backends.ops import Tensor
from glisk.engine.drafts.drafter import DraftCost
from glisk.engine.drafts.proposer import ModelProposer, ProposerState
from glisk.engine.sequence import Sequence
from glisk.step import CacheKind, Chunk, EmbeddingRows, Readout


@dataclass(eq=False)
class HeadState(ProposerState):
    """What the head knows of one sequence. Its draft follows token number `stop`."""

    sequence: Sequence
    first: int = 0  # Its cache begins with the pair of this hidden state.
    stop: int = 0  # It has been given the hidden states before this one.
    hidden: Tensor | None = None  # The last of them, if the head has yet to read them.


class MtpProposer(ModelProposer[HeadState]):
    wants_states = True

    def observe(self, sequence: Sequence, start: int, hidden: Tensor) -> None:
        state = self._states.setdefault(sequence, HeadState(sequence))
        state.backoff.score(state.draft, sequence.tokens[state.stop + 1 :])
        state.draft = []
        if start != state.stop or state.hidden is not None:  # There is a gap, so it starts again.
            self._pool.release(state.table)
            state.table = []
            state.first = start
        state.hidden = hidden
        state.stop = start + hidden.shape[0]

    def _plan(self, limits: dict[Sequence, int], cost: DraftCost) -> dict[HeadState, int]:
        # A sequence that gets no draft is run too, so that the head's cache has no gap.
        wanted = {}
        for sequence, state in self._states.items():
            if state.hidden is None:
                continue
            limit = limits.get(sequence)
            count = state.backoff.plan(state.stop, limit, cost) if limit else 0
            if self._hold(state, state.stop + count - state.first):
                wanted[state] = count
        return wanted

    def _step(self, wanted: dict[HeadState, int]) -> None:
        chunks = {state: _chunk(state, drafts=count > 0) for state, count in wanted.items()}
        for state, result in self._run(chunks).items():
            goes_on = len(state.draft) < wanted[state]
            state.hidden = result.states[-1:] if goes_on and result.states is not None else None


def _chunk(state: HeadState, *, drafts: bool) -> Chunk:
    """Pairs the unread hidden states with their next tokens. A draft token goes with the head's."""
    assert state.hidden is not None
    count = state.hidden.shape[0]
    stop = state.stop + len(state.draft)
    start = stop - count
    return Chunk(
        start - state.first,
        state.draft[-1:] or state.sequence.tokens[start + 1 : stop + 1],
        state.sequence.prompt.positions_within(start + 1, stop + 1),
        [EmbeddingRows(0, state.hidden, range(count), bidirectional=False)],
        {CacheKind.FULL: state.table},
        Readout(rows=int(drafts), states=drafts),
    )
