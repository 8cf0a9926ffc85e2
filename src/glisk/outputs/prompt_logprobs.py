"""The logprobs of a prompt's own tokens."""

import sys
from collections.abc import Iterable

from glisk.backends.sampling import TokenLogprob
from glisk.outputs.results import Logprob
from glisk.prompt.prompt import Prompt
from glisk.prompt.tokenizer import Tokenizer
from glisk.step import ChunkResult, LogprobTargets, Readout


def logprobs_of(scores: Iterable[TokenLogprob], tokenizer: Tokenizer) -> dict[int, Logprob]:
    logprobs = {}
    for score in scores:
        text = tokenizer.token_bytes(score.token).decode(errors="replace")
        logprobs[score.token] = Logprob(score.logprob, score.rank, text)
    return logprobs


class PromptLogprobs:
    """Collects a prompt's logprobs, once for all of a request's sequences, before any token."""

    def __init__(self, length: int, alternatives: int, tokenizer: Tokenizer) -> None:
        self.logprobs: list[dict[int, Logprob] | None] = [None]  # Nothing predicts the first.
        self._length = length
        self._alternatives = alternatives
        self._tokenizer = tokenizer

    @property
    def start(self) -> int:
        return len(self.logprobs) - 1 if len(self.logprobs) < self._length else sys.maxsize

    def readout(self, prompt: Prompt, tokens: range) -> Readout:
        following = prompt.token_ids[tokens.start + 1 : tokens.stop + 1].tolist()
        return Readout(targets=LogprobTargets(following, self._alternatives))

    def receive(self, tokens: range, result: ChunkResult) -> None:
        new = result.scores[self.start - tokens.start :]
        self.logprobs += [logprobs_of(scores, self._tokenizer) for scores in new]
