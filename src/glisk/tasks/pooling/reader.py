"""Runs one prompt through the engine, and pools its states."""

from concurrent.futures import Future

from glisk.backends.ops import Floats
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.errors import GliskError
from glisk.models.pooling import Pooling
from glisk.prompt.prompt import Prompt
from glisk.runtime.stats import RequestStats
from glisk.step import ChunkResult, Readout


class PoolingReader:
    """The `PromptReader` and the `SequenceListener` of a sequence that may generate nothing."""

    def __init__(self, prompt: Prompt, pooling: Pooling) -> None:
        self.total: Future[Floats] = Future()
        self.prompt = prompt
        self.stats = RequestStats()
        self._pooling = pooling
        self._unread = pooling.rows(prompt.pruned_length)
        self._total: Floats | None = None

    @property
    def start(self) -> int:
        return self._unread.start if self._unread else len(self.prompt)

    def readout(self, prompt: Prompt, tokens: range) -> Readout:
        first = self._unread.start - tokens.start
        return Readout(vectors=range(first, min(first + len(self._unread), len(tokens))))

    def receive(self, tokens: range, result: ChunkResult) -> None:
        assert result.vectors is not None
        self._total = self._pooling.add(self._total, result.vectors)
        self._unread = self._unread[len(result.vectors) :]
        if not self._unread:
            self.total.set_result(self._total)

    def begin(self, prompt: Prompt) -> None:
        self.prompt = prompt

    def rule(self) -> SamplingRule:
        return SamplingRule()

    def accept(self, sampled: SampledToken) -> bool:
        return False

    def fail(self, error: GliskError) -> None:
        if not self.total.done():
            self.total.set_exception(error)
