"""Has replicas read pages. The command keeps the model's answers, and sends them along."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.inputs.lazy_data import DataBudget
from glisk.loading.distributed.launch import Launcher
from glisk.tasks.documents.layer.pages import GROUP
from glisk.tasks.documents.loading import ReadingOptions, load_model, require_extra
from glisk.tasks.documents.model.answers import Answer
from glisk.tasks.documents.model.asking import AnswerStore, DocumentModel
from glisk.tasks.documents.page import Page, PageContent
from glisk.tasks.documents.pixels import PageDecoder
from glisk.tasks.documents.reader import PageReader
from glisk.tasks.replicas import Replicas
from glisk.utils.in_order import results_in_order
from glisk.utils.interrupts import Interrupt
from glisk.utils.lazy import Lazy

# Pages in one call. A PDF's text is laid out a group at a time, so fewer would repeat more work.
RUN = GROUP // 2
RUNS_AT_ONCE = 4  # A run may be a single page.


@dataclass
class PageRun:
    """Pages of one file. It is their `AnswerStore`, by their frames."""

    pages: list[Page]
    kept: dict[int, Mapping[str, Answer]] = field(default_factory=dict)
    new: dict[int, Mapping[str, Answer]] = field(default_factory=dict)

    def answers(self, page: Page) -> Mapping[str, Answer]:
        return self.kept.get(page.frame, {})

    def put(self, page: Page, answers: Mapping[str, Answer]) -> None:
        self.new[page.frame] = answers


class Reply(NamedTuple):
    contents: list[PageContent]
    new_answers: dict[int, Mapping[str, Answer]]


class PageWorker:
    """The `Worker` that reads runs of pages. It loads its model once a page needs that."""

    capacity = RUNS_AT_ONCE

    def __init__(self, reading: ReadingOptions, settings: Settings, launcher: Launcher) -> None:
        require_extra()
        self._reading = reading
        self._limits = settings.limits
        self._budget = DataBudget(settings.limits.pixel_bytes)
        self._runtime = Lazy(lambda: load_model(settings, launcher))

    def close(self) -> None:
        if self._runtime.made:
            self._runtime.made.close()

    def read(self, run: PageRun, interrupt: Interrupt) -> Reply:
        def model() -> DocumentModel:
            return DocumentModel(self._runtime.get(), run, self._reading.max_tokens)

        decoder = PageDecoder(self._limits, self._budget, interrupt)
        reader = PageReader(model, decoder, self._reading.text_layer)
        return Reply(list(reader.read(run.pages, RUN)), run.new)


@dataclass(frozen=True)
class ReplicatedReader:
    """Reads pages as a `PageReader` does."""

    replicas: Replicas[PageWorker]
    store: AnswerStore

    def read(self, pages: Iterable[Page], in_flight: int) -> Generator[PageContent, None, None]:
        """The replicas' capacity takes the place of `in_flight`."""
        sent: deque[PageRun] = deque()

        def submitted() -> Iterator[Future[Reply]]:
            for _, own in groupby(pages, lambda page: (page.blob, page.frame // RUN)):
                sent.append(self._run(list(own)))
                yield self.replicas.submit(PageWorker.read, sent[-1])

        with contextlib.closing(results_in_order(submitted(), self.replicas.capacity)) as replies:
            for contents, new in replies:
                for page, content in zip(sent.popleft().pages, contents, strict=True):
                    if page.frame in new:
                        self.store.put(page, new[page.frame])
                    yield replace(content, page=page)

    def _run(self, pages: list[Page]) -> PageRun:
        run = PageRun(pages)
        with contextlib.suppress(InputError):  # The replica will say what is wrong with the file.
            run.kept = {page.frame: self.store.answers(page) for page in pages if not page.fault}
        return run
