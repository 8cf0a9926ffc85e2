"""Has the model transcribe pages, several at once, and gives their transcripts in order."""

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import NamedTuple

from glisk.config.params import RepetitionDetectionParams, SamplingParams
from glisk.errors import GliskError, InputError
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.models.prompts import Markup
from glisk.outputs.generation import Event
from glisk.outputs.results import RequestOutput
from glisk.runtime.request import Request, RequestProgress, RunningRequest
from glisk.runtime.runtime import Runtime
from glisk.tasks.documents.page import Page, PageText
from glisk.tasks.documents.store import PageStore
from glisk.utils.interrupts import POLL_SECONDS, Interrupt, never_interrupt

# A loop is at least 480 tokens, which dotted lines and empty rows of a table seldom reach.
LOOP_DETECTION = RepetitionDetectionParams(min_pattern_size=48, max_pattern_size=400, min_count=10)
MIN_LOOP_LENGTH = 400  # In characters.
RETRY_TEMPERATURE = 0.4
PROBLEMS = {
    "length": "the model's answer was cut off by --max-tokens or the context's length",
    "repetition": "the model began to repeat itself",
}


class PageAttempt(NamedTuple):
    request: RunningRequest
    events: queue.SimpleQueue[Event]


class PageReader:
    """Has the model read pages. While one is in the tower, those before it generate.

    `on_progress` is called with the oldest page's progress, and `on_result` after each attempt.
    """

    def __init__(
        self,
        runtime: Runtime,
        store: PageStore,
        max_tokens: int,
        interrupt: Interrupt = never_interrupt,
        on_progress: Callable[[RequestProgress], None] = lambda _: None,
        on_result: Callable[[RequestOutput], None] = lambda _: None,
    ) -> None:
        self._on_result = on_result
        self._interrupt = interrupt
        self._on_progress = on_progress
        self._running: set[RunningRequest] = set()
        self.runtime = runtime
        self._store = store
        self._transcription = runtime.input_processor.ocr_prompt
        self._params = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            skip_special_tokens=self._transcription.markup is Markup.MARKDOWN,
            repetition_detection=LOOP_DETECTION,
        )

    def read(
        self, pages: Iterable[Page], in_flight: int
    ) -> Generator[tuple[Page, PageText], None, None]:
        """Works on `in_flight` pages at a time. Closing it cancels those."""
        started: deque[tuple[Page, PageAttempt | PageText]] = deque()
        try:
            for page in pages:
                started.append((page, self._begin(page)))
                if len(started) >= in_flight:
                    yield self._finish(*started.popleft())
            while started:
                yield self._finish(*started.popleft())
        finally:
            while self._running:
                self._running.pop().cancel()

    def _begin(self, page: Page) -> PageAttempt | PageText:
        if page.fault:
            return PageText("", page.fault)
        try:
            text = self._store.get(page)
        except InputError as error:
            return _failed(error)
        return self._start(page, self._params) if text is None else PageText(text)

    def _finish(self, page: Page, attempt: PageAttempt | PageText) -> tuple[Page, PageText]:
        """Waits for a page. Greedy decoding is what loops, so a second attempt samples."""
        if isinstance(attempt, PageText):
            return page, attempt
        transcript = self._wait(attempt)
        if transcript.problem:
            sampled = replace(self._params, temperature=RETRY_TEMPERATURE, seed=0)
            second = self._wait(self._start(page, sampled))
            if not second.problem:
                transcript = second
        if not transcript.problem:
            self._store.put(page, transcript.text)
        return page, transcript

    def _start(self, page: Page, params: SamplingParams) -> PageAttempt | PageText:
        media = Media("the page", page.blob, "image", page=page.frame, needs_boxes=False)
        turn = Turn("user", [media, self._transcription.prompt])
        request = Request(Conversation([turn], PromptOptions()), params)
        try:
            prepared = self.runtime.prepare(request, self._interrupt)
        except InputError as error:
            return _failed(error)
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        running = self.runtime.start(prepared, events.put)
        self._running.add(running)
        return PageAttempt(running, events)

    def _wait(self, attempt: PageAttempt | PageText) -> PageText:
        if isinstance(attempt, PageText):
            return attempt
        try:
            self._follow(attempt)
        except GliskError as error:
            if self.runtime.thread.stopped:  # That is no fault of this page's.
                raise
            return _failed(error)
        result = attempt.request.whole()
        self._on_result(result)
        answer = result.outputs[0]
        text = without_loop(answer.text) if answer.finish_reason == "repetition" else answer.text
        # JSON can spell half of a surrogate pair, which no file can hold.
        text = self._transcription.as_markup(text).encode(errors="replace").decode()
        return PageText(text.strip(), PROBLEMS.get(answer.finish_reason or ""))

    def _follow(self, attempt: PageAttempt) -> None:
        """Takes an attempt's events until it has finished."""
        latest = None
        while not attempt.request.finished:
            self._interrupt()
            if attempt.events.empty() and (progress := attempt.request.progress()) != latest:
                latest = progress
                self._on_progress(progress)
            with contextlib.suppress(queue.Empty):
                attempt.request.output(attempt.events.get(timeout=POLL_SECONDS))
        self._running.remove(attempt.request)


def _failed(error: GliskError) -> PageText:
    return PageText("", error.reason if isinstance(error, InputError) else str(error))


def without_loop(text: str) -> str:
    """Leaves one copy of what the text ends in repeating."""
    for size in range(1, len(text) // 2):
        unit = text[-size:]
        if text.endswith(unit * max(LOOP_DETECTION.min_count - 1, MIN_LOOP_LENGTH // size)):
            end = len(text)
            while text.endswith(unit * 2, 0, end):
                end -= size
            return text[:end]
    return text
