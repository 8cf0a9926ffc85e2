"""The page's conversion: each page of a document as an image and as Markdown, as it is read."""

import base64
import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image

from glisk.api.dialect import DONE, ServedModel, StreamWork, progress_event, sse_event
from glisk.api.page.uploads import Upload, chosen_pages
from glisk.config.defaults import PAGE_TOKENS
from glisk.errors import InputError, error_context
from glisk.media.blob import Blob
from glisk.media.limits import require_at_most
from glisk.outputs.results import RequestOutput
from glisk.runtime.request import RequestProgress
from glisk.runtime.stats import RequestStats
from glisk.tasks.documents.conversion import require_extra
from glisk.tasks.documents.page import Page
from glisk.tasks.documents.reader import PageReader
from glisk.tasks.documents.store import open_store
from glisk.utils.interrupts import Interrupt
from glisk.utils.types import Json

if TYPE_CHECKING:
    from glisk.tasks.documents.rendering import RenderedPage

MAX_PAGES_IN_FLIGHT = 4  # Few, so that the first comes soon and other requests get their turn.
PREVIEW_SIZE = (1200, 1200)


def convert(model: ServedModel, body: Upload) -> StreamWork:
    """Sends the pages' numbers, and then for each page its progress and its result."""
    require_extra()
    if "image" not in model.runtime.input_processor.media_kinds:
        raise InputError("this model takes no images, so it cannot read pages")
    return ConvertWork(model, body)


@dataclass(frozen=True)
class ConvertWork(StreamWork):
    model: ServedModel
    upload: Upload

    def run(self, send: Callable[[bytes], None], interrupt: Interrupt) -> None:
        from glisk.tasks.documents.rendering import PageRenderer

        def on_progress(progress: RequestProgress) -> None:
            send(progress_event(progress))

        def on_result(result: RequestOutput) -> None:
            self.model.on_finish(RequestStats.of(result))

        runtime = self.model.runtime
        limits = runtime.settings.limits
        blob = Blob(self.upload.file)
        with error_context(self.upload.name):
            frames = chosen_pages(blob, self.upload.pages, limits, interrupt)
            require_at_most(len(frames), limits.pages, "pages")
        send(sse_event({"numbers": list(frames)}))
        pages = [Page(self.upload.name, number, blob, frame) for number, frame in frames.items()]
        renderer = PageRenderer(runtime, None, PREVIEW_SIZE, interrupt)
        with open_store(None, runtime.settings) as store:
            reader = PageReader(runtime, store, PAGE_TOKENS, interrupt, on_progress, on_result)
            with contextlib.closing(reader.read(pages, MAX_PAGES_IN_FLIGHT)) as texts:
                for page, text in texts:
                    send(sse_event({"page": _result(renderer.render(page, text))}))
        send(DONE)


def _result(page: "RenderedPage") -> Json:
    from glisk.tasks.documents.writers import markdown_of, plain_markdown_of

    return {
        "number": page.number,
        "picture": page.preview and _data_url(page.preview),
        "markdown": markdown_of(page),
        "shown": plain_markdown_of(page),
        "incomplete": page.note is not None,
    }


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
