"""Finds text that PDFium would leave out or garble, because its font is not in the PDF."""

import contextlib
import ctypes
import re
from collections.abc import Callable
from typing import Any

from pypdfium2 import raw

from glisk.errors import InputError

NAME_BYTES = 256
FLAT_POINTS = 0.5  # The box of a glyph that is not there has next to no height.
INVISIBLE_MODES = (
    raw.FPDF_TEXTRENDERMODE_INVISIBLE,
    raw.FPDF_TEXTRENDERMODE_CLIP,
)  # As over a scan.


def require_fonts(page: Any) -> None:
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
                raise InputError(
                    f"the PDF does not embed its font {_name(raw.FPDFFont_GetBaseFontName, font)}, "
                    "and no font on this machine can stand in; install it (for Chinese, Japanese "
                    "or Korean, Noto CJK will do), or save the PDF with its fonts"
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
    named, found = (re.sub(r"\W", "", _name(getter, font)).lower() for getter in getters)
    return bool(found) and found in named


def _name(getter: Callable[..., int], font: Any) -> str:
    buffer = ctypes.create_string_buffer(NAME_BYTES)
    getter(font, buffer, NAME_BYTES)
    return buffer.value.decode(errors="replace")
