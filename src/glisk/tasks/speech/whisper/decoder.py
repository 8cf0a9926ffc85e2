"""Runs sequences about one window of audio. They share its keys and values by their prefix."""

import math
from collections.abc import Collection
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from glisk.backends.sampling import SampledToken
from glisk.engine.protocols import PromptReader
from glisk.engine.sequence import Sequence
from glisk.inputs.items import piece_key
from glisk.inputs.lazy_data import Decoded
from glisk.prompt.prompt import AUDIO, Adapter, Piece, Prompt, Span
from glisk.runtime.handles import FutureListener
from glisk.runtime.runtime import Runtime
from glisk.runtime.stats import RequestStats
from glisk.step import ChunkResult, Readout
from glisk.tasks.speech.whisper.sampling import DecodingAttempt, TokenClassifier, WindowSampler
from glisk.tasks.speech.whisper.tokens import WhisperTokens
from glisk.utils.interrupts import Interrupt
from glisk.utils.types import Floats

Result = TypeVar("Result")


class HeldFeatures:
    """A `PieceSource` of one piece that is always at hand."""

    def __init__(self, features: Floats) -> None:
        self._data: Decoded = Future()
        self._data.set_result([features])

    def request(self) -> Decoded:
        return self._data

    def request_if_room(self) -> Decoded:
        return self._data

    def release(self) -> None:
        pass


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
        piece = Piece(piece_key(features, b""), AUDIO, HeldFeatures(features), 0)
        self._source = Span(0, piece, range(runtime.config.source_tokens))

    def language(self) -> str:
        codes = {token: code for code, token in self._tokens.languages.items()}
        return codes[self._choose([self._tokens.start], codes).token] if codes else "en"

    def no_speech_probability(self, opening: list[int]) -> float:
        return math.exp(self._choose(opening, [self._tokens.no_speech]).scores[0].logprob)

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
        classifier = TokenClassifier([self._tokens.end], self._tokens.size)
        prompt_reader = CrossAttentionReader(self._source.stop, heads)
        self._run(text, classifier, prompt_reader)
        return np.concatenate(prompt_reader.weights, axis=1)

    def _choose(self, text: list[int], candidates: Collection[int]) -> SampledToken:
        classifier = TokenClassifier(candidates, self._tokens.size)
        return self._run(text, classifier)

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
