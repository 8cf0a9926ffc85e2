"""A PDF's pages as pictures."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image

from glisk.errors import InputError, one_line
from glisk.media.blob import Blob

DOTS_PER_INCH = 200
LONGEST_SIDE = 4096
LINE_END_HYPHEN = "\ufffe"  # As PDFium gives one that splits a word.
_PDFIUM = threading.Lock()  # The library is not thread-safe, even across documents.


def is_pdf(head: bytes) -> bool:
    return b"%PDF-" in head  # Readers accept a kilobyte of anything before it.


@contextlib.contextmanager
def _document(blob: Blob) -> Iterator[Any]:
    import pypdfium2

    with _PDFIUM, blob.open() as file:
        try:
            with contextlib.closing(pypdfium2.PdfDocument(file)) as document:
                yield document
        except pypdfium2.PdfiumError as error:
            locked = "password" in str(error).lower()
            cause = "needs a password" if locked else f"is damaged: {one_line(error)}"
            raise InputError(f"the PDF {cause}") from error


def page_count(blob: Blob) -> int:
    with _document(blob) as document:
        return len(document)


def text(blob: Blob, pages: Iterable[int], most: int) -> str:
    """Returns up to `most` characters of the pages' text layer, with its lines joined."""
    words: list[str] = []
    with _document(blob) as document:
        for page in pages:
            if most <= 0:
                break
            with contextlib.closing(document[page]) as sheet:
                layer = sheet.get_textpage()
                lines = layer.get_text_range(0, min(most, layer.count_chars()))
            words += lines.replace(LINE_END_HYPHEN, "").split()
            most -= len(lines)
    return "".join(f" {word}" for word in words)


def render(blob: Blob, page: int) -> Image.Image:
    with _document(blob) as document:
        document.init_forms()  # Or filled-in fields stay blank.
        with contextlib.closing(document[page]) as sheet:
            scale = min(DOTS_PER_INCH / 72, LONGEST_SIDE / max(*sheet.get_size(), 1))
            with contextlib.closing(sheet.render(scale=scale)) as bitmap:
                picture: Image.Image = bitmap.to_pil().convert("RGB")
    return picture
