"""One answer in the making: what to sample next, and when to stop."""

import random
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

from glisk.backends.sampling import Sampled, SamplingRule
from glisk.chat.reasoning import Reasoning
from glisk.chat.text import TextStream
from glisk.config.params import SamplingParams
from glisk.errors import GliskError
from glisk.outputs.grammar import Constraint
from glisk.outputs.results import CompletionOutput, Logprob
from glisk.prompt.prompt import Prompt
from glisk.prompt.tokenizer import Tokenizer

Event: TypeAlias = CompletionOutput | GliskError
GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    size: int
    end_ids: Collection[int]


class Generation:
    """The engine's `Client`. It tells `emit` of each token, on the engine's thread."""

    def __init__(
        self,
        index: int,
        params: SamplingParams,
        max_tokens: int,
        vocabulary: Vocabulary,
        constraint: Constraint | None,
        emit: Callable[[Event], None],
        chat: bool,
    ) -> None:
        self._reasoning = Reasoning(vocabulary.tokenizer if chat else None)
        self.prompt_token_ids: list[int] = []
        self._index, self._params, self._max_tokens = index, params, max_tokens
        self._vocabulary, self._constraint, self._emit = vocabulary, constraint, emit
        self._random = random.Random(None if params.seed is None else f"{params.seed} {index}")
        self._text = TextStream(params.stop_strings, params.include_stop_str_in_output)
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._counts: Counter[int] = Counter()
        self._seen: set[int] = set()
        self._length = 0
        self._logprob = 0.0

    def begin(self, prompt: Prompt) -> None:
        self.prompt_token_ids = prompt.token_ids.tolist()
        self._seen.update(self.prompt_token_ids)
        self._reasoning.begin(self.prompt_token_ids)

    def rule(self) -> SamplingRule:
        params, offsets = self._params, dict(self._params.logit_bias or {})
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._counts.items():
                penalty = params.presence_penalty + params.frequency_penalty * count
                offsets[token] = offsets.get(token, 0) - penalty
        # A constraint is on the answer, which has to come after any reasoning.
        constraint = None if self._reasoning.open else self._constraint
        too_short = self._length < params.min_tokens or constraint is not self._constraint
        return SamplingRule(
            temperature=params.temperature if params.temperature >= GREEDY_BELOW else 0,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            draw=self._random.random(),
            repetition_penalty=params.repetition_penalty,
            repeated=self._seen if params.repetition_penalty != 1 else (),
            offsets=offsets,
            banned={*self._stop_ids, *self._vocabulary.end_ids} if too_short else (),
            allowed=constraint.allowed() if constraint else None,
            logprobs=params.logprobs,
        )

    def accept(self, sampled: Sampled) -> bool:
        params, token, tokenizer = self._params, sampled.token, self._vocabulary.tokenizer
        self._length += 1
        self._counts[token] += 1
        self._seen.add(token)
        delta = CompletionOutput(self._index, token_ids=[token])
        hidden = params.skip_special_tokens and token in tokenizer.special_ids
        constraint = None if self._reasoning.open else self._constraint
        if token in self._vocabulary.end_ids and (self._constraint or not params.ignore_eos):
            delta.finish_reason, hidden = "stop", hidden or not params.include_stop_str_in_output
        elif token in self._stop_ids:
            delta.finish_reason, hidden = "stop", hidden or not params.include_stop_str_in_output
            delta.stop_reason = token
        elif constraint and not constraint.accept(token):
            delta.finish_reason = "stop"
        elif self._length >= self._max_tokens:
            delta.finish_reason = "length"
        data = b"" if hidden else tokenizer.token_bytes(token)
        delta.reasoning, data = self._reasoning.split(token, data)
        delta.text = self._text.push(
            data,
            may_stop=self._length > params.min_tokens,
            last=delta.finish_reason is not None,
        )
        if self._text.stopped_by is not None:
            delta.finish_reason, delta.stop_reason = "stop", self._text.stopped_by
        if sampled.scores:
            delta.logprobs = [self._logprobs(sampled)]
            delta.cumulative_logprob = self._logprob = self._logprob + sampled.scores[0].logprob
        self._emit(delta)
        return delta.finish_reason is None

    def fail(self, error: GliskError) -> None:
        self._emit(error)

    def _logprobs(self, sampled: Sampled) -> dict[int, Logprob]:
        spell = self._vocabulary.tokenizer.token_bytes
        return {
            score.token: Logprob(
                score.logprob, score.rank, spell(score.token).decode(errors="replace")
            )
            for score in sampled.scores
        }
