"""What a request cost, in one shape for every task."""

import threading
from dataclasses import dataclass, field
from typing import Self

from glisk.engine.sequence import Usage
from glisk.outputs.results import RequestMetrics, RequestOutput


@dataclass
class RequestStats:
    """The tokens and times of one request. Several threads may add to it."""

    times: RequestMetrics = field(default_factory=RequestMetrics)
    prompt_tokens: int = 0
    answer_tokens: list[int] = field(default_factory=lambda: [0])  # Of each answer.
    finish_reasons: list[str | None] = field(default_factory=lambda: ["stop"])
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)

    @classmethod
    def of(cls, result: RequestOutput) -> Self:
        """Returns the stats of a finished generation."""
        lengths = [len(answer.token_ids) for answer in result.outputs]
        reasons = [answer.finish_reason for answer in result.outputs]
        return cls(result.metrics, len(result.prompt_token_ids), lengths, reasons)

    def add(self, prompt_tokens: int, generated_tokens: int, usage: Usage | RequestMetrics) -> None:
        """Adds one of the sequences that make up the request's single answer."""
        with self._lock:
            self.prompt_tokens += prompt_tokens
            self.answer_tokens[0] += generated_tokens
            self.times.tower_seconds += usage.tower_seconds
            self.times.prefill_seconds += usage.prefill_seconds
