"""The ways in which the model and a page's text layer work together."""

from glisk.media import ink
from glisk.media.layer import Layer
from glisk.tasks.documents.blocks import FURNITURE, Block, Kind
from glisk.tasks.documents.layer import reconcile, rules
from glisk.tasks.documents.layer.pages import BodyText
from glisk.tasks.documents.model import scans
from glisk.tasks.documents.model.asking import Asker, Reading
from glisk.tasks.documents.model.views import View
from glisk.tasks.documents.page import Page, PageContent, Way

MAX_DRAFT_CHARACTERS = 100_000
DOCUMENT_SHARE = 0.8  # Of a picture's ink, that is lettering if it shows a text or a table.
MARGIN = 6  # Around a region, in pixels.


def read_scan(asker: Asker, view: View) -> PageContent:
    """Has the model read a page that has no sound layer."""
    reading, turn, upright = scans.read(asker, view)
    return PageContent(
        asker.page, reading.blocks, Way.MODEL, reading.problem, upright.image.size, turn
    )


def read_whole(asker: Asker, view: View, layer: Layer, body: BodyText) -> PageContent:
    """Has the model read a page, and holds that to its layer. If the model fails, rules read it."""
    upright = view.turned(layer.turn)
    draft = "".join(f" {line.text}" for line in layer.lines)[:MAX_DRAFT_CHARACTERS]
    reading = scans.to_its_end(asker, upright, asker.read(upright, draft=draft))
    if reading.problem:
        content = read_layer(asker.page, layer, body)
    else:
        blocks = reconcile.page(reading.blocks, layer, body)
        content = PageContent(asker.page, blocks, Way.MODEL, None, layer.size, layer.turn)
    _read_regions(asker, upright, content, layer, body)
    return content


def read_layer(page: Page, layer: Layer, body: BodyText) -> PageContent:
    return PageContent(page, rules.read(layer, body), Way.LAYER, None, layer.size, layer.turn)


def read_regions(
    asker: Asker, view: View, content: PageContent, layer: Layer, body: BodyText
) -> PageContent:
    """Has the model read the blocks that the layer left in doubt."""
    _read_regions(asker, view.turned(layer.turn), content, layer, body)
    content.way = Way.BOTH
    return content


def _read_regions(
    asker: Asker, upright: View, content: PageContent, layer: Layer, body: BodyText
) -> None:
    for block in [block for block in content.blocks if block.needs_model]:
        assert block.box
        region = upright.part(block.box.grown(MARGIN))
        if block.kind is Kind.TABLE:
            written = asker.read(region, asker.prompts.table).blocks
            if table := next((each for each in written if each.cells), None):
                reconcile.take_cells(block, table, body)
        elif block.kind is Kind.FORMULA:
            written = asker.read(region, asker.prompts.formula).blocks
            reconcile.take_latex(block, r" \\ ".join(each.text for each in written))
        else:
            after = content.blocks.index(block) + 1
            content.blocks[after:after] = _read_picture(asker, upright, block, layer, content)


def is_scan(figure: Block, layer: Layer) -> bool:
    """Returns whether a picture with lettering is most of its page, as under a printed stamp."""
    width, height = layer.size
    is_large = bool(figure.box and figure.box.area > width * height / 2)
    return is_large and figure.kind is Kind.FIGURE and figure.needs_model


def _read_picture(
    asker: Asker, upright: View, figure: Block, layer: Layer, content: PageContent
) -> list[Block]:
    """Returns the blocks of a picture that is a piece of a document. Any other gets its labels."""
    assert figure.box
    known = [line.box for line in layer.lines if line.box.meets(figure.box)]
    view = upright.part(figure.box, known)
    reading = Reading([])
    if is_scan(figure, layer) and ink.lettered_share(view.grey) >= DOCUMENT_SHARE / 2:
        reading = scans.read(asker, view).reading
        content.problem = reading.problem
    elif ink.lettered_share(view.grey) >= DOCUMENT_SHARE:
        reading = asker.read(view)
        if reading.problem or reading.confidence < scans.LEGIBLE:
            reading = Reading([])
    if not reading.has_text:
        return scans.read_figure(asker, view, figure)
    blocks = [block for block in reading.blocks if block.kind is not Kind.FIGURE]
    for block in blocks:
        block.box = figure.box
        if block.kind in (Kind.TITLE, Kind.HEADING, *FURNITURE) and not is_scan(figure, layer):
            block.kind = Kind.PARAGRAPH
    return blocks
