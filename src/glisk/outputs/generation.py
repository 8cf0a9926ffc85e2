"""One answer in the making: what to sample next, and when to stop."""

import random
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.chat.detokenizer import IncrementalDetokenizer
from glisk.chat.formats import ChatFormat
from glisk.chat.parser import OutputParser
from glisk.chat.tools.choice import ToolChoice
from glisk.config.params import SamplingParams
from glisk.errors import GliskError
from glisk.outputs.bans import TokenBans, bitmask
from glisk.outputs.prompt_logprobs import logprobs_of
from glisk.outputs.repetition import RepetitionDetector
from glisk.outputs.results import CompletionOutput
from glisk.outputs.structured.grammar import GrammarMatcher
from glisk.prompt.prompt import Prompt
from glisk.prompt.tokenizer import Tokenizer

MIN_TEMPERATURE = 1e-5


class TokenEvent(NamedTuple):
    delta: CompletionOutput
    time: float  # When the engine made the token, by `time.perf_counter`.


Event: TypeAlias = TokenEvent | GliskError


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    size: int
    end_ids: Collection[int]
    skipped_ids: Collection[int]  # What `skip_special_tokens` leaves out of the text.


@dataclass(frozen=True)
class GenerationRules:
    """What all the answers to one request have in common."""

    params: SamplingParams
    max_tokens: int
    constraint: GrammarMatcher | None
    chat_format: ChatFormat
    tools: ToolChoice
    bans: TokenBans


class Generation:
    """The `SequenceListener` of one answer. It emits each token, on the engine's thread."""

    def __init__(
        self,
        index: int,
        rules: GenerationRules,
        vocabulary: Vocabulary,
        emit: Callable[[Event], None],
    ) -> None:
        params = rules.params
        self.prompt_token_ids: list[int] = []
        self._index = index
        self._rules = rules
        self._params = params
        self._vocabulary = vocabulary
        self._emit = emit
        self._constraint: GrammarMatcher | None = None  # A copy may be large, so it is made late.
        text = IncrementalDetokenizer(params.stop_strings, params.include_stop_str_in_output)
        self._parser = OutputParser(vocabulary.tokenizer, rules.chat_format, text, rules.tools)
        self._random = random.Random(None if params.seed is None else f"{params.seed} {index}")
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._counts: Counter[int] = Counter()  # Of the answer's tokens.
        self._seen: set[int] = set()  # In the prompt or the answer.
        patterns = params.repetition_detection
        self._loops = (
            RepetitionDetector(patterns) if patterns and patterns.max_pattern_size else None
        )
        self._tokens: list[int] = []
        self._cumulative_logprob = 0.0

    def begin(self, prompt: Prompt) -> None:
        self.prompt_token_ids = prompt.token_ids.tolist()
        self._seen.update(self.prompt_token_ids)
        self._parser.reasoning.begin(self.prompt_token_ids)

    def rule(self) -> SamplingRule:
        params = self._params
        return SamplingRule(
            temperature=params.temperature if params.temperature >= MIN_TEMPERATURE else 0,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            draw=self._random.random(),
            repetition_penalty=params.repetition_penalty,
            repeated=self._seen if params.repetition_penalty != 1 else (),
            offsets=self._offsets(),
            banned=self._banned(),
            allowed=self._allowed(),
            logprobs=params.logprobs,
        )

    def accept(self, sampled: SampledToken) -> bool:
        token = sampled.token
        self._tokens.append(token)
        self._counts[token] += 1
        self._seen.add(token)
        delta = CompletionOutput(self._index, token_ids=[token])
        ends = self._is_end(token)
        stops = ends or token in self._stop_ids
        constraint = self._active_constraint()
        if stops:
            delta.finish_reason = "stop"
            delta.stop_reason = None if ends else token
        elif constraint and not constraint.accept(token):
            delta.finish_reason = "stop"
        elif self._length >= self._rules.max_tokens:
            delta.finish_reason = "length"
        elif self._loops and self._loops.push(token) and self._length >= self._params.min_tokens:
            delta.finish_reason = "repetition"
            delta.stop_reason = "repetition_detected"
        self._add_text(delta, token, self._shown_bytes(token, stops))
        if sampled.scores:
            self._cumulative_logprob += sampled.scores[0].logprob
            delta.cumulative_logprob = self._cumulative_logprob
            delta.logprobs = [logprobs_of(sampled.scores, self._vocabulary.tokenizer)]
        if delta.finish_reason:
            self._constraint = None
        self._emit(TokenEvent(delta, time.perf_counter()))
        return delta.finish_reason is None

    def fail(self, error: GliskError) -> None:
        self._emit(error)

    @property
    def is_constrained(self) -> bool:
        return self._rules.constraint is not None

    def forced_tokens(self) -> list[int]:
        """Returns the next tokens, as far as the grammar leaves no choice."""
        constraint = self._active_constraint()
        return constraint.forced_tokens() if constraint else []

    @property
    def _length(self) -> int:
        return len(self._tokens)

    def _banned(self) -> set[int]:
        reasoning = self._parser.reasoning
        banned = self._rules.bans.after(self._tokens)
        constrained_part_is_ahead = self.is_constrained and reasoning.open
        if self._length < self._params.min_tokens or constrained_part_is_ahead:
            banned |= {*self._stop_ids, *self._vocabulary.end_ids}
        if self.is_constrained and self._tokens and reasoning.open_id is not None:
            banned.add(reasoning.open_id)  # A grammar of calls may begin with it.
        return banned

    def _allowed(self) -> NDArray[np.uint8] | None:
        reasoning = self._parser.reasoning
        budget = self._params.thinking_token_budget
        if reasoning.open and budget is not None and reasoning.tokens >= budget:
            return bitmask([reasoning.close_id or 0], self._vocabulary.size)
        constraint = self._active_constraint()
        return self._rules.bans.allowed(constraint.allowed() if constraint else None)

    def _active_constraint(self) -> GrammarMatcher | None:
        """Returns the grammar's matcher once reasoning is over; it binds only the answer."""
        if self._rules.constraint is None or self._parser.reasoning.open:
            return None
        self._constraint = self._constraint or self._rules.constraint.copy()
        return self._constraint

    def _offsets(self) -> dict[int, float]:
        """Returns what the biases and the presence and frequency penalties add to logits."""
        params = self._params
        offsets = dict(params.logit_bias or {})
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._counts.items():
                penalty = params.presence_penalty + params.frequency_penalty * count
                offsets[token] = offsets.get(token, 0) - penalty
        return offsets

    def _is_end(self, token: int) -> bool:
        """Returns whether the token ends the answer. A grammar's end cannot be ignored."""
        ignored = self._params.ignore_eos and not self.is_constrained
        return token in self._vocabulary.end_ids and not ignored

    def _shown_bytes(self, token: int, stops: bool) -> bytes:
        if self._params.skip_special_tokens and token in self._vocabulary.skipped_ids:
            return b""
        if stops and not self._params.include_stop_str_in_output:
            return b""
        return self._vocabulary.tokenizer.token_bytes(token)

    def _add_text(self, delta: CompletionOutput, token: int, data: bytes) -> None:
        """Parses the token into the delta. A stop string or a call may end the answer."""
        may_stop = self._length > self._params.min_tokens
        parsed = self._parser.push(
            token, data, may_stop=may_stop, last=delta.finish_reason is not None
        )
        delta.reasoning = parsed.reasoning
        delta.reasoning_tokens = self._parser.reasoning.tokens
        delta.text = parsed.text
        delta.content = parsed.content
        delta.tool_calls = parsed.calls
        if self._parser.text.stopped_by is not None:
            delta.finish_reason = "stop"
            delta.stop_reason = self._parser.text.stopped_by
        if parsed.is_last_call:
            delta.finish_reason = "stop"
