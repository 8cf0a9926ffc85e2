"""Runs sequences about one window of audio. They share its keys and values by their prefix."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

import numpy as np

from glisk.backends.sampling import SamplingRule
from glisk.engine.protocols import PromptReader
from glisk.engine.sequence import Sequence
from glisk.outputs.bans import bitmask
from glisk.prompt.prompt import Adapter, Prompt, Span
from glisk.runtime.handles import FutureListener
from glisk.runtime.runtime import Runtime
from glisk.runtime.stats import RequestStats
from glisk.step import ChunkResult, Readout
from glisk.tasks.speech.pieces import piece_of
from glisk.tasks.speech.whisper.sampling import DecodingAttempt, TokenClassifier, WindowSampler
from glisk.tasks.speech.whisper.tokens import WhisperTokens
from glisk.utils.interrupts import Interrupt
from glisk.utils.types import Floats

Result = TypeVar("Result")

LIKELIEST_LANGUAGES = 12


class CrossAttentionReader:
    """A `PromptReader` of some heads' cross-attention, for the tokens from `start` on."""

    def __init__(self, start: int, heads: Collection[tuple[int, int]]) -> None:
        self.start = start
        self.weights: list[Floats] = []
        self._readout = Readout(heads=list(heads))

    def readout(self, prompt: Prompt, tokens: range) -> Readout:
        return self._readout

    def receive(self, tokens: range, result: ChunkResult) -> None:
        assert result.attention is not None
        self.weights.append(result.attention[:, self.start - tokens.stop :])
        self.start = tokens.stop


class WindowDecoder:
    """Runs Whisper's decoder on one window of audio. Each method blocks."""

    def __init__(
        self,
        runtime: Runtime,
        tokens: WhisperTokens,
        features: Floats,
        interrupt: Interrupt,
        adapter: Adapter | None = None,
        stats: RequestStats | None = None,
    ) -> None:
        self._adapter = adapter
        self._stats = stats
        self._runtime = runtime
        self._tokens = tokens
        self._interrupt = interrupt
        self._source = Span(0, piece_of(features), range(runtime.config.source_tokens))

    def language_odds(self) -> dict[str, float]:
        """Returns the probabilities of the likeliest languages, in their order."""
        codes = {token: code for code, token in self._tokens.languages.items()}
        if not codes:
            return {"en": 1}
        rule = replace(self._among(codes), logprobs=LIKELIEST_LANGUAGES, scores_adjusted=True)
        scores = self._run([self._tokens.start], TokenClassifier(rule)).scores
        return {codes[each.token]: math.exp(each.logprob) for each in scores if each.token in codes}

    def no_speech_probability(self, opening: list[int]) -> float:
        classifier = TokenClassifier(self._among([self._tokens.no_speech]))
        return math.exp(self._run(opening, classifier).scores[0].logprob)

    def attempt(
        self, prompt: list[int], temperature: float, seed: int | None, timed: bool
    ) -> DecodingAttempt:
        """Samples the window's tokens. The draws depend only on the audio and the seed."""
        room = self._runtime.input_processor.max_length - len(prompt) - 1
        name = f"{seed} {temperature} {self._source.piece.key.hex()}"
        sampler = WindowSampler(self._tokens, room, temperature, name, timed=timed)
        return self._run(prompt, sampler)

    def attention(self, text: list[int], heads: Collection[tuple[int, int]]) -> Floats:
        """Returns these heads' cross-attention, as [heads, text tokens, source rows]."""
        classifier = TokenClassifier(self._among([self._tokens.end]))
        prompt_reader = CrossAttentionReader(self._source.stop, heads)
        self._run(text, classifier, prompt_reader)
        return np.concatenate(prompt_reader.weights, axis=1)

    def _among(self, candidates: Collection[int]) -> SamplingRule:
        return SamplingRule(allowed=bitmask(list(candidates), self._tokens.size), logprobs=0)

    def _run(
        self,
        text: list[int],
        listener: FutureListener[Result],
        prompt_reader: PromptReader | None = None,
    ) -> Result:
        before = (self._source.stop, 0)
        token_ids = np.pad(np.array(text, np.int32), before)
        positions = np.pad(np.arange(len(text), dtype=np.int32), before)[None]
        prompt = Prompt(token_ids, positions, len(text), (self._source,))
        sequence = Sequence(prompt.adapted(self._adapter), listener, prompt_reader=prompt_reader)
        with self._runtime.submit_sequences(
            [sequence], [listener.future], self._interrupt
        ) as handle:
            (result,) = handle.results()
        if self._stats:
            self._stats.add(len(prompt), len(sequence.tokens) - len(prompt), sequence.usage)
        return result
