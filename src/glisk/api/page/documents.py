"""The page's conversion: each page of a document as an image and as Markdown, as it is read."""

import base64
import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from glisk.api.dialect import DONE, ServedModel, StreamWork, progress_event, sse_event
from glisk.api.documents import UploadedDocument, require_reader
from glisk.api.page.uploads import DocumentUpload
from glisk.errors import GliskError
from glisk.media.blob import Blob
from glisk.runtime.request import RequestProgress
from glisk.tasks.documents.joining import joined_pages
from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.rendering import PageRenderer
from glisk.utils.interrupts import Interrupt
from glisk.utils.types import Json

PREVIEW_SIZE = (1200, 1200)


def convert(model: ServedModel, body: DocumentUpload) -> StreamWork:
    """Sends the pages' numbers, each page's progress and result, and then all of them joined."""
    require_reader(model)
    return ConvertWork(model, body)


@dataclass(frozen=True)
class ConvertWork(StreamWork):
    model: ServedModel
    upload: DocumentUpload

    def run(self, send: Callable[[bytes], None], interrupt: Interrupt) -> None:
        from glisk.tasks.documents.writers.markdown import markdown_of

        def on_progress(progress: RequestProgress) -> None:
            send(progress_event(progress))

        upload = self.upload
        document = UploadedDocument(
            self.model, upload.name, Blob(upload.file), upload.pages, interrupt
        )
        send(sse_event({"numbers": [page.number for page in document.pages]}))
        done = []
        with contextlib.closing(document.read(on_progress=on_progress)) as contents:
            for content in contents:
                send(sse_event({"page": _result(content, document.renderer)}))
                done.append(content)
        blocks = [block for content in joined_pages(done) for block in content.blocks]
        send(sse_event({"joined": markdown_of(blocks)}))
        send(DONE)


def _result(content: PageContent, renderer: PageRenderer) -> Json:
    from glisk.tasks.documents.writers.markdown import markdown_of

    picture = None
    with contextlib.suppress(GliskError):  # The page's note says why it cannot be drawn.
        picture = _data_url(renderer.upright(content))
    return {
        "number": content.number,
        "picture": picture,
        "markdown": markdown_of(content.blocks),
        "shown": markdown_of(content.blocks, has_html=False),
        "incomplete": content.problem is not None,
    }


def _data_url(image: Image.Image) -> str:
    image.thumbnail(PREVIEW_SIZE)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
