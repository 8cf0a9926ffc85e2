"""Makes a page a DoclingDocument, from which JSON and DocTags are written."""

from itertools import groupby
from pathlib import Path

from docling_core.types import doc
from docling_core.types.doc import ContentLayer, DocItemLabel, DoclingDocument
from pydantic import AnyUrl

from glisk.media.boxes import Box
from glisk.media.pages import DOTS_PER_INCH
from glisk.tasks.documents.blocks import FURNITURE, Block, Cell, Kind
from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.writers import inline

LABELS = {
    Kind.TITLE: DocItemLabel.TITLE,
    Kind.CAPTION: DocItemLabel.CAPTION,
    Kind.FOOTNOTE: DocItemLabel.FOOTNOTE,
    Kind.FORMULA: DocItemLabel.FORMULA,
    Kind.HEADER: DocItemLabel.PAGE_HEADER,
    Kind.FOOTER: DocItemLabel.PAGE_FOOTER,
}
CHECKBOXES = {"[x]": DocItemLabel.CHECKBOX_SELECTED, "[ ]": DocItemLabel.CHECKBOX_UNSELECTED}
LANGUAGES = {language.value.lower(): language for language in doc.CodeLanguageLabel}


def document_of(page: PageContent) -> DoclingDocument:
    """Returns a document of which this is page 1."""
    document = DoclingDocument(name="Document")
    document.add_page(1, doc.Size(width=page.size[0], height=page.size[1]))
    lists: list[doc.NodeItem] = []  # Those that are open, from the outermost.
    items: list[doc.DocItem] = []
    for block in page.blocks:
        if block.kind is Kind.LIST_ITEM and block.marker not in CHECKBOXES:
            del lists[block.level + 1 :]
            if len(lists) <= block.level:
                lists.append(document.add_list_group(parent=items[-1] if lists else None))
            items.append(_add_item(document, block, lists[-1]))
        else:
            lists.clear()
            items.append(_add(document, block))
        if block.box:
            items[-1].prov.append(_provenance(block, block.box))
        if isinstance(items[-1], doc.TextItem):
            _add_links(document, items[-1], block)
    _attach_captions(items)
    return document


def _bounds(box: Box) -> doc.BoundingBox:
    left, top, right, bottom = (round(edge, 1) for edge in box)
    return doc.BoundingBox(l=left, t=top, r=right, b=bottom)


def _provenance(block: Block, box: Box) -> doc.ProvenanceItem:
    return doc.ProvenanceItem(page_no=1, bbox=_bounds(box), charspan=(0, len(block.text)))


def _add_item(document: DoclingDocument, item: Block, group: doc.NodeItem) -> doc.DocItem:
    text = inline.plain_text(item.spans)
    return document.add_list_item(text, bool(item.marker), item.marker, parent=group)


def _add(document: DoclingDocument, block: Block) -> doc.DocItem:
    text = block.latex or inline.plain_text(block.spans)
    match block.kind:
        case Kind.HEADING:
            return document.add_heading(text, level=block.level)
        case Kind.CODE:
            return document.add_code(text, LANGUAGES.get(block.label.lower()))
        case Kind.TABLE:
            rows, columns = block.shape
            cells = list(map(_cell, block.cells))
            return document.add_table(
                doc.TableData(table_cells=cells, num_rows=rows, num_cols=columns)
            )
        case Kind.FIGURE:
            return _add_figure(document, block)
    label = CHECKBOXES.get(block.marker) or LABELS.get(block.kind, DocItemLabel.TEXT)
    layer = ContentLayer.FURNITURE if block.kind in FURNITURE else ContentLayer.BODY
    return document.add_text(label, text, content_layer=layer)


def _cell(cell: Cell) -> doc.TableCell:
    return doc.TableCell(
        text=inline.plain_text(cell.spans),
        bbox=cell.box and _bounds(cell.box),
        row_span=len(cell.rows),
        col_span=len(cell.columns),
        start_row_offset_idx=cell.rows.start,
        end_row_offset_idx=cell.rows.stop,
        start_col_offset_idx=cell.columns.start,
        end_col_offset_idx=cell.columns.stop,
        column_header=cell.is_header,
    )


def _add_figure(document: DoclingDocument, figure: Block) -> doc.DocItem:
    picture = document.add_picture()
    if figure.image and figure.box:
        size = doc.Size(width=round(figure.box.width), height=round(figure.box.height))
        uri = Path(figure.image)
        picture.image = doc.ImageRef(mimetype="image/png", dpi=DOTS_PER_INCH, size=size, uri=uri)
    if figure.label:
        prediction = doc.PictureClassificationPrediction(class_name=figure.label)
        classes = doc.PictureClassificationMetaField(predictions=[prediction])
        picture.meta = doc.PictureMeta(classification=classes)
    if figure.text:
        document.add_text(DocItemLabel.TEXT, inline.plain_text(figure.spans), parent=picture)
    return picture


def _add_links(document: DoclingDocument, item: doc.TextItem, block: Block) -> None:
    """Gives an item its address. One that is only partly a link gets its parts as children."""
    runs = [(address, list(run)) for address, run in groupby(block.spans, inline.address_of)]
    if len(runs) == 1 and runs[0][0]:
        item.hyperlink = _address(runs[0][0])
    elif len(runs) > 1:
        item.text = ""
        group = document.add_inline_group(parent=item, content_layer=item.content_layer)
        for address, spans in runs:
            part = document.add_text(
                DocItemLabel.TEXT,
                inline.plain_text(spans).strip(),
                parent=group,
                content_layer=item.content_layer,
            )
            part.hyperlink = _address(address)


def _address(address: str) -> AnyUrl | None:
    try:
        return AnyUrl(address)
    except ValueError:
        return None


def _attach_captions(items: list[doc.DocItem]) -> None:
    """Gives a caption to the figure or table before it, or else to the one after it."""
    for index, item in enumerate(items):
        if item.label is DocItemLabel.CAPTION:
            around = [*items[max(0, index - 1) : index], *items[index + 1 : index + 2]]
            free = (
                each for each in around if isinstance(each, doc.FloatingItem) and not each.captions
            )
            if owner := next(free, None):
                owner.captions.append(item.get_ref())
