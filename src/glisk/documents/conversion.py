"""`glisk.convert`, and what the command shares with it."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from glisk.atomic import PARTIAL
from glisk.config.settings import DOCUMENT_MODEL, PAGE_TOKENS, Settings
from glisk.documents.page import Page, Transcript
from glisk.documents.plan import Plan, plan
from glisk.documents.reader import PageReader
from glisk.documents.store import open_store
from glisk.errors import GliskError, InputError, ModelError
from glisk.runtime.runtime import Runtime

if TYPE_CHECKING:
    from glisk.documents.rendering import PageRenderer, RenderedPage

PathLike: TypeAlias = str | os.PathLike[str]

# Each page is seen once, so caches would only grow. Blank tiles do recur, and retried pages.
LEAN = {"enable_prefix_caching": False, "encoder_cache_bytes": 32 << 20, "max_num_seqs": 8}
DECIDING_SETTINGS = (
    "model revision mmproj dtype chat_template max_image_tokens mm_processor_kwargs media_io_kwargs"
).split()


@dataclass
class Conversion:
    """What `convert` made."""

    text: str | None = None  # The whole result, if there was no `output`.
    files: list[Path] = field(default_factory=list)
    pages: int = 0
    problems: list[str] = field(default_factory=list)  # A line for each page that is incomplete.


def convert(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    to: str | None = None,
    pages: str | None = None,
    max_tokens: int = PAGE_TOKENS,
    overwrite: bool = False,
    model: PathLike = DOCUMENT_MODEL,
    **options: Any,
) -> Conversion:
    """Converts PDFs, scans and folders of them. docs/documents.md describes the arguments."""
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    target = None if output is None else os.fspath(output)
    planned = plan([os.fspath(name) for name in names], target, to, pages)
    stream = io.StringIO()
    settings = Settings.of(model, LEAN | options)
    with open_converter(planned, settings, max_tokens, overwrite) as converter:
        result = converter.run(stream)
    if output is None:
        result.text = stream.getvalue()
    return result


def require_extra() -> None:
    if not find_spec("docling_core"):
        raise GliskError("converting documents needs an extra: pip install 'glisk[documents]'")


@contextlib.contextmanager
def open_converter(
    planned: Plan, settings: Settings, max_tokens: int, overwrite: bool
) -> Iterator["Converter"]:
    """Opens the plan's store of pages, and loads the model."""
    require_extra()
    job = {name: getattr(settings, name) for name in DECIDING_SETTINGS}
    with _explaining_errors(), contextlib.ExitStack() as stack:
        if planned.store:
            planned.store.parent.mkdir(parents=True, exist_ok=True)
        store = stack.enter_context(open_store(planned.store, job, overwrite))
        runtime = stack.enter_context(contextlib.closing(Runtime(settings)))
        if "image" not in runtime.prompter.processor.placeholders:
            raise ModelError(f"{settings.model} takes no images, so it cannot read pages")
        yield Converter(planned, runtime, PageReader(runtime, store, max_tokens))


class Converter:
    """Carries a plan out."""

    def __init__(self, planned: Plan, runtime: Runtime, reader: PageReader) -> None:
        self._plan = planned
        self._runtime = runtime
        self._reader = reader
        self._result = Conversion()

    def run(self, stream: TextIO, advance: Callable[[], None] = lambda: None) -> Conversion:
        """`stream` takes an output that has no path. `advance` is called after each page."""
        from glisk.documents.rendering import PageRenderer
        from glisk.documents.writers import WRITERS

        markup = self._runtime.prompter.transcription.markup
        transcripts = self._reader.read(self._plan.pages, self._runtime.settings.max_num_seqs)
        for target in self._plan.targets:
            renderer = PageRenderer(markup, self._runtime.settings.limits, target.figures)
            own = self._rendered(renderer, islice(transcripts, len(target.pages)), advance)
            output = self._opened(target.path) if target.path else contextlib.nullcontext(stream)
            with output as file:
                WRITERS[self._plan.format](own, file, Path(target.pages[0].name).stem)
        return self._result

    def _rendered(
        self,
        renderer: "PageRenderer",
        transcripts: Iterator[tuple[Page, Transcript]],
        advance: Callable[[], None],
    ) -> Iterator["RenderedPage"]:
        for page, transcript in transcripts:
            yield renderer.render(page, transcript)
            self._result.pages += 1
            if transcript.problem:
                self._result.problems.append(f"{page.place}: {transcript.problem}")
            advance()

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[TextIO]:
        """Yields a file that takes the path's name once it is whole."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}{PARTIAL}")
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        self._result.files.append(path)


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"cannot write {error.filename or 'the output'}: {error.strerror}"
        ) from error
