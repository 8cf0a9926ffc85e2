"""Chooses how each page is read, and gives the pages in order while the model works on several."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeAlias

from glisk.config.defaults import TextLayerUse
from glisk.errors import GliskError, InputError
from glisk.media import files, ink
from glisk.media.layer import Flaw
from glisk.runtime.request import RequestProgress
from glisk.tasks.documents import ways
from glisk.tasks.documents.layer.pages import LayerSource
from glisk.tasks.documents.model.asking import Asker, DocumentModel
from glisk.tasks.documents.model.views import View
from glisk.tasks.documents.page import Page, PageContent, Way
from glisk.tasks.documents.pixels import PageDecoder
from glisk.utils.in_order import in_order
from glisk.utils.interrupts import Interrupt, interrupt_scope, result_of

ModelWork: TypeAlias = Callable[[Asker], PageContent]

WITHOUT_MODEL = "{}, and --text-layer only forbids the model"


class PageReader:
    """Reads pages. It calls `model` only for a page that needs one.

    `on_progress` is called with the model's progress on the oldest page.
    """

    def __init__(
        self,
        model: Callable[[], DocumentModel],
        decoder: PageDecoder,
        text_layer: TextLayerUse,
        on_progress: Callable[[RequestProgress], None] | None = None,
    ) -> None:
        self._model = model
        self.decoder = decoder
        self._text_layer = text_layer
        self._on_progress = on_progress
        self._layers = LayerSource(decoder.limits, decoder.interrupt)
        self._in_hand: list[Page] = []

    def read(self, pages: Iterable[Page], in_flight: int) -> Generator[PageContent, None, None]:
        """Works on `in_flight` pages at a time. Closing it cancels those."""
        with (
            ThreadPoolExecutor(in_flight, "glisk-page") as pool,
            interrupt_scope(self.decoder.interrupt) as interrupt,
        ):
            begun = (self._begin(page, pool, interrupt) for page in pages)
            with contextlib.closing(in_order(begun, in_flight)) as futures:
                for future in futures:
                    content = result_of(future, interrupt)
                    self._in_hand.pop(0)
                    yield content

    def _begin(
        self, page: Page, pool: ThreadPoolExecutor, interrupt: Interrupt
    ) -> Future[PageContent]:
        self._in_hand.append(page)
        try:
            work = self._work_for(page)
        except InputError as error:
            work = PageContent(page, problem=error.reason)
        if isinstance(work, PageContent):
            done: Future[PageContent] = Future()
            done.set_result(work)
            return done
        on_progress = self._on_progress and partial(self._report, page)
        return pool.submit(_carried_out, work, Asker(self._model(), page, interrupt, on_progress))

    def _report(self, page: Page, progress: RequestProgress) -> None:
        if self._on_progress and self._in_hand[:1] == [page]:
            self._on_progress(progress)

    def _work_for(self, page: Page) -> PageContent | ModelWork:
        """Returns a page's content, or else what the model has to do for it."""
        if page.fault:
            raise InputError(page.fault)
        if not files.is_pdf(page.blob):
            return self._scan_work(page, Flaw.ABSENT)
        layer, body = self._layers.get(page)
        is_alone = self._text_layer == "only"
        if layer.flaw and not (is_alone and layer.flaw is Flaw.UNSEEN):
            return self._scan_work(page, layer.flaw)
        if self._text_layer == "never":
            return partial(ways.read_whole, view=self._view(page), layer=layer, body=body)
        content = ways.read_layer(page, layer, body)
        if is_alone and any(ways.is_scan(block, layer) for block in content.blocks):
            content.problem = WITHOUT_MODEL.format("most of it is a picture with lettering")
        if is_alone or not any(block.needs_model for block in content.blocks):
            return content
        view = self._view(page)
        return partial(ways.read_regions, view=view, content=content, layer=layer, body=body)

    def _scan_work(self, page: Page, flaw: Flaw) -> PageContent | ModelWork:
        view = self._view(page)
        if not ink.has_ink(view.grey):
            return PageContent(page, way=Way.LAYER, size=view.image.size)
        if self._text_layer == "only":
            raise InputError(WITHOUT_MODEL.format(flaw.value))
        return partial(ways.read_scan, view=view)

    def _view(self, page: Page) -> View:
        return View(self.decoder.decode(page))


def _carried_out(work: ModelWork, asker: Asker) -> PageContent:
    try:
        content = work(asker)
    except GliskError as error:
        if asker.model.runtime.stopped:  # That is no fault of this page's.
            raise
        reason = error.reason if isinstance(error, InputError) else str(error)
        return PageContent(asker.page, problem=reason)
    if not content.problem:
        asker.keep_answers()
    return content
