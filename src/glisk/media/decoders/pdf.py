"""A PDF's pages as images, and its text layer."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import pypdfium2
from PIL import Image
from pypdfium2 import raw

from glisk.errors import InputError, one_line
from glisk.media import bands
from glisk.media.appearance import WHITE, DisplayTransform
from glisk.media.blob import Blob
from glisk.media.decoders.pdf_fonts import require_fonts
from glisk.media.header import ImageHeader
from glisk.media.pages import DOTS_PER_INCH

MAX_SIDE = 4096
PEAK_BYTES_PER_PIXEL = 12
LINE_END_HYPHEN = "\ufffe"  # As PDFium gives one that splits a word.
TAIL_BYTES = 1024


class PdfDocument(pypdfium2.PdfDocument):  # type: ignore[misc]
    def get_formtype(self) -> int:
        """Assumes a form, since splitting or merging a PDF loses only its list of fields."""
        return int(super().get_formtype() or raw.FORMTYPE_ACRO_FORM)


@contextlib.contextmanager
def _document(blob: Blob) -> Iterator[PdfDocument]:
    with blob.open() as file:
        try:
            with contextlib.closing(PdfDocument(file)) as document:
                yield document
        except pypdfium2.PdfiumError as error:
            locked = "password" in str(error).lower()
            cause = "needs a password" if locked else f"is damaged: {one_line(error)}"
            raise InputError(f"the PDF {cause}") from error


def page_count(blob: Blob) -> int:
    with _document(blob) as document:
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # Its pages only say "Please wait".
            raise InputError("the PDF is a dynamic XFA form; print it to a plain PDF first")
        return len(document)


def text(blob: Blob, pages: Iterable[int], limit: int) -> str:
    """Returns up to `limit` characters of the pages' text layer, with its lines joined."""
    words: list[str] = []
    with _document(blob) as document:
        for index in pages:
            if limit <= 0:
                break
            with contextlib.closing(document[index]) as page:
                layer = page.get_textpage()
                lines = layer.get_text_range(0, min(limit, layer.count_chars()))
            words += lines.replace(LINE_END_HYPHEN, "").split()
            limit -= len(lines)
    return "".join(f" {word}" for word in words)


def header(blob: Blob, index: int) -> ImageHeader:
    with _document(blob) as document:
        points = document.get_page_size(index)
    width, height = (math.ceil(side * _scale(points)) for side in points)
    return ImageHeader((width, height), (width, height), PEAK_BYTES_PER_PIXEL)


def render(blob: Blob, index: int) -> bands.Parts:
    with _document(blob) as document:
        document.init_forms()  # Or filled-in fields stay blank.
        with contextlib.closing(document[index]) as page:
            require_fonts(page)
            with contextlib.closing(page.render(scale=_scale(page.get_size()))) as bitmap:
                image: Image.Image = bitmap.to_pil().convert("RGB")
            if image.getextrema() == ((255, 255),) * 3:
                _require_truly_blank(blob, page)
    yield from bands.split(image, DisplayTransform(image.size), WHITE)


def _scale(points: tuple[float, float]) -> float:
    return min(DOTS_PER_INCH / 72, MAX_SIDE / max(*points, 1))


def _require_truly_blank(blob: Blob, page: Any) -> None:
    """Raises if a page came out white because its content could not be read."""
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        try:
            image.get_bitmap().close()
        except pypdfium2.PdfiumError as error:
            raise InputError("the PDF is damaged: the page's picture cannot be decoded") from error
    with blob.open() as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        if b"%%EOF" not in file.read():
            raise InputError("the PDF is cut off, and the page is blank")
