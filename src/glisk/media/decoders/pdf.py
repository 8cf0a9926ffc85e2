"""A PDF's pages as images, and its text layer."""

import contextlib
import ctypes
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pypdfium2
from PIL import Image
from pypdfium2 import raw

from glisk.errors import InputError
from glisk.media import bands
from glisk.media.appearance import Colour, DisplayTransform
from glisk.media.bands import ImageHeader
from glisk.media.blob import Blob
from glisk.media.pages import DOTS_PER_INCH

MAX_SIDE = 4096
PEAK_BYTES_PER_PIXEL = 12
LINE_END_HYPHEN = "\ufffe"  # As PDFium gives one that splits a word.
TAIL_BYTES = 1024

NAME_BYTES = 256
FLAT_POINTS = 0.5  # The box of a glyph that is not there has next to no height.
# As over a scan.
INVISIBLE_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)


class PdfDocument(pypdfium2.PdfDocument):  # type: ignore[misc]
    def get_formtype(self) -> int:
        """Assumes a form, since splitting or merging a PDF loses only its list of fields."""
        return int(super().get_formtype() or raw.FORMTYPE_ACRO_FORM)


@contextlib.contextmanager
def opened(blob: Blob) -> Iterator[PdfDocument]:
    with blob.open() as file:
        try:
            with contextlib.closing(PdfDocument(file, blob.password)) as document:
                yield document
        except pypdfium2.PdfiumError as error:
            cause = "is damaged"
            if "password" in str(error).lower():
                cause = "has another password" if blob.password else "needs a password"
            raise InputError(f"the PDF {cause}") from error


def page_count(blob: Blob) -> int:
    with opened(blob) as document:
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # Its pages only say "Please wait".
            raise InputError("the PDF is a dynamic XFA form; print it to a plain PDF first")
        return len(document)


def text(blob: Blob, pages: Iterable[int], limit: int) -> str:
    """Returns up to `limit` characters of the pages' text layer, with its lines joined."""
    words: list[str] = []
    with opened(blob) as document:
        for index in pages:
            if limit <= 0:
                break
            lines = _page_text(document, index, limit)
            words += lines.split()
            limit -= len(lines)
    return "".join(f" {word}" for word in words)


def page_texts(blob: Blob, pages: Iterable[int]) -> list[str]:
    with opened(blob) as document:
        return [_page_text(document, index, sys.maxsize) for index in pages]


def _page_text(document: PdfDocument, index: int, limit: int) -> str:
    with contextlib.closing(document[index]) as page:
        layer = page.get_textpage()
        lines: str = layer.get_text_range(0, min(limit, layer.count_chars()))
    return lines.replace(LINE_END_HYPHEN, "").replace("\r\n", "\n")


def header(blob: Blob, page: int) -> ImageHeader:
    with opened(blob) as document:
        size = size_in_pixels(document.get_page_size(page))
    return ImageHeader(size, size, PEAK_BYTES_PER_PIXEL)


def decode(blob: Blob, index: int, background: Colour) -> bands.Parts:
    with opened(blob) as document:
        document.init_forms()  # Or filled-in fields stay blank.
        with contextlib.closing(document[index]) as page:
            _require_fonts(page)
            with contextlib.closing(page.render(scale=scale_for(page.get_size()))) as bitmap:
                image: Image.Image = bitmap.to_pil().convert("RGB")
            if image.getextrema() == ((255, 255),) * 3:
                _require_truly_blank(blob, page)
    yield from bands.split(image, DisplayTransform(image.size), background)


def scale_for(points: tuple[float, float]) -> float:
    return min(DOTS_PER_INCH / 72, MAX_SIDE / max(*points, 1))


def size_in_pixels(points: tuple[float, float]) -> tuple[int, int]:
    width, height = (math.ceil(side * scale_for(points)) for side in points)
    return width, height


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


def _require_fonts(page: Any) -> None:
    """Raises if the page would be garbled for want of a font.

    That is so if no font here can draw one of its letters or digits, or if most of its text is the
    glyph numbers of a font that is not here. A missing bullet does not count.
    """
    with contextlib.closing(page.get_textpage()) as layer:
        count = layer.count_chars()
        numbered = 0
        for index in range(count):
            font = _external_font(layer, index)
            if font is None:
                continue
            if raw.FPDFText_HasUnicodeMapError(layer, index):
                numbered += not _is_installed(font)
                is_lost = 2 * numbered > count
            else:
                is_lost = _is_missing_letter(layer, index, font)
            if is_lost:
                name = font_name(raw.FPDFFont_GetBaseFontName, font)
                raise InputError(
                    f"the PDF does not embed its font {name}, and no font on this machine can "
                    "stand in; install it (for Chinese, Japanese or Korean, Noto CJK will do), or "
                    "save the PDF with its fonts"
                )


def _external_font(layer: Any, index: int) -> Any:
    """Returns a visible character's font, unless that is embedded."""
    run = raw.FPDFText_GetTextObject(layer, index)
    if not run or raw.FPDFTextObj_GetTextRenderMode(run) in INVISIBLE_MODES:
        return None
    font = raw.FPDFTextObj_GetFont(run)
    return None if raw.FPDFFont_GetIsEmbedded(font) else font


def _is_missing_letter(layer: Any, index: int, font: Any) -> bool:
    code = raw.FPDFText_GetUnicode(layer, index)
    if not chr(code).isalnum():
        return False
    left, bottom, right, top = layer.get_charbox(index)
    is_flat = min(top - bottom, right - left) < FLAT_POINTS
    return is_flat and not raw.FPDFFont_GetGlyphPath(font, code, 1.0)


def _is_installed(font: Any) -> bool:
    """Returns whether the font that PDFium has found is of the family that the PDF names."""
    getters = raw.FPDFFont_GetBaseFontName, raw.FPDFFont_GetFamilyName
    named, found = (re.sub(r"\W", "", font_name(getter, font)).lower() for getter in getters)
    return bool(found) and found in named


def font_name(getter: Callable[..., int], font: Any) -> str:
    buffer = ctypes.create_string_buffer(NAME_BYTES)
    getter(font, buffer, NAME_BYTES)
    return buffer.value.decode(errors="replace")
