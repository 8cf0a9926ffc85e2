"""Drafts from a smaller model with the same tokenizer. It reads a prompt's text, not its media."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from glisk.backends.ops import Tensor
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.engine.caches.blocks import BlockPool
from glisk.engine.drafts.payoff import DraftCost
from glisk.engine.drafts.proposer import DraftBackoff
from glisk.engine.protocols import ModelRunner
from glisk.engine.sequence import Sequence
from glisk.errors import one_line
from glisk.step import CacheKind, Chunk, Readout, SampleRequest
from glisk.utils.types import Ints

log = logging.getLogger(__name__)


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
class DraftState:
    """What the draft model knows of one sequence."""

    tokens: list[int]
    read: int  # How many of the sequence's own tokens have been taken in.
    computed: int = 0  # The cache holds this many of `tokens` and then `guesses`.
    guesses: list[int] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    pacing: DraftBackoff = field(default_factory=DraftBackoff)

    def take_in(self, new_tokens: list[int]) -> None:
        """Scores the guesses, and keeps in the cache those that were right."""
        kept = len(self.tokens) + self.pacing.score(self.guesses, new_tokens)
        self.tokens += new_tokens
        self.read += len(new_tokens)
        self.guesses = []
        self.computed = min(self.computed, kept, len(self.tokens) - 1)

    @property
    def backlog(self) -> int:
        return len(self.tokens) + len(self.guesses) - self.computed


class DraftModelProposer:
    """`ModelProposer`. Its sliding layers keep all their keys."""

    wants_states = False

    def __init__(self, runner: ModelRunner, config: DraftModelConfig) -> None:
        self._runner = runner
        self._config = config
        self._pool = BlockPool(config.blocks)
        self._positions = config.positions(config.max_length)
        self._rule = SamplingRule(banned=config.banned)
        self._contexts: dict[Sequence, DraftState] = {}

    def observe(self, sequence: Sequence, start: int, states: Tensor) -> None:
        pass

    def propose(
        self, max_draft_tokens: dict[Sequence, int], cost: DraftCost
    ) -> dict[Sequence, list[int]]:
        cost = cost._replace(guess=cost.guess + cost.plain * self._config.relative_cost)
        contexts = {sequence: self._context(sequence) for sequence in max_draft_tokens}
        wanted = {}
        for sequence, context in contexts.items():
            count = context.pacing.plan(len(context.tokens), max_draft_tokens[sequence], cost)
            if count and self._hold(context, len(context.tokens) + count):
                wanted[context] = count
        try:
            while wanted:
                self._run(list(wanted))
                wanted = {c: count for c, count in wanted.items() if 0 < len(c.guesses) < count}
        except Exception as error:  # No answer depends on a draft.
            log.warning("The draft model failed: %s", one_line(error))
        return {sequence: context.guesses.copy() for sequence, context in contexts.items()}

    def remove(self, sequence: Sequence) -> None:
        if context := self._contexts.pop(sequence, None):
            self._pool.release(context.table)

    def close(self) -> None:
        self._runner.close()

    def _context(self, sequence: Sequence) -> DraftState:
        """Returns the sequence's context, brought up to date."""
        if sequence not in self._contexts:
            text = self._readable(sequence.prompt.text_ids())
            self._contexts[sequence] = DraftState(text, read=len(sequence.prompt))
        context = self._contexts[sequence]
        context.take_in(self._readable(sequence.tokens[context.read :]))
        return context

    def _readable(self, tokens: list[int]) -> list[int]:
        """Replaces the ids that only pad the main model's larger table."""
        return [min(token, self._config.vocab_size - 1) for token in tokens]

    def _hold(self, context: DraftState, length: int) -> bool:
        """Holds blocks for this many tokens. Returns False if there is no room."""
        blocks = math.ceil(length / self._config.block_size)
        return length <= self._config.max_length and self._pool.extend_table(context.table, blocks)

    def _run(self, contexts: list[DraftState]) -> None:
        """Runs one step. Each context that it takes to its end gains a guess."""
        budget = self._config.token_budget
        chunks = {}
        for context in sorted(contexts, key=lambda context: context.backlog):
            if count := min(context.backlog, budget):
                chunks[context] = self._chunk(context, count)
                budget -= count
        results = self._runner.forward(list(chunks.values()))
        picks = {}
        for (context, chunk), result in zip(chunks.items(), results, strict=True):
            context.computed += len(chunk.token_ids)
            if result.rows:
                picks[context] = SampleRequest(result.rows[0], self._rule)
        for context, sampled in zip(picks, self._runner.sample(list(picks.values())), strict=True):
            if not isinstance(sampled, SampledToken):
                raise sampled
            context.guesses.append(sampled.token)

    def _chunk(self, context: DraftState, count: int) -> Chunk:
        start = context.computed
        token_ids = (context.tokens + context.guesses)[start : start + count]
        positions = self._positions[:, start : start + count]
        readout = Readout(rows=int(count == context.backlog))
        tables = {CacheKind.FULL: context.table, CacheKind.SLIDING: context.table}
        return Chunk(start, token_ids, positions, (), tables, readout)
