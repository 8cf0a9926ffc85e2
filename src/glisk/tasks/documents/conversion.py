"""`glisk.convert`, and what the command shares with it."""

import contextlib
import functools
import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from glisk.config.defaults import DOCUMENT_MODEL, PAGE_TOKENS, TextLayerUse
from glisk.config.settings import Settings
from glisk.inputs.lazy_data import DataBudget
from glisk.tasks.documents.figures import Figures
from glisk.tasks.documents.formats import OPENINGS
from glisk.tasks.documents.joining import joined_pages
from glisk.tasks.documents.loading import (
    MAX_PAGES_IN_FLIGHT,
    ReadingOptions,
    load_model,
    require_extra,
)
from glisk.tasks.documents.output import DocumentOutput, WorseResultError
from glisk.tasks.documents.page import Page, PageContent, Way
from glisk.tasks.documents.pixels import PageDecoder
from glisk.tasks.documents.plan import ConversionPlan, OutputTarget, plan
from glisk.tasks.documents.rendering import PageRenderer
from glisk.tasks.documents.store import open_store
from glisk.tasks.documents.writers import writer_for
from glisk.tasks.output.files import OutputRefusedError, make_folder, output_lock, require_not_input
from glisk.tasks.output.guard import GuardedOutput
from glisk.tasks.replicas import Cluster
from glisk.utils.interrupts import never_interrupt

if TYPE_CHECKING:
    from glisk.tasks.documents.model.asking import DocumentModel
    from glisk.tasks.documents.reader import PageReader
    from glisk.tasks.documents.replicated import ReplicatedReader

PathLike: TypeAlias = str | os.PathLike[str]
Contents: TypeAlias = Iterator[PageContent]


@dataclass
class Conversion:
    """What `convert` made."""

    text: str | None = None  # The whole result, if there was no `output`.
    files: list[Path] = field(default_factory=list)
    pages: int = 0
    # A line for each page that is incomplete, and for each file in `kept`.
    problems: list[str] = field(default_factory=list)
    kept: list[Path] = field(default_factory=list)  # Outputs that were left as they were.
    # How many pages were read from the "text_layer", by the "model", or by "both".
    ways: dict[str, int] = field(default_factory=lambda: {way.value: 0 for way in Way})


def convert(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    to: str | None = None,
    pages: str | None = None,
    text_layer: TextLayerUse = "auto",
    password: str | None = None,
    max_tokens: int = PAGE_TOKENS,
    overwrite: bool = False,
    reread: bool = False,
    model: PathLike = DOCUMENT_MODEL,
    **options: Any,
) -> Conversion:
    """Converts PDFs, scans and folders of them. docs/documents.md describes the arguments."""
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    target = None if output is None else os.fspath(output)
    reading = ReadingOptions(text_layer=text_layer, max_tokens=max_tokens, reread=reread)
    planned = plan([os.fspath(name) for name in names], target, to, pages, password)
    stream = io.StringIO()
    with open_converter(planned, Settings.of(model, options), reading, overwrite) as job:
        result = job.run(stream)
    if output is None:
        result.text = stream.getvalue()
    return result


@contextlib.contextmanager
def open_converter(
    planned: ConversionPlan,
    settings: Settings,
    reading: ReadingOptions,
    overwrite: bool,
    cluster: Cluster | None = None,
) -> Iterator["Converter"]:
    """Checks the plan's outputs. The model and its store are opened once a page needs them."""
    require_extra()
    from glisk.tasks.documents.reader import PageReader
    from glisk.tasks.documents.replicated import PageWorker, ReplicatedReader

    outputs = (target.path for target in planned.targets if target.path)
    require_not_input(outputs, [Path(settings.chat_template or "")])
    in_flight = settings.max_num_seqs or MAX_PAGES_IN_FLIGHT
    limits = settings.limits
    decoder = PageDecoder(limits, DataBudget(limits.pixel_bytes), never_interrupt)
    with contextlib.ExitStack() as stack:
        if planned.store:
            make_folder(planned.store.parent)
        if not planned.is_folder and (path := planned.targets[0].path):
            stack.enter_context(output_lock(path))

        @functools.cache
        def model() -> "DocumentModel":
            return stack.enter_context(open_model(settings, reading, planned.store))

        @functools.cache
        def reader() -> "PageReader | ReplicatedReader":
            if cluster is None:
                return PageReader(model, decoder, reading.text_layer)
            store = stack.enter_context(open_store(planned.store, settings, reading.reread))
            replicas = cluster.start(settings, functools.partial(PageWorker, reading))
            return ReplicatedReader(stack.enter_context(replicas), store)

        yield Converter(planned, reader, decoder, in_flight, overwrite)


@contextlib.contextmanager
def open_model(
    settings: Settings, reading: ReadingOptions | None = None, store_path: Path | None = None
) -> Iterator["DocumentModel"]:
    """Loads the model that reads pages, with the store of its answers."""
    from glisk.tasks.documents.model.asking import DocumentModel

    reading = reading or ReadingOptions()
    with (
        open_store(store_path, settings, reading.reread) as store,
        contextlib.closing(load_model(settings)) as runtime,
    ):
        yield DocumentModel(runtime, store, reading.max_tokens)


class Converter:
    """Carries a plan out. Its `targets` are the outputs that were not refused at the start."""

    def __init__(
        self,
        planned: ConversionPlan,
        reader: Callable[[], "PageReader | ReplicatedReader"],
        decoder: PageDecoder,
        in_flight: int,
        overwrite: bool,
    ) -> None:
        self._reader = reader
        self._decoder = decoder
        self._in_flight = in_flight
        self._plan = planned
        self._overwrite = overwrite
        self._result = Conversion()
        self._outputs: dict[OutputTarget, GuardedOutput] = {}
        self._abandoned: set[OutputTarget] = set()
        self._started: deque[OutputTarget] = deque()  # The target of each page that the reader has.
        self.targets: list[OutputTarget] = []
        for target in planned.targets:
            with self._keeping_if_refused(target):
                if target.path:
                    self._outputs[target] = GuardedOutput(target.path, overwrite)
                    self._outputs[target].check(OPENINGS.get(planned.format, ""))
                self.targets.append(target)

    def run(self, stream: TextIO, advance: Callable[[], None] = lambda: None) -> Conversion:
        """Writes every output. `stream` takes one without a path. `advance` follows each page."""
        with contextlib.closing(self._contents()) as contents:
            for target in self.targets:
                own = self._counted(islice(contents, len(target.pages)), advance)
                with self._keeping_if_refused(target):
                    if target.path:
                        self._write_file(target, own)
                    else:
                        self._write(target, self._finished(own, None), stream)
        return self._result

    @contextlib.contextmanager
    def _keeping_if_refused(self, target: OutputTarget) -> Iterator[None]:
        """Goes on past an output that is refused in a folder, or that would get worse."""
        try:
            yield
        except OutputRefusedError as error:
            if not (self._plan.is_folder or isinstance(error, WorseResultError)):
                raise
            assert target.path
            self._keep(target.path, error)

    def _keep(self, path: Path, error: OutputRefusedError) -> None:
        self._result.kept.append(path)
        self._result.problems.append(str(error))

    def _contents(self) -> Generator[PageContent, None, None]:
        """Yields the pages across all targets, to keep the engine full between them."""
        pages = self._pages()
        first = self._outputs.get(self.targets[0])
        if first and first.needs_comparing:  # One page will most likely show that it is refused.
            yield from self._reader().read(islice(pages, 1), 1)
        yield from self._reader().read(pages, self._in_flight)

    def _pages(self) -> Iterator[Page]:
        for target in self.targets:
            for page in target.pages:
                if target not in self._abandoned:
                    self._started.append(target)
                    yield page

    def _counted(self, contents: Contents, advance: Callable[[], None]) -> Contents:
        for each in contents:
            self._started.popleft()
            advance()
            yield each

    def _finished(self, own: Contents, figures: Figures | None) -> Contents:
        renderer = PageRenderer(self._decoder, figures)
        for content in own:
            renderer.finish(content)
            self._result.pages += 1
            if content.way:
                self._result.ways[content.way.value] += 1
            if content.problem:
                place = content.page.place(content.page.name)
                self._result.problems.append(f"{place}: {content.problem}")
            yield content

    def _write(self, target: OutputTarget, pages: Contents, file: TextIO) -> None:
        writer_for(self._plan.format)(joined_pages(pages), file, Path(target.pages[0].name).stem)

    def _write_file(self, target: OutputTarget, own: Contents) -> None:
        try:
            self._replace(target, own)
        except OutputRefusedError:
            self._abandoned.add(target)
            while self._started and self._started[0] is target:
                next(own)  # Pages that were begun are finished, so that the store has them.
            raise

    def _replace(self, target: OutputTarget, own: Contents) -> None:
        output = self._outputs[target]
        make_folder(output.path.parent)
        with (
            output_lock(output.path) if self._plan.is_folder else contextlib.nullcontext(),
            contextlib.closing(DocumentOutput(target, output, self._overwrite)) as document,
        ):
            with document.writing() as file:
                self._write(target, document.noting(self._finished(own, document.figures)), file)
            self._result.files.append(output.path)
            for path, error in document.save_figures():
                self._keep(path, error)
            document.remove_former()
