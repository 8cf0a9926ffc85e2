"""The output formats. Each writes a page as it comes, so memory does not grow with a document."""

import html
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TextIO, TypeAlias

from docling_core.types.doc import ContentLayer, DoclingDocument, ImageRefMode, ListItem

from glisk.models.prompts import Markup
from glisk.tasks.documents import escaping
from glisk.tasks.documents.rendering import RenderedPage

# Writes pages to a file, given the document's name.
Writer: TypeAlias = Callable[[Iterable[RenderedPage], TextIO, str], None]

# Page headers and footers are kept, since a model may take an invoice's number for one.
LAYERS = {ContentLayer.BODY, ContentLayer.FURNITURE}
ITEM_LISTS = ("groups", "texts", "pictures", "tables")


def _write_blocks(blocks: Iterable[str], file: TextIO) -> None:
    for index, block in enumerate(filter(None, blocks)):
        file.write(f"\n{block}\n" if index else f"{block}\n")
        file.flush()


def markdown_of(page: RenderedPage) -> str:
    if page.markup is Markup.MARKDOWN:
        note = page.note and escaping.escape_links(html.escape(page.note, quote=False))
        return "\n\n".join(filter(None, [escaping.safe_markdown(page.text), note]))
    return escaping.escaped_for_markdown(page.document, has_links=False).export_to_markdown(
        image_mode=ImageRefMode.REFERENCED,
        included_content_layers=LAYERS,
        include_picture_classification=False,
    )


def plain_markdown_of(page: RenderedPage) -> str:
    """Returns Markdown without HTML, in which some models write their tables."""
    has_links = page.markup is Markup.MARKDOWN
    return escaping.escaped_for_markdown(page.document, has_links).export_to_markdown(
        image_placeholder="*(figure)*",
        included_content_layers=LAYERS,
        include_picture_classification=False,
    )


def write_markdown(pages: Iterable[RenderedPage], file: TextIO, name: str) -> None:
    _write_blocks(map(markdown_of, pages), file)


def write_text(pages: Iterable[RenderedPage], file: TextIO, name: str) -> None:
    texts = (page.document.export_to_text(included_content_layers=LAYERS) for page in pages)
    _write_blocks(texts, file)


def _html(document: DoclingDocument) -> tuple[str, str, str]:
    """Returns what comes before the body's content, that content, and what follows."""
    whole = document.export_to_html(
        image_mode=ImageRefMode.REFERENCED, included_content_layers=LAYERS
    )
    start = whole.index("<body>") + len("<body>")
    end = whole.rindex("</body>")
    return whole[:start], whole[start:end], whole[end:]


def write_html(pages: Iterable[RenderedPage], file: TextIO, name: str) -> None:
    head, _, tail = _html(DoclingDocument(name="Document"))
    file.write(head.replace("<title>Document", f"<title>{html.escape(name)}"))
    for page in pages:
        file.write(escaping.without_live_mathml(_html(page.document)[1]))
    file.write(f"{tail}\n")


def _doctags(page: RenderedPage) -> str:
    if page.markup is Markup.DOCTAGS and not page.note:
        text = page.text
    else:
        document = page.document.model_copy(deep=True)
        for item in document.texts:
            if isinstance(item, ListItem) and item.enumerated:  # DocTags has no markers.
                item.text = f"{item.marker} {item.text}"
        text = document.export_to_doctags()
    return text.removeprefix("<doctag>").removesuffix("</doctag>").strip()


def write_doctags(pages: Iterable[RenderedPage], file: TextIO, name: str) -> None:
    file.write("<doctag>")
    for index, page in enumerate(pages):
        file.write("<page_break>\n" if index else "")
        file.write(f"{_doctags(page)}\n")
    file.write("</doctag>\n")


class Spool:
    """The members of a JSON array or object, kept in a file."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.count = 0

    def add(self, member: str) -> None:
        self._file.write(f",\n{member}" if self.count else member)
        self.count += 1

    def copy_to(self, file: TextIO) -> None:
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)


def _renumbered(value: Any, offsets: dict[str, int], page_number: int, key: str = "") -> Any:
    """Returns part of a page's JSON as it is in the whole document, after `offsets` other items."""
    if isinstance(value, dict):
        return {name: _renumbered(part, offsets, page_number, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_renumbered(part, offsets, page_number) for part in value]
    if key == "page_no":
        return page_number
    if key in ("$ref", "self_ref") and (match := re.fullmatch(r"#/(\w+)/(\d+)", value)):
        return f"#/{match[1]}/{int(match[2]) + offsets[match[1]]}"
    return value


def write_json(pages: Iterable[RenderedPage], file: TextIO, name: str) -> None:
    """Writes one DoclingDocument. docling-core could join the pages only by holding them all."""
    outline = DoclingDocument(name="Document").export_to_dict()
    with ExitStack() as stack:
        spools = {
            part: Spool(stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")))
            for part in ("children", *ITEM_LISTS, "pages")
        }
        for page in pages:
            offsets = {part: spools[part].count for part in ITEM_LISTS}
            own = _renumbered(page.document.export_to_dict(), offsets, page.number)
            own["children"] = own["body"]["children"]
            for part in ("children", *ITEM_LISTS):
                for item in own[part]:
                    spools[part].add(json.dumps(item))
            spools["pages"].add(f'"{page.number}": {json.dumps(own["pages"]["1"])}')
        # The outline has a marker, like "<texts>", in the place of each spool.
        outline["body"]["children"] = ["<children>"]
        outline |= {part: [f"<{part}>"] for part in ITEM_LISTS}
        outline |= {"pages": {"<pages>": None}, "name": "<name>"}
        for index, text in enumerate(re.split(r'"<(\w+)>"(?:: null)?', json.dumps(outline))):
            if index % 2 == 0:
                file.write(text)
            elif text == "name":
                json.dump(name, file)
            else:
                spools[text].copy_to(file)
    file.write("\n")


WRITERS: dict[str, Writer] = {
    "markdown": write_markdown,
    "html": write_html,
    "json": write_json,
    "text": write_text,
    "doctags": write_doctags,
}
