"""Reads an uploaded document's pages, for the page and for the public route."""

import contextlib
from collections.abc import Callable, Generator

from glisk.api.dialect import ServedModel
from glisk.config.defaults import PAGE_TOKENS, TextLayerUse
from glisk.errors import InputError, error_context
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.pages import PageRanges
from glisk.outputs.results import RequestOutput
from glisk.runtime.request import RequestProgress
from glisk.runtime.stats import RequestStats
from glisk.tasks.documents.loading import require_extra
from glisk.tasks.documents.page import Page, PageContent
from glisk.tasks.documents.pixels import PageDecoder
from glisk.tasks.documents.rendering import PageRenderer
from glisk.tasks.documents.store import open_store
from glisk.utils.interrupts import Interrupt, never_interrupt

MAX_PAGES_IN_FLIGHT = 4  # Few, so that the first comes soon and other requests get their turn.


def require_reader(model: ServedModel) -> None:
    require_extra()
    if "image" not in model.runtime.input_processor.media_kinds:
        raise InputError("this model takes no images, so it cannot read pages")


def chosen_pages(
    blob: Blob, choice: str, limits: MediaLimits, interrupt: Interrupt = never_interrupt
) -> dict[int, int]:
    """Returns `files.chosen_pages` for a choice like 2-5,9. An empty one takes them all."""
    files.require_pages(blob)
    ranges = PageRanges.parse(choice) if choice.strip() else None
    return files.chosen_pages(blob, ranges, limits, interrupt)


class UploadedDocument:
    def __init__(
        self, model: ServedModel, name: str, blob: Blob, choice: str, interrupt: Interrupt
    ) -> None:
        runtime = model.runtime
        limits = runtime.settings.limits
        with error_context(name):
            frames = chosen_pages(blob, choice, limits, interrupt)
            require_at_most(len(frames), limits.pages, "pages")
        self._model = model
        self._decoder = PageDecoder(limits, runtime.input_processor.items.budget, interrupt)
        self.pages = [Page(name, name, number, blob, frame) for number, frame in frames.items()]
        self.renderer = PageRenderer(self._decoder)

    def read(
        self,
        text_layer: TextLayerUse = "auto",
        on_progress: Callable[[RequestProgress], None] | None = None,
    ) -> Generator[PageContent, None, None]:
        """Yields the finished pages, which have yet to be joined."""
        from glisk.tasks.documents.model.asking import DocumentModel
        from glisk.tasks.documents.reader import PageReader

        runtime = self._model.runtime
        with open_store(None, runtime.settings) as store:
            model = DocumentModel(runtime, store, PAGE_TOKENS, self._count)
            reader = PageReader(lambda: model, self._decoder, text_layer, on_progress)
            with contextlib.closing(reader.read(self.pages, MAX_PAGES_IN_FLIGHT)) as contents:
                for content in contents:
                    self.renderer.finish(content)
                    yield content

    def _count(self, result: RequestOutput) -> None:
        self._model.on_finish(RequestStats.of(result))
