"""Has the model read pages, several at once, and gives their texts in order."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import NamedTuple

from glisk.config.params import RepetitionDetectionParams, SamplingParams
from glisk.errors import GliskError, InputError
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.models.prompts import Markup
from glisk.outputs.results import RequestOutput
from glisk.runtime.handles import RequestHandle
from glisk.runtime.request import Request, RequestProgress
from glisk.runtime.runtime import Runtime
from glisk.tasks.documents.page import Page, PageText
from glisk.tasks.documents.store import PageStore
from glisk.utils.in_order import in_order
from glisk.utils.interrupts import Interrupt, never_interrupt

# A loop is at least 480 tokens, which dotted lines and empty rows of a table seldom reach.
LOOP_DETECTION = RepetitionDetectionParams(min_pattern_size=48, max_pattern_size=400, min_count=10)
MIN_LOOP_LENGTH = 400  # In characters.
RETRY_TEMPERATURE = 0.4
PROBLEMS = {
    "length": "the model's answer was cut off by --max-tokens or the context's length",
    "repetition": "the model began to repeat itself",
}


class StartedPage(NamedTuple):
    """A page in the engine, or one whose text or fault is known already."""

    page: Page
    attempt: RequestHandle | PageText

    def cancel(self) -> None:
        if isinstance(self.attempt, RequestHandle):
            self.attempt.cancel()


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
        on_progress: Callable[[RequestProgress], None] | None = None,
        on_result: Callable[[RequestOutput], None] = lambda _: None,
    ) -> None:
        self._on_result = on_result
        self._interrupt = interrupt
        self._on_progress = on_progress
        self.runtime = runtime
        self._store = store
        self._ocr_prompt = runtime.input_processor.ocr_prompt
        self._params = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            skip_special_tokens=self._ocr_prompt.markup is Markup.MARKDOWN,
            repetition_detection=LOOP_DETECTION,
        )

    def read(
        self, pages: Iterable[Page], in_flight: int
    ) -> Generator[tuple[Page, PageText], None, None]:
        """Works on `in_flight` pages at a time. Closing it cancels those."""
        begun = (StartedPage(page, self._begin(page)) for page in pages)
        with contextlib.closing(in_order(begun, in_flight)) as started:
            for page, attempt in started:
                yield page, self._finish(page, attempt)

    def _begin(self, page: Page) -> RequestHandle | PageText:
        if page.fault:
            return PageText("", page.fault)
        try:
            text = self._store.get(page)
        except InputError as error:
            return _failed(error)
        return self._start(page, self._params) if text is None else PageText(text)

    def _finish(self, page: Page, attempt: RequestHandle | PageText) -> PageText:
        """Waits for a page. Greedy decoding is what loops, so a second attempt samples."""
        if isinstance(attempt, PageText):
            return attempt
        page_text = self._wait(attempt)
        if page_text.problem:
            sampled = replace(self._params, temperature=RETRY_TEMPERATURE, seed=0)
            second = self._wait(self._start(page, sampled))
            if not second.problem:
                page_text = second
        if not page_text.problem:
            self._store.put(page, page_text.text)
        return page_text

    def _start(self, page: Page, params: SamplingParams) -> RequestHandle | PageText:
        media = Media("the page", page.blob, "image", page=page.frame, needs_boxes=False)
        turn = Turn("user", [media, self._ocr_prompt.prompt])
        request = Request(Conversation([turn], PromptOptions()), params)
        try:
            return self.runtime.submit(request, self._interrupt)
        except InputError as error:
            return _failed(error)

    def _wait(self, attempt: RequestHandle | PageText) -> PageText:
        if isinstance(attempt, PageText):
            return attempt
        try:
            with attempt:
                result = attempt.result(self._on_progress)
        except GliskError as error:
            if self.runtime.stopped:  # That is no fault of this page's.
                raise
            return _failed(error)
        self._on_result(result)
        answer = result.outputs[0]
        text = without_loop(answer.text) if answer.finish_reason == "repetition" else answer.text
        # JSON can spell half of a surrogate pair, which no file can hold.
        text = self._ocr_prompt.as_markup(text).encode(errors="replace").decode()
        return PageText(text.strip(), PROBLEMS.get(answer.finish_reason or ""))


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
