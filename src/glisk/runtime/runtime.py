"""A loaded model with its engine running. The library and the server are thin layers over it."""

import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from glisk.config.params import SamplingParams
from glisk.config.settings import Settings
from glisk.engine.sequence import Sequence
from glisk.engine.thread import EngineThread
from glisk.errors import GliskError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.items import Interrupt, never
from glisk.outputs.generation import Event, Generation, Vocabulary
from glisk.outputs.grammar import Constraint, Grammars
from glisk.outputs.results import CompletionOutput, RequestMetrics, RequestOutput
from glisk.prompt.prompt import Prompt
from glisk.runtime import tiering
from glisk.runtime.loading import load
from glisk.runtime.startup import start_engine

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass
class Request:
    given: Conversation | RawPrompt
    params: SamplingParams
    priority: int = 0
    arrival: float = field(default_factory=time.perf_counter)
    metrics: RequestMetrics = field(default_factory=RequestMetrics)


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has been checked in full, and is ready for the engine."""

    request: Request
    prompt: Prompt
    constraint: Constraint | None


class RunningRequest:
    """A job in the engine. Its owner passes each event that it emits to `output`."""

    def __init__(
        self, job: PreparedRequest, generations: list[Generation], thread: EngineThread
    ) -> None:
        self.request_id = uuid.uuid4().hex
        self.finished = False
        self._request, self._generations, self._thread = job.request, generations, thread
        self._sequences = [Sequence(job.prompt, g, job.request.priority) for g in generations]
        self._open = set(range(len(generations)))
        self._answers = [CompletionOutput(index) for index in range(len(generations))]
        job.request.metrics.pieces = len(job.prompt.spans)
        thread.add(self._sequences)

    def output(self, event: Event) -> RequestOutput:
        """What the event adds. Raises it if it is an error."""
        if isinstance(event, GliskError):
            raise event
        metrics, elapsed = self._request.metrics, time.perf_counter() - self._request.arrival
        metrics.first_token_seconds = metrics.first_token_seconds or elapsed
        self._answers[event.index].extend(event)
        if event.finish_reason:
            self._open.discard(event.index)
            self.finished = not self._open
            usage = self._sequences[event.index].usage
            metrics.tower_seconds += usage.tower_seconds
            metrics.prefill_seconds += usage.prefill_seconds
            metrics.pieces_encoded += usage.pieces_encoded
            metrics.generate_seconds = elapsed - metrics.first_token_seconds
        return self._with([event], self._generations[event.index])

    def whole(self) -> RequestOutput:
        """All that has passed through `output`."""
        return self._with(self._answers, self._generations[0])

    def cancel(self) -> None:
        while self._open:
            self._thread.cancel(self._sequences[self._open.pop()])

    def _with(self, outputs: list[CompletionOutput], source: Generation) -> RequestOutput:
        cached, metrics = self._sequences[0].usage.cached_tokens or 0, self._request.metrics
        ids = source.prompt_token_ids
        return RequestOutput(self.request_id, ids, outputs, self.finished, cached, metrics)


class Runtime:
    """Thread-safe."""

    def __init__(self, settings: Settings, encoders: tiering.Encoders | None = None) -> None:
        stores, loaded = tiering.stores(settings), load(settings)
        self.settings, self.prompter, self.network = settings, loaded.prompter, loaded.network
        generation = loaded.checkpoint.json("generation_config.json")
        self.sampling_defaults: dict[str, Any] = {
            name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None
        }
        tokenizer, size = self.prompter.tokenizer, self.network.decoder.config.vocabulary
        listed = generation.get("eos_token_id", loaded.checkpoint.config.get("eos_token_id"))
        named = tokenizer.token_id(loaded.checkpoint.named_tokens().get("eos_token", ""))
        ends = [named, *(listed if isinstance(listed, list) else [listed])]
        end_ids = frozenset(token for token in ends if token is not None and 0 <= token < size)
        self._vocabulary = Vocabulary(tokenizer, size, end_ids)
        self._grammars = Grammars(tokenizer, size, end_ids)
        self.thread = start_engine(settings, loaded, stores, encoders)
        self.close = weakref.finalize(self, self.thread.close)  # Also runs at exit.

    def check(self, params: SamplingParams, options: PromptOptions) -> Constraint | None:
        """Raises if these do not suit the model, whatever the prompt."""
        self.prompter.check_token_ids(list(params.logit_bias or ()), "logit_bias")
        self.prompter.check_token_ids(params.stop_token_ids or (), "stop_token_ids")
        self.prompter.subjects((), options)
        wanted = params.structured_outputs
        return self._grammars.compile(wanted) if wanted else None

    def prepare(self, request: Request, interrupt: Interrupt = never) -> PreparedRequest:
        """Decodes media, so it may take a while. Links must have been fetched."""
        began = time.perf_counter()
        constraint = self.check(request.params, request.given.options)
        prompt = self.prompter.build(request.given, interrupt)
        request.metrics.media_seconds += time.perf_counter() - began
        return PreparedRequest(request, prompt, constraint)

    def start(self, job: PreparedRequest, emit: Callable[[Event], None]) -> RunningRequest:
        """`emit` is called on the engine's thread, and must be quick."""
        params, constraint = job.request.params, job.constraint
        room = self.prompter.max_length - job.prompt.pruned_length
        length = min(room, params.max_tokens or room)
        chat = isinstance(job.request.given, Conversation)
        generations = [
            Generation(
                index,
                params,
                length,
                self._vocabulary,
                constraint and constraint.copy(),
                emit,
                chat,
            )
            for index in range(params.n)
        ]
        return RunningRequest(job, generations, self.thread)
