"""The listeners that choose Whisper's tokens."""

import random
from dataclasses import dataclass

import numpy as np

from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.outputs.repetition import RepetitionDetector
from glisk.runtime.handles import FutureListener
from glisk.tasks.speech.recogniser import LOOP_DETECTION
from glisk.tasks.speech.whisper.tokens import WhisperTokens


class TokenClassifier(FutureListener[SampledToken]):
    """Takes one token, with its scores."""

    def __init__(self, rule: SamplingRule) -> None:
        super().__init__()
        self._rule = rule

    def rule(self) -> SamplingRule:
        return self._rule

    def accept(self, sampled: SampledToken) -> bool:
        self.future.set_result(sampled)
        return False


@dataclass(frozen=True)
class DecodingAttempt:
    """The tokens of one attempt at a window."""

    tokens: list[int]  # Without the end token.
    temperature: float
    avg_logprob: float
    is_whole: bool  # Or else it looped, or ran out of room.


class WindowSampler(FutureListener[DecodingAttempt]):
    """Samples up to `room` tokens for a window, by the rules for Whisper's timestamps."""

    def __init__(
        self, tokens: WhisperTokens, room: int, temperature: float, seed: str, *, timed: bool
    ) -> None:
        super().__init__()
        self._vocabulary = tokens
        self._room = room
        self._temperature = temperature
        self._random = random.Random(seed)
        self._timed = timed
        self._loops = RepetitionDetector(LOOP_DETECTION)
        self._tokens: list[int] = []
        self._logprob = 0.0

    def rule(self) -> SamplingRule:
        allowed = self._vocabulary.allowed_after(self._tokens, timed=self._timed)
        return SamplingRule(
            temperature=self._temperature,
            draw=self._random.random(),
            allowed=np.packbits(allowed, bitorder="little"),
            pooled_from=self._vocabulary.first_timestamp if self._timed else None,
            logprobs=0,
            scores_adjusted=True,
        )

    def accept(self, sampled: SampledToken) -> bool:
        token = sampled.token
        self._logprob += sampled.scores[0].logprob
        ends = token == self._vocabulary.end
        if not ends:
            self._tokens.append(token)
            loops = not self._vocabulary.is_time(token) and self._loops.push(token)
            if not loops and len(self._tokens) < self._room:
                return True
        mean = self._logprob / (len(self._tokens) + 1)
        self.future.set_result(
            DecodingAttempt(self._tokens, self._temperature, mean, is_whole=ends)
        )
        return False
