"""Has the model read what is only pixels: upright, to its end, and with its pictures' lettering."""

import re
from dataclasses import replace
from typing import NamedTuple

from glisk.media import ink
from glisk.media.boxes import Box
from glisk.media.layer import Span
from glisk.tasks.documents.blocks import Block, Kind, passages_of, place_for, plain
from glisk.tasks.documents.joining import join_halves
from glisk.tasks.documents.model.asking import Asker, Reading
from glisk.tasks.documents.model.views import View

# Print is read with a confidence of 0.79 or more, and print upside down with 0.52 or less.
SURE = 0.75  # With less, a page is also tried in its other likely turns.
LEGIBLE = 0.7
CLEAR = 0.85  # What the model first passed over is as often a stamp or a smudge.
SIGN_SHARE = 0.7  # Of a picture's ink, that is lettering.
MAX_HALVINGS = 2
MAX_SKIPPED = 3  # Places of a page that the model passed over, and is shown again.
BOX_SLACK = 0.008  # Of the page's height.
BROKEN_WORD = re.compile(r"(?<=[^\W\d]{2})- (?!(?:and|or|to|und|oder|en|of)\b)(?=[a-zà-ÿ])")
UNSURE = "the model is unsure of what it read, as with handwriting"
UNREAD = "the model found no text in its lettering"


class Scan(NamedTuple):
    reading: Reading
    turn: float
    view: View  # Upright.


def read(asker: Asker, view: View) -> Scan:
    """Reads a view that may be turned."""
    tried = []
    for turn in ink.likely_turns(view.grey):
        upright = view.turned(turn)
        tried.append(Scan(asker.read(upright), turn, upright))
        if tried[-1].reading.confidence >= SURE:
            break
    first, turn, upright = max(tried, key=lambda scan: scan.reading.confidence)
    reading = to_its_end(asker, upright, first)
    if reading.has_text and reading.confidence < LEGIBLE:
        reading.problem = reading.problem or UNSURE
    if not reading.problem:
        _tidy(reading)
        _add_lettering(asker, upright, reading)
        _add_skipped(asker, upright, reading)
    return Scan(reading, turn, upright)


def to_its_end(asker: Asker, view: View, reading: Reading, halvings: int = MAX_HALVINGS) -> Reading:
    """Returns the reading, or if it looped or was cut off, that of the view's halves."""
    if not (reading.problem and halvings):
        return reading
    parts = []
    first, second = map(view.from_grey, ink.halves(view.grey))
    for box in (first, second):
        if ink.has_ink((half := view.part(box)).grey):
            parts.append(to_its_end(asker, half, asker.read(half), halvings - 1))
            parts[-1].move(box.left, box.top)
    if len(parts) == 2 and first.top < second.top:
        join_halves(parts[0].blocks, parts[1].blocks)
    return Reading(
        [block for part in parts for block in part.blocks],
        min((part.confidence for part in parts if part.has_text), default=0),
        next((part.problem for part in parts if part.problem), None),
    )


def _is_repeat(block: Block, earlier: Block) -> bool:
    return bool(block.box and block.text) and (block.box, block.text) == (earlier.box, earlier.text)


def _tidy(reading: Reading) -> None:
    """Drops what the model wrote twice for one place, and joins the words that it left broken."""
    written, reading.blocks = reading.blocks, []
    for block in written:
        if not any(_is_repeat(block, earlier) for earlier in reading.blocks):
            reading.blocks.append(block)
    for block in reading.blocks:
        if block.kind in (Kind.PARAGRAPH, Kind.LIST_ITEM, Kind.CAPTION, Kind.FOOTNOTE):
            block.spans = [
                span._replace(text=BROKEN_WORD.sub("", span.text)) for span in block.spans
            ]


def _add_skipped(asker: Asker, view: View, reading: Reading) -> None:
    """Reads the lines that are in none of the model's boxes, as a title or a caption may be."""
    boxes = [
        block.box.grown(BOX_SLACK * view.image.height) for block in reading.blocks if block.box
    ]
    if len(boxes) < len(reading.blocks):
        return
    lines = map(view.from_grey, ink.lettering(view.grey))
    skipped = [line for line in lines if not any(map(line.meets, boxes))]
    passages = sorted(map(Box.around, ink.passages(skipped, 3)), key=lambda box: -box.area)
    written = " ".join(passage.text for passage in passages_of(reading.blocks))
    for box in passages[:MAX_SKIPPED]:
        part = view.part(box.grown(4), boxes)
        found = [each for each in _lettering(asker, part, CLEAR) if each.text not in written]
        at = place_for(box, reading.blocks)
        reading.blocks[at:at] = [replace(each, box=box) for each in found]


def _add_lettering(asker: Asker, view: View, reading: Reading) -> None:
    """Reads the text of what the model took for pictures, or of a view in which it saw nothing."""
    if not reading.has_text:
        reading.blocks += (found := _lettering(asker, view))
        if not found and ink.has_lettering(view.grey):
            reading.problem = UNREAD
        return
    others = [block.box for block in reading.blocks if block.box and block.kind is not Kind.FIGURE]
    blocks = []
    for block in reading.blocks:
        blocks.append(block)
        if block.kind is Kind.FIGURE and block.box:
            blocks += read_figure(asker, view.part(block.box, others), block)
    reading.blocks = blocks


def read_figure(asker: Asker, view: View, figure: Block) -> list[Block]:
    """Returns the paragraphs of a sign or a cover. A diagram's lettering becomes its labels."""
    found = _lettering(asker, view)
    is_cover = min(view.image.size) > (view.page_side or 0) / 2
    if found and not (is_cover or ink.lettered_share(view.grey) >= SIGN_SHARE):
        figure.spans = [Span(" ".join(each.text for each in [figure, *found]).strip())]
        return []
    for block in found:
        block.box = figure.box
    return found


def _lettering(asker: Asker, view: View, least: float = LEGIBLE) -> list[Block]:
    """Returns the lines of text that a picture has, as paragraphs, if they are legible."""
    if (sheet := view.lettering()) is None:
        return []
    reading = asker.read(sheet)
    if reading.problem or reading.confidence < least:
        return []
    texts = (" ".join(passage.text.split()) for passage in passages_of(reading.blocks))
    return [plain(Kind.PARAGRAPH, text) for text in texts if text]
