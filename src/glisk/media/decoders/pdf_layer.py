"""Reads pages' text layers, checks them against what is drawn, and has liteparse lay them out."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import liteparse
import pypdfium2
from pypdfium2 import raw

from glisk.media import ink
from glisk.media.blob import Blob
from glisk.media.boxes import Box
from glisk.media.decoders import pdf, pdf_words
from glisk.media.decoders.pdf_words import Frame
from glisk.media.layer import Flaw, Layer, Line, Picture, Word

SURVEY = 0.5  # The size at which a page is drawn to find its ink.
FLAWS = {"garbled": Flaw.GARBLED, "invisible-text-layer": Flaw.UNSEEN}  # By liteparse's names.
MAX_WORDS_COVER = 0.25  # Ink around more text than this is a frame or a background.
MIN_LABELS = 3  # A drawing with so many words in the layer has its lettering there.


def layers(blob: Blob, indexes: Sequence[int]) -> dict[int, Layer]:
    """Returns the layers of those pages that exist. Running headers are what repeats on them."""
    with pdf.opened(blob) as document:
        document.init_forms()
        found = {index: _layer(document, index) for index in indexes if index < len(document)}
    with contextlib.suppress(liteparse.ParseError):  # The lines can still be read in order.
        _lay_out(blob, {index: layer for index, layer in found.items() if layer.lines})
    return found


def _layer(document: Any, index: int) -> Layer:
    with contextlib.closing(document[index]) as page:
        turn = _set_upright(page)
        frame = Frame(page.get_bbox(), page.get_rotation(), pdf.scale_for(page.get_size()))
        addresses = pdf_words.links(page, frame)
        _flatten(page)
    with contextlib.closing(document[index]) as page:
        size = pdf.size_in_pixels(page.get_size())
        with contextlib.closing(page.get_textpage()) as text:
            drawn = list(pdf_words.characters(text, frame, addresses))
        drawn = [each for each in drawn if Box(0, 0, *size).holds(each.box)]
        visible = [each for each in drawn if not each.type.is_invisible]
        if not drawn or 2 * len(visible) < len(drawn):
            lines = pdf_words.lines_of(drawn, frame.rotation)
            return Layer(size, turn, frame.scale, lines, [], Flaw.UNSEEN if drawn else Flaw.ABSENT)
        with contextlib.closing(page.render(frame.scale * SURVEY, grayscale=True)) as bitmap:
            grey = ink.grey_of(bitmap.to_pil())
        images = [frame.box(*bounds) for bounds in _image_bounds(page)]
    written = pdf_words.lines_of(visible, frame.rotation)
    lines = list(_shown(written, grey))
    if 2 * _word_count(lines) < _word_count(written):
        return Layer(size, turn, frame.scale, lines, [], Flaw.UNSEEN if lines else Flaw.ABSENT)
    words = [word.box.grown(0.15 * word.size) for line in lines for word in line.words]
    pictures = list(_pictures(grey, _surveyed(words), _surveyed(images)))
    flaw = Flaw.GARBLED if pdf_words.are_misnamed(visible) else None
    return Layer(size, turn, frame.scale, lines, pictures, flaw)


def _word_count(lines: Iterable[Line]) -> int:
    return sum(len(line.words) for line in lines)


def _set_upright(page: Any) -> int:
    """Turns a page so that its text is upright, and returns by how much."""
    with contextlib.closing(page.get_textpage()) as text:
        rotation = pdf_words.usual_rotation(text)
    if rotation is None:
        return 0
    turn: int = (rotation - page.get_rotation()) % 360
    page.set_rotation(rotation)
    return turn


def _flatten(page: Any) -> None:
    """Makes filled fields and typed notes part of a page's text, from its next opening."""
    bounds = page.get_bbox()  # Flattening would forget a size that the page inherits.
    page.set_mediabox(*bounds)
    page.set_cropbox(*bounds)
    raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)


def _image_bounds(page: Any) -> Iterator[tuple[float, float, float, float]]:
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        matrix = pypdfium2.PdfMatrix()
        inner = image
        while inner := inner.container:
            matrix = matrix.multiply(inner.get_matrix())
        yield matrix.on_rect(*image.get_bounds())


def _surveyed(boxes: Iterable[Box]) -> list[Box]:
    return [box.scaled(SURVEY) for box in boxes]


def _shown(lines: Iterable[Line], grey: ink.Grey) -> Iterator[Line]:
    """Leaves out the words that cannot be seen: blacked out, clipped, or in the paper's colour."""
    for line in lines:
        if words := tuple(word for word in line.words if _is_shown(word, grey)):
            yield replace(line, words=words)


def _is_shown(word: Word, grey: ink.Grey) -> bool:
    if not word.text.isascii():  # This machine may lack its font.
        return True
    margin = -word.size / 4 if any(map(str.isalnum, word.text)) else word.size / 4
    box = word.box._replace(top=word.box.top - margin, bottom=word.box.bottom + margin)
    return ink.has_ink(grey[box.scaled(SURVEY).slices])


def _pictures(grey: ink.Grey, words: Sequence[Box], images: Sequence[Box]) -> Iterator[Picture]:
    """Yields the images, drawings and outlined lettering of a page that has these words."""
    worded = ink.covered(grey.shape, words)
    drawings = [
        box for box in ink.drawings(grey, worded) if worded[box.slices].mean() < MAX_WORDS_COVER
    ]
    areas = ink.covered(grey.shape, [*images, *drawings])
    if not areas.any():
        return
    letters = ink.lettering(grey, worded | ~areas)
    for box in _without_overlaps(ink.components(areas)):
        is_image = any(map(box.holds, images))
        has_lettering = ink.length_of(filter(box.holds, letters)) >= ink.MIN_LETTERING
        has_lettering &= is_image or sum(map(box.holds, words)) < MIN_LABELS
        is_large = min(box.width, box.height) >= ink.MIN_DRAWING_SIDE
        is_background = worded[box.slices].mean() >= MAX_WORDS_COVER
        if has_lettering or (is_large and not is_background and ink.has_ink(grey[box.slices])):
            yield Picture(box.scaled(1 / SURVEY), has_lettering)


def _without_overlaps(boxes: Iterable[Box]) -> list[Box]:
    apart: list[Box] = []
    for box in boxes:
        while met := [other for other in apart if other.meets(box)]:
            apart = [other for other in apart if other not in met]
            box = Box.around([box, *met])
        apart.append(box)
    return apart


def _lay_out(blob: Blob, found: dict[int, Layer]) -> None:
    """Gives each layer its layout, and any flaw that liteparse sees."""
    if not found:
        return
    parser = liteparse.LiteParse(
        ocr_enabled=False,
        quiet=True,
        password=blob.password,
        target_pages=",".join(str(index + 1) for index in found),
        page_orientation_corrections=[
            (index + 1, -layer.turn % 360) for index, layer in found.items() if layer.turn
        ],
        continue_on_page_error=True,
        output_format="markdown",
        extract_blocks=True,
        extract_links=False,
        include_complexity=True,
    )
    for page in parser.parse(_as_pdf(blob)).pages:
        layer = found[page.page_num - 1]
        layer.layout = page.blocks or []
        reasons = page.complexity.reasons if page.complexity else []
        layer.flaw = layer.flaw or next((FLAWS[each] for each in reasons if each in FLAWS), None)


def _as_pdf(blob: Blob) -> str | bytes:
    """Returns a file as liteparse takes it for a PDF. It would start LibreOffice on any other."""
    if blob.path and blob.path.suffix.lower() == ".pdf":
        return str(blob.path)
    content = blob.read()
    return content[content.index(b"%PDF-") :]
