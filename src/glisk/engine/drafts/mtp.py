"""Drafts from the model's own head for multi-token prediction.

The head reads pairs of a token and the state of the token before. States exist only for what a step
has computed, so after a prefix hit the head's context begins where the hit ends.
"""

import logging
import math
from dataclasses import dataclass, field

from glisk.backends.ops import Tensor
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.engine.caches.blocks import BlockPool
from glisk.engine.drafts.payoff import DraftCost
from glisk.engine.drafts.proposer import DraftBackoff
from glisk.engine.protocols import ModelRunner
from glisk.engine.sequence import Sequence
from glisk.errors import one_line
from glisk.step import CacheKind, Chunk, EmbeddingRows, Readout, SampleRequest

log = logging.getLogger(__name__)

GREEDY = SamplingRule()


@dataclass(eq=False)
class HeadState:
    """What the head knows of one sequence. Its cache begins with the pair of state `first`."""

    sequence: Sequence
    first: int = 0
    stop: int = 0  # It has been given the states before this one.
    states: Tensor | None = None  # The last of them, if the head has yet to read them.
    table: list[int] = field(default_factory=list)
    guesses: list[int] = field(default_factory=list)  # At the tokens after number `stop`.
    pacing: DraftBackoff = field(default_factory=DraftBackoff)


class MtpProposer:
    """`ModelProposer`. `relative_cost` is that of the head's step, beside the model's."""

    wants_states = True

    def __init__(
        self, runner: ModelRunner, blocks: int, block_size: int, relative_cost: float
    ) -> None:
        self._runner = runner
        self._pool = BlockPool(blocks)
        self._block_size = block_size
        self._relative_cost = relative_cost
        self._contexts: dict[Sequence, HeadState] = {}

    def observe(self, sequence: Sequence, start: int, states: Tensor) -> None:
        context = self._contexts.setdefault(sequence, HeadState(sequence))
        context.pacing.score(context.guesses, sequence.tokens[context.stop + 1 :])
        context.guesses = []
        if start != context.stop or context.states is not None:
            self._restart(context, start)
        context.states = states
        context.stop = start + states.shape[0]

    def propose(
        self, max_draft_tokens: dict[Sequence, int], cost: DraftCost
    ) -> dict[Sequence, list[int]]:
        cost = cost._replace(guess=cost.guess + cost.plain * self._relative_cost)
        wanted = {}
        for sequence, context in self._contexts.items():
            if context.states is None:
                continue
            count = (
                context.pacing.plan(context.stop, max_draft_tokens[sequence], cost)
                if sequence in max_draft_tokens
                else 0
            )
            if self._hold(context, context.stop + count):
                wanted[context] = count
        try:
            while wanted:
                self._run(wanted)
                wanted = {c: count for c, count in wanted.items() if len(c.guesses) < count}
        except Exception as error:  # No answer depends on a draft.
            log.warning("The draft head failed: %s", one_line(error))
        return {
            s: context.guesses.copy()
            for s, context in self._contexts.items()
            if s in max_draft_tokens
        }

    def remove(self, sequence: Sequence) -> None:
        if context := self._contexts.pop(sequence, None):
            self._pool.release(context.table)

    def close(self) -> None:
        self._runner.close()

    def _restart(self, context: HeadState, first: int) -> None:
        self._pool.release(context.table)
        context.table = []
        context.first = first

    def _hold(self, context: HeadState, stop: int) -> bool:
        """Holds blocks for the pairs before `stop`. Returns False if there is no room."""
        blocks = math.ceil((stop - context.first) / self._block_size)
        return self._pool.extend_table(context.table, blocks)

    def _run(self, wanted: dict[HeadState, int]) -> None:
        """Runs one step, in which each context that wants a guess gains one."""
        chunks = [_chunk(context, guesses=count > 0) for context, count in wanted.items()]
        results = dict(zip(wanted, self._runner.forward(chunks), strict=True))
        picks = {
            c: SampleRequest(result.rows[0], GREEDY) for c, result in results.items() if result.rows
        }
        for context, sampled in zip(picks, self._runner.sample(list(picks.values())), strict=True):
            if not isinstance(sampled, SampledToken):
                raise sampled
            context.guesses.append(sampled.token)
        for context, result in results.items():
            goes_on = len(context.guesses) < wanted[context]
            context.states = result.states[-1:] if goes_on and result.states is not None else None


def _chunk(context: HeadState, *, guesses: bool) -> Chunk:
    """Pairs the unread states with their next tokens. A guess goes with the head's own state."""
    assert context.states is not None
    count = context.states.shape[0]
    stop = context.stop + len(context.guesses)
    start = stop - count
    return Chunk(
        start - context.first,
        context.guesses[-1:] or context.sequence.tokens[start + 1 : stop + 1],
        context.sequence.prompt.positions_within(start + 1, stop + 1),
        [EmbeddingRows(0, context.states, range(count), bidirectional=False)],
        {CacheKind.FULL: context.table},
        Readout(rows=int(guesses), states=guesses),
    )
