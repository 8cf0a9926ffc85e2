"""Has the model read what is only pixels: upright, to its end, and with its pictures' lettering."""

from typing import NamedTuple

from glisk.media import ink
from glisk.media.boxes import Box
from glisk.models.prompts import Markup
from glisk.tasks.documents.blocks import Block, Kind
from glisk.tasks.documents.model import doctags
from glisk.tasks.documents.model.asking import Asker, Reading
from glisk.tasks.documents.model.views import View

SURE = 0.9  # A page that is read with less confidence is also tried the other way up.
LEGIBLE = 0.7
MAX_HALVINGS = 2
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
        _add_lettering(asker, upright, reading)
    return Scan(reading, turn, upright)


def to_its_end(asker: Asker, view: View, reading: Reading, halvings: int = MAX_HALVINGS) -> Reading:
    """Returns the reading, or if it looped or was cut off, that of the view's halves."""
    if not (reading.problem and halvings):
        return reading
    parts = []
    for box in map(view.from_grey, ink.halves(view.grey)):
        if ink.has_ink((half := view.part(box)).grey):
            parts.append(to_its_end(asker, half, asker.read(half), halvings - 1))
            parts[-1].move(box.left, box.top)
    return Reading(
        [block for part in parts for block in part.blocks],
        min((part.confidence for part in parts if part.has_text), default=0),
        next((part.problem for part in parts if part.problem), None),
    )


def _add_lettering(asker: Asker, view: View, reading: Reading) -> None:
    """Reads the text of what the model took for pictures, or of a view in which it saw nothing."""
    is_one_picture = not reading.has_text
    blocks: list[Block] = []
    for block in reading.blocks:
        blocks.append(block)
        if block.kind is Kind.FIGURE and block.box and not is_one_picture:
            part = view.part(block.box)
            found = _lettering(asker, part) if ink.has_lettering(part.grey) else Reading([])
            found.move(block.box.left, block.box.top)
            blocks += found.blocks
    if is_one_picture:
        blocks += (found := _lettering(asker, view)).blocks
        if not found.blocks and ink.has_lettering(view.grey):
            reading.problem = UNREAD
    reading.blocks = blocks


def _lettering(asker: Asker, view: View) -> Reading:
    """Makes the model begin with text, and keeps that if it is legible."""
    inked = ink.lettered_box(view.grey)
    if not inked or asker.prompts.markup is not Markup.DOCTAGS:
        return Reading([])
    _, covered = view.shown()
    reading = asker.read(
        view, opening=doctags.opening_of_text(_shares(view.from_grey(inked), covered))
    )
    if reading.problem or reading.confidence < LEGIBLE:
        return Reading([])
    return Reading([block for block in reading.blocks if block.kind is not Kind.FIGURE])


def _shares(box: Box, whole: Box) -> Box:
    left, top, right, bottom = box.within(whole).moved(-whole.left, -whole.top)
    return Box(left / whole.width, top / whole.height, right / whole.width, bottom / whole.height)
