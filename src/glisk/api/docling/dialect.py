"""The route that converts a document, with docling-serve's fields, key and errors."""

import contextlib
import io
import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import PurePath
from typing import ClassVar, Literal

from pydantic import Field, PositiveInt, StrictBytes

from glisk.api import bodies
from glisk.api.dialect import BlockingWork, Dialect, HttpRequest, ServedModel, bearer_token
from glisk.api.documents import UploadedDocument, require_reader
from glisk.config.defaults import TextLayerUse
from glisk.errors import InputError
from glisk.loading.description import Job
from glisk.media.blob import Blob
from glisk.tasks.documents.joining import joined_pages
from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.writers import writer_for
from glisk.utils.interrupts import Interrupt
from glisk.utils.types import Json

FORMATS = {"md": "markdown", "json": "json", "html": "html", "text": "text", "doctags": "doctags"}
LAST_PAGE = 10**6


class ConvertForm(bodies.FormBody):
    """docling-serve ignores a field that it does not know. Most of its own choose its engines."""

    job: ClassVar = Job.DOCUMENTS
    ignores_unknown: ClassVar = True
    repeated_fields: ClassVar = ("files", "to_formats", "from_formats", "ocr_lang", "page_range")
    neutral_values: ClassVar = {"target_type": "inbody"}

    files: list[StrictBytes] = Field(
        json_schema_extra={"items": {"type": "string", "format": "binary"}}
    )
    filename: str = "the file"
    to_formats: list[Literal["md", "json", "html", "text", "doctags"]] = Field(default=["md"])
    page_range: tuple[PositiveInt, PositiveInt] | None = None
    do_ocr: bool = True
    force_ocr: bool = False
    md_page_break_placeholder: str = Field(default="", max_length=1024)

    @property
    def text_layer(self) -> TextLayerUse:
        return "never" if self.force_ocr else "auto" if self.do_ocr else "only"


def convert(model: ServedModel, body: ConvertForm) -> BlockingWork:
    """Converts a PDF or a picture of a page."""
    require_reader(model)
    if len(body.files) != 1:
        raise InputError("files must be one upload; send each in a request of its own")
    return BlockingWork(partial(_converted, model, body))


def _converted(model: ServedModel, body: ConvertForm, interrupt: Interrupt) -> Json:
    began = time.perf_counter()
    choice = "-".join(str(min(each, LAST_PAGE)) for each in body.page_range or ())
    name = PurePath(body.filename).name
    document = UploadedDocument(model, name, Blob(body.files[0]), choice, interrupt)
    with contextlib.closing(document.read(body.text_layer)) as contents:
        pages = list(joined_pages(contents))
    written = {
        f"{key}_content": _written(key, pages, body) if key in body.to_formats else None
        for key in FORMATS
    }
    errors = [
        {
            "component_type": "model",
            "module_name": "glisk",
            "error_message": f"{each.page.place(name)}: {each.problem}",
        }
        for each in pages
        if each.problem
    ]
    status = "success" if not errors else "partial_success"
    return {
        "document": {"filename": name, **written},
        "status": status if any(each.way for each in pages) else "failure",
        "errors": errors,
        "processing_time": time.perf_counter() - began,
        "timings": {},
    }


def _written(key: str, pages: Sequence[PageContent], body: ConvertForm) -> object:
    def text_of(some: Sequence[PageContent]) -> str:
        file = io.StringIO()
        writer_for(FORMATS[key])(iter(some), file, PurePath(body.filename).stem)
        return file.getvalue()

    if key == "md" and body.md_page_break_placeholder:
        texts = (text_of([page]).strip() for page in pages)
        return f"\n\n{body.md_page_break_placeholder}\n\n".join(texts)
    return json.loads(text_of(pages)) if key == "json" else text_of(pages)


def _key(http: HttpRequest) -> str:
    return http.header("x-api-key") or bearer_token(http)


DOCLING = Dialect(
    routes={("POST", "/v1/convert/file"): convert},
    api_key=_key,
    error_body=lambda _, message: {"detail": message},
    stream_error=lambda *_: b"",
)
