"""A request on its way: as it was given, as it is ready for the engine, and as it runs."""

import time
import uuid
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from glisk.chat.tools.choice import ToolChoice
from glisk.config.params import SamplingParams
from glisk.engine.drafts.lookup import PredictionDrafter
from glisk.engine.sequence import Sequence
from glisk.engine.thread import EngineThread
from glisk.errors import GliskError
from glisk.inputs.conversation import Conversation, RawPrompt
from glisk.outputs.generation import Event, Generation, GenerationRules, TokenEvent
from glisk.outputs.prompt_logprobs import PromptLogprobs
from glisk.outputs.results import CompletionOutput, RequestMetrics, RequestOutput
from glisk.prompt.prompt import Adapter, Prompt


@dataclass
class Request:
    """A prompt or a conversation, with how to answer it."""

    given: Conversation | RawPrompt
    params: SamplingParams
    priority: int = 0
    # By default the model may call any tool that it is shown.
    tool_choice: ToolChoice | None = None
    # Requests of one group together get one share of the engine.
    group: Hashable = field(default_factory=object)
    adapter: Adapter | None = None
    arrival: float = field(default_factory=time.perf_counter)
    metrics: RequestMetrics = field(default_factory=RequestMetrics)


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has been checked in full, and is ready for the engine."""

    request: Request
    prompt: Prompt
    rules: GenerationRules
    prediction: list[int]  # The caller's, or else the text of its PDFs.
    prompt_scores: PromptLogprobs | None = None


class RequestProgress(NamedTuple):
    """How far a request's first answer is. What the prefix cache had is not counted."""

    waiting: bool  # To be scheduled.
    pieces: int
    pieces_read: int
    tokens: int  # Of the prompt.
    tokens_read: int
    tokens_written: int


class RunningRequest:
    """A request in the engine. Its owner passes each event that it emits to `output`.

    Its times are those of the events, so they do not depend on how soon the owner reads them.
    """

    def __init__(
        self,
        prepared: PreparedRequest,
        generations: list[Generation],
        sequences: list[Sequence],
        thread: EngineThread,
    ) -> None:
        request = prepared.request
        self.request_id = uuid.uuid4().hex
        self.finished = False
        self.token_gap: float | None = None  # Seconds from the latest token's predecessor to it.
        self._arrival = request.arrival
        self._metrics = request.metrics
        self._metrics.pieces = len(prepared.prompt.spans)
        self._has_prediction = bool(request.params.prediction)
        self._image_sizes = list(prepared.prompt.image_sizes)
        self._prompt_text = prepared.prompt.text
        self._prompt_logprobs = prepared.prompt_scores.logprobs if prepared.prompt_scores else None
        constraint = prepared.rules.constraint
        self._last_check = constraint.last_check if constraint else None
        self._generations = generations
        self._thread = thread
        self._sequences = sequences
        self._answers = [CompletionOutput(index) for index in range(len(generations))]
        self._unfinished = set(range(len(generations)))
        self._token_times: dict[int, float] = {}  # Of each answer's latest.
        thread.add(self._sequences)

    def takes_long(self, event: Event) -> bool:
        """Returns whether `output` will wait for a worker to check the answer."""
        is_last = isinstance(event, TokenEvent) and event.delta.finish_reason is not None
        return is_last and self._last_check is not None

    def output(self, event: Event) -> RequestOutput:
        """Returns what the event adds. Raises it if it is an error."""
        if isinstance(event, GliskError):
            raise event
        delta = event.delta
        self._count_time(delta.index, event.time)
        self._answers[delta.index].extend(delta)
        if delta.finish_reason:
            self._finish(delta.index)
            if self._last_check:
                self._last_check.require_valid(self._answers[delta.index])
        return self._request_output([delta])

    def whole(self) -> RequestOutput:
        """Returns all that has passed through `output`."""
        return self._request_output(self._answers)

    def progress(self) -> RequestProgress:
        """Returns how far the first answer is. It can be a step behind the engine's thread."""
        sequence = self._sequences[0]
        prompt = sequence.prompt
        cached = sequence.usage.cached_tokens or 0
        read = max(cached, min(sequence.computed, len(prompt)))
        starts = [span.start for span in prompt.spans if span.stop > cached and not span.resumes]
        # Pruning encodes pieces before any token is computed.
        pieces_read = max(sum(start < read for start in starts), sequence.usage.pieces_encoded)
        return RequestProgress(
            waiting=sequence.usage.cached_tokens is None and not pieces_read,
            pieces=len(starts),
            pieces_read=min(pieces_read, len(starts)),
            tokens=len(prompt) - cached,
            tokens_read=read - cached,
            tokens_written=len(self._answers[0].token_ids),
        )

    def cancel(self) -> None:
        while self._unfinished:
            self._thread.cancel(self._sequences[self._unfinished.pop()])

    def _count_time(self, index: int, now: float) -> None:
        metrics = self._metrics
        if not self._token_times:
            metrics.first_token_seconds = now - self._arrival
        metrics.generate_seconds = now - self._arrival - metrics.first_token_seconds
        previous = self._token_times.get(index)
        self.token_gap = None if previous is None else now - previous
        self._token_times[index] = now

    def _finish(self, index: int) -> None:
        self._unfinished.discard(index)
        self.finished = not self._unfinished
        usage = self._sequences[index].usage
        self._metrics.tower_seconds += usage.tower_seconds
        self._metrics.prefill_seconds += usage.prefill_seconds
        self._metrics.pieces_encoded += usage.pieces_encoded
        for drafter in self._sequences[index].drafters:
            if self._has_prediction and isinstance(drafter, PredictionDrafter):
                self._metrics.accepted_prediction_tokens += drafter.accepted_tokens
                self._metrics.rejected_prediction_tokens += drafter.rejected_tokens

    def _request_output(self, outputs: list[CompletionOutput]) -> RequestOutput:
        return RequestOutput(
            request_id=self.request_id,
            prompt_token_ids=self._generations[outputs[0].index].prompt_token_ids,
            outputs=outputs,
            finished=self.finished,
            num_cached_tokens=self._sequences[0].usage.cached_tokens or 0,
            metrics=self._metrics,
            image_sizes=self._image_sizes,
            prompt=self._prompt_text,
            prompt_logprobs=self._prompt_logprobs,
        )
