"""`glisk.convert`, and what the command shares with it."""

import contextlib
import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from glisk.config.defaults import DOCUMENT_MODEL, PAGE_TOKENS
from glisk.config.settings import Settings
from glisk.errors import GliskError, ModelError
from glisk.runtime.runtime import Runtime
from glisk.tasks.documents.figures import Figures
from glisk.tasks.documents.formats import OPENINGS
from glisk.tasks.documents.output import DocumentOutput, WorseResultError
from glisk.tasks.documents.page import Page, PageText
from glisk.tasks.documents.plan import ConversionPlan, OutputTarget, plan
from glisk.tasks.documents.reader import PageReader
from glisk.tasks.documents.store import open_store
from glisk.tasks.output.files import OutputRefusedError, make_folder, output_lock, require_not_input
from glisk.tasks.output.guard import GuardedOutput

if TYPE_CHECKING:
    from glisk.tasks.documents.rendering import RenderedPage

PathLike: TypeAlias = str | os.PathLike[str]
PageTexts: TypeAlias = Iterator[tuple[Page, PageText]]

ENCODER_CACHE_BYTES = 32 << 20  # Each page is seen once, but blank tiles and retried pages recur.
MAX_PAGES_IN_FLIGHT = 8


@dataclass
class Conversion:
    """What `convert` made."""

    text: str | None = None  # The whole result, if there was no `output`.
    files: list[Path] = field(default_factory=list)
    pages: int = 0
    # A line for each page that is incomplete, and for each file in `kept`.
    problems: list[str] = field(default_factory=list)
    kept: list[Path] = field(default_factory=list)  # Outputs that were left as they were.


def convert(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    to: str | None = None,
    pages: str | None = None,
    max_tokens: int = PAGE_TOKENS,
    overwrite: bool = False,
    reread: bool = False,
    model: PathLike = DOCUMENT_MODEL,
    **options: Any,
) -> Conversion:
    """Converts PDFs, scans and folders of them. docs/documents.md describes the arguments."""
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    target = None if output is None else os.fspath(output)
    planned = plan([os.fspath(name) for name in names], target, to, pages)
    stream = io.StringIO()
    with open_converter(planned, Settings.of(model, options), max_tokens, overwrite, reread) as job:
        result = job.run(stream)
    if output is None:
        result.text = stream.getvalue()
    return result


def require_extra() -> None:
    if not find_spec("docling_core"):
        raise GliskError("converting documents needs an extra: pip install 'glisk[documents]'")


@contextlib.contextmanager
def open_converter(
    planned: ConversionPlan, settings: Settings, max_tokens: int, overwrite: bool, reread: bool
) -> Iterator["Converter"]:
    """Checks the plan's outputs, opens its store of pages, and loads the model."""
    require_extra()
    outputs = (target.path for target in planned.targets if target.path)
    require_not_input(outputs, [Path(settings.chat_template or "")])
    settings = settings.for_single_pass(ENCODER_CACHE_BYTES)
    settings = replace(settings, max_num_seqs=settings.max_num_seqs or MAX_PAGES_IN_FLIGHT)
    with contextlib.ExitStack() as stack:
        if planned.store:
            make_folder(planned.store.parent)
        if not planned.is_folder and (path := planned.targets[0].path):
            stack.enter_context(output_lock(path))
        converter = Converter(planned, overwrite)
        if converter.targets:
            store = stack.enter_context(open_store(planned.store, settings, reread))
            runtime = stack.enter_context(contextlib.closing(Runtime(settings)))
            if "image" not in runtime.input_processor.processor.placeholders:
                raise ModelError(f"{settings.model} takes no images, so it cannot read pages")
            converter.reader = PageReader(runtime, store, max_tokens)
        yield converter


class Converter:
    """Carries a plan out. Its `targets` are the outputs that were not refused at the start."""

    reader: PageReader

    def __init__(self, planned: ConversionPlan, overwrite: bool) -> None:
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
        with contextlib.closing(self._page_texts()) as page_texts:
            for target in self.targets:
                own = self._counted(islice(page_texts, len(target.pages)), advance)
                with self._keeping_if_refused(target):
                    if target.path:
                        self._write_file(target, own)
                    else:
                        self._write(target, self._rendered(own, None), stream)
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

    def _page_texts(self) -> Generator[tuple[Page, PageText], None, None]:
        """Yields the pages' texts across all targets, to keep the engine full between them."""
        pages = self._pages()
        in_flight = self.reader.runtime.max_num_seqs
        first = self._outputs.get(self.targets[0])
        if first and first.needs_comparing:  # One page will most likely show that it is refused.
            yield from self.reader.read(islice(pages, 1), 1)
        yield from self.reader.read(pages, in_flight)

    def _pages(self) -> Iterator[Page]:
        for target in self.targets:
            for page in target.pages:
                if target not in self._abandoned:
                    self._started.append(target)
                    yield page

    def _counted(self, page_texts: PageTexts, advance: Callable[[], None]) -> PageTexts:
        for each in page_texts:
            self._started.popleft()
            advance()
            yield each

    def _rendered(self, own: PageTexts, figures: Figures | None) -> Iterator["RenderedPage"]:
        from glisk.tasks.documents.rendering import PageRenderer

        renderer = PageRenderer(self.reader.runtime, figures)
        for page, page_text in own:
            rendered = renderer.render(page, page_text)
            self._result.pages += 1
            if rendered.problem:
                self._result.problems.append(f"{page.place}: {rendered.problem}")
            yield rendered

    def _write(self, target: OutputTarget, pages: Iterator["RenderedPage"], file: TextIO) -> None:
        from glisk.tasks.documents.writers import WRITERS

        WRITERS[self._plan.format](pages, file, Path(target.pages[0].name).stem)

    def _write_file(self, target: OutputTarget, own: PageTexts) -> None:
        try:
            self._replace(target, own)
        except OutputRefusedError:
            self._abandoned.add(target)
            while self._started and self._started[0] is target:
                next(own)  # Pages that were begun are finished, so that the store has them.
            raise

    def _replace(self, target: OutputTarget, own: PageTexts) -> None:
        output = self._outputs[target]
        make_folder(output.path.parent)
        with (
            output_lock(output.path) if self._plan.is_folder else contextlib.nullcontext(),
            contextlib.closing(DocumentOutput(target, output, self._overwrite)) as document,
        ):
            with document.writing() as file:
                self._write(target, document.noting(self._rendered(own, document.figures)), file)
            self._result.files.append(output.path)
            for path, error in document.save_figures():
                self._keep(path, error)
            document.remove_former()
