"""Drafts from a smaller model with the same tokenizer. It reads a prompt's text, not its media."""

from collections.abc import Callable
from dataclasses import dataclass

from glisk.backends.sampling import SamplingRule
from glisk.engine.drafts.drafter import DraftCost
from glisk.engine.drafts.proposer import ModelProposer, ProposerState
from glisk.engine.protocols import ModelRunner
from glisk.engine.sequence import Sequence
from glisk.step import CacheKind, Chunk, Readout
from glisk.utils.types import Ints


@dataclass(frozen=True)
class DraftModelConfig:
    blocks: int
    block_size: int
    max_length: int
    token_budget: int  # Of prompts, in one step of the main model.
    relative_cost: float  # Of its step, beside the main model's.
    positions: Callable[[int], Ints]  # Of this many tokens of text.
    banned: range  # Its ids that the main model lacks.
    vocab_size: int


@dataclass(eq=False)
class DraftState(ProposerState):
    """What the draft model knows of one sequence."""

    tokens: list[int]
    read: int  # How many of the sequence's own tokens have been taken in.
    computed: int = 0  # The cache holds this many of `tokens` and then of the draft.

    def extend(self, new_tokens: list[int]) -> None:
        """Scores the draft against the new tokens, and keeps in the cache what was right."""
        kept = len(self.tokens) + self.backoff.score(self.draft, new_tokens)
        self.tokens += new_tokens
        self.read += len(new_tokens)
        self.draft = []
        self.computed = min(self.computed, kept, len(self.tokens) - 1)

    @property
    def backlog(self) -> int:
        return len(self.tokens) + len(self.draft) - self.computed


class DraftModelProposer(ModelProposer[DraftState]):
    """Drafts with a second model, whose sliding layers keep all their keys."""

    def __init__(self, runner: ModelRunner, config: DraftModelConfig) -> None:
        super().__init__(runner, config.blocks, config.block_size, config.relative_cost)
        self.rule = SamplingRule(banned=config.banned)
        self._config = config
        self._positions = config.positions(config.max_length)

    def _plan(self, limits: dict[Sequence, int], cost: DraftCost) -> dict[DraftState, int]:
        wanted = {}
        for sequence, limit in limits.items():
            state = self._updated_state(sequence)
            count = state.backoff.plan(len(state.tokens), limit, cost)
            length = len(state.tokens) + count
            if count and length <= self._config.max_length and self._hold(state, length):
                wanted[state] = count
        return wanted

    def _updated_state(self, sequence: Sequence) -> DraftState:
        if sequence not in self._states:
            text = self._readable(sequence.prompt.text_ids())
            self._states[sequence] = DraftState(text, read=len(sequence.prompt))
        state = self._states[sequence]
        state.extend(self._readable(sequence.tokens[state.read :]))
        return state

    def _readable(self, tokens: list[int]) -> list[int]:
        """Replaces the ids that only pad the main model's larger table."""
        return [min(token, self._config.vocab_size - 1) for token in tokens]

    def _step(self, wanted: dict[DraftState, int]) -> None:
        budget = self._config.token_budget
        chunks = {}
        for state in sorted(wanted, key=lambda state: state.backlog):
            if count := min(state.backlog, budget):
                chunks[state] = self._chunk(state, count)
                budget -= count
        for state in self._run(chunks):
            state.computed += len(chunks[state].token_ids)

    def _chunk(self, state: DraftState, count: int) -> Chunk:
        start = state.computed
        token_ids = (state.tokens + state.draft)[start : start + count]
        positions = self._positions[:, start : start + count]
        readout = Readout(rows=int(count == state.backlog))
        tables = {CacheKind.FULL: state.table, CacheKind.SLIDING: state.table}
        return Chunk(start, token_ids, positions, (), tables, readout)
