"""What a thread holds while the engine works for it. Leaving a handle's `with` block cancels it."""

import contextlib
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.engine.sequence import Sequence as EngineSequence
from glisk.engine.thread import EngineThread
from glisk.errors import GliskError
from glisk.outputs.generation import Event
from glisk.outputs.results import RequestOutput
from glisk.prompt.prompt import Prompt
from glisk.runtime.request import RequestProgress, RunningRequest
from glisk.utils.interrupts import POLL_SECONDS, Interrupt, result_of

Result = TypeVar("Result")


@dataclass(frozen=True)
class RequestHandle:
    """A request in the engine. Iterating it yields what each token adds."""

    request: RunningRequest
    events: queue.SimpleQueue[Event]
    interrupt: Interrupt

    def __iter__(self) -> Iterator[RequestOutput]:
        while not self.request.finished:
            self.interrupt()
            with contextlib.suppress(queue.Empty):
                yield self.request.output(self.events.get(timeout=POLL_SECONDS))

    def result(self, on_progress: Callable[[RequestProgress], None] | None = None) -> RequestOutput:
        """Waits for the whole answer. `on_progress` is called with each change meanwhile."""
        latest = None
        while not self.request.finished:
            self.interrupt()
            if on_progress and self.events.empty() and (now := self.request.progress()) != latest:
                latest = now
                on_progress(now)
            with contextlib.suppress(queue.Empty):
                self.request.output(self.events.get(timeout=POLL_SECONDS))
        return self.request.whole()

    def cancel(self) -> None:
        self.request.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class FutureListener(Generic[Result]):
    """Completes a future for a sequence. It generates nothing, unless a subclass does."""

    def __init__(self) -> None:
        self.future: Future[Result] = Future()

    def begin(self, prompt: Prompt) -> None:
        pass

    def rule(self) -> SamplingRule:
        return SamplingRule()

    def accept(self, sampled: SampledToken) -> bool:
        return False

    def fail(self, error: GliskError) -> None:
        if not self.future.done():
            self.future.set_exception(error)


@dataclass(frozen=True)
class SequenceHandle(Generic[Result]):
    """Sequences in the engine, each with the future that its listener completes."""

    sequences: Sequence[EngineSequence]
    futures: Sequence[Future[Result]]
    thread: EngineThread
    interrupt: Interrupt

    def results(self) -> list[Result]:
        result_of(self.futures[-1], self.interrupt)  # One wait, for nearly all of them.
        return [result_of(future, self.interrupt) for future in self.futures]

    def cancel(self) -> None:
        for sequence, future in zip(self.sequences, self.futures, strict=True):
            if not future.done():
                self.thread.cancel(sequence)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
