"""The page's conversion: each page of a document as a picture and as Markdown, as it is read."""

import base64
import contextlib
import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from PIL import Image

from glisk.api.dialect import HttpRequest, ServedModel, StreamWork
from glisk.api.openai.replies import DONE, sse_event
from glisk.api.page.chat import progress_event
from glisk.api.page.uploads import Upload, chosen_pages, read_upload
from glisk.config.defaults import PAGE_TOKENS
from glisk.errors import InputError, error_context
from glisk.media.blob import Blob
from glisk.media.limits import require_at_most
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


def convert(model: ServedModel, call: HttpRequest) -> StreamWork:
    """Sends the pages' numbers, and then for each page its progress and its result."""
    upload = read_upload(call)
    require_extra()
    if "image" not in model.runtime.input_processor.media_kinds:
        raise InputError("this model takes no images, so it cannot read pages")
    return StreamWork(lambda send, interrupt: _convert(model, upload, send, interrupt))


def _convert(
    model: ServedModel, upload: Upload, send: Callable[[bytes], None], interrupt: Interrupt
) -> None:
    from glisk.tasks.documents.rendering import PageRenderer

    runtime = model.runtime
    limits = runtime.settings.limits
    blob = Blob(upload.file)
    with error_context(upload.name):
        frames = chosen_pages(blob, upload.pages, limits, interrupt)
        require_at_most(len(frames), limits.pages, "pages")
    send(sse_event({"numbers": list(frames)}))
    pages = [Page(upload.name, number, blob, frame) for number, frame in frames.items()]
    renderer = PageRenderer(runtime, None, PREVIEW_SIZE, interrupt)
    with open_store(None, runtime.settings) as store:
        reader = PageReader(
            runtime,
            store,
            PAGE_TOKENS,
            interrupt,
            lambda progress: send(progress_event(progress)),
            lambda result: model.count(RequestStats.of(result)),
        )
        with contextlib.closing(reader.read(pages, MAX_PAGES_IN_FLIGHT)) as transcripts:
            for page, transcript in transcripts:
                send(sse_event({"page": _result(renderer.render(page, transcript))}))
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
