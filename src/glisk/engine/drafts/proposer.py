"""What the two sources of drafts that cost a model's step share: an MTP head and a draft model."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from glisk.backends.ops import Tensor
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.engine.caches.blocks import BlockPool
from glisk.engine.drafts.drafter import AcceptanceRate, DraftCost
from glisk.engine.protocols import ModelRunner
from glisk.engine.sequence import Sequence
from glisk.errors import one_line
from glisk.step import Chunk, ChunkResult, SampleRequest

log = logging.getLogger(__name__)

PRIOR = 0.75
FIRST_BACKOFF_TOKENS = 32


class DraftBackoff:
    """Decides the length of one sequence's drafts. While none pays, it tries ever more rarely."""

    def __init__(self) -> None:
        self._rate = AcceptanceRate()
        self._interval = FIRST_BACKOFF_TOKENS
        self._last_tried = 0  # The sequence's length then.

    def score(self, draft: Iterable[int], tokens: Iterable[int]) -> int:
        """Returns how many of the draft's first tokens were right."""
        right = 0
        for drafted, token in zip(draft, tokens, strict=False):
            self._rate.record(drafted == token)
            if drafted != token:
                break
            right += 1
        return right

    def plan(self, length: int, max_draft_tokens: int, cost: DraftCost) -> int:
        """Returns how many tokens to draft now, for a sequence of this length."""
        if count := cost.best_payoff([self._rate.probability(PRIOR)] * max_draft_tokens).tokens:
            self._interval = FIRST_BACKOFF_TOKENS
            self._last_tried = length
            return count
        is_due = self._last_tried and length >= self._last_tried + self._interval
        if not is_due or not cost.best_payoff([PRIOR]).tokens:
            return 0
        self._interval *= 2
        self._last_tried = length
        return 1


@dataclass(eq=False, kw_only=True)
class ProposerState:
    """What a proposer keeps for one sequence."""

    draft: list[int] = field(default_factory=list)
    table: list[int] = field(default_factory=list)  # Of blocks in the proposer's own cache.
    backoff: DraftBackoff = field(default_factory=DraftBackoff)


State = TypeVar("State", bound=ProposerState)


class ModelProposer(ABC, Generic[State]):
    """Proposes drafts by running a model that has a KV cache of its own. `cost` is that of its
    step, as a share of the main model's.
    """

    wants_states = False
    rule = SamplingRule()

    def __init__(self, runner: ModelRunner, blocks: int, block_size: int, cost: float) -> None:
        self._runner = runner
        self._pool = BlockPool(blocks)
        self._block_size = block_size
        self._relative_cost = cost
        self._states: dict[Sequence, State] = {}

    def observe(self, sequence: Sequence, start: int, hidden: Tensor) -> None:
        """Receives the states of the kept tokens from `start` on, if it `wants_states`."""

    def propose(self, limits: dict[Sequence, int], cost: DraftCost) -> dict[Sequence, list[int]]:
        """Returns up to its limit of tokens for each sequence, as far as they are likely to pay."""
        cost = cost._replace(per_token=cost.per_token + cost.plain * self._relative_cost)
        wanted = self._plan(limits, cost)
        try:
            while wanted:
                self._step(wanted)
                wanted = {s: count for s, count in wanted.items() if 0 < len(s.draft) < count}
        except Exception as error:  # No answer depends on a draft.
            log.warning("Drafting failed: %s", one_line(error))
        return {s: state.draft.copy() for s, state in self._states.items() if s in limits}

    def remove(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            self._pool.release(state.table)

    def close(self) -> None:
        self._runner.close()

    @abstractmethod
    def _plan(self, limits: dict[Sequence, int], cost: DraftCost) -> dict[State, int]:
        """Returns the states that are to be run, each with the length of its draft."""

    @abstractmethod
    def _step(self, wanted: dict[State, int]) -> None:
        """Runs one step of the model, through `_run`."""

    def _hold(self, state: State, tokens: int) -> bool:
        """Holds blocks for this many tokens. Returns False if there is no room."""
        missing = math.ceil(tokens / self._block_size) - len(state.table)
        if missing > self._pool.free:
            return False
        state.table += self._pool.take((), max(0, missing))
        return True

    def _run(self, chunks: dict[State, Chunk]) -> dict[State, ChunkResult]:
        """Runs the chunks, and adds a token to the draft of each that asks for logits."""
        results = dict(zip(chunks, self._runner.forward(list(chunks.values())), strict=True))
        drafting = [state for state, result in results.items() if result.rows]
        requests = [SampleRequest(results[state].rows[0], self.rule) for state in drafting]
        for state, sampled in zip(drafting, self._runner.sample(requests), strict=True):
            if not isinstance(sampled, SampledToken):
                raise sampled
            state.draft.append(sampled.token)
        return results
