"""DocTags, as granite-docling writes them."""

from collections.abc import Iterable
from typing import TextIO

from docling_core.types.doc import ListItem

from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.writers.docling import document_of


def write(pages: Iterable[PageContent], file: TextIO, name: str) -> None:
    file.write("<doctag>")
    for index, page in enumerate(pages):
        file.write("<page_break>\n" if index else "")
        file.write(f"{_doctags(page)}\n")
    file.write("</doctag>\n")


def _doctags(page: PageContent) -> str:
    document = document_of(page)
    for item in document.texts:
        if isinstance(item, ListItem) and item.enumerated:  # DocTags has no markers.
            item.text = f"{item.marker} {item.text}"
    return document.export_to_doctags().removeprefix("<doctag>").removesuffix("</doctag>").strip()
