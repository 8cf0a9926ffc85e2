"""JSON: one DoclingDocument."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, TextIO

from docling_core.types.doc import DoclingDocument

from glisk.tasks.documents.page import PageContent
from glisk.tasks.documents.writers.docling import document_of

ITEM_LISTS = ("groups", "texts", "pictures", "tables")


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


def write(pages: Iterable[PageContent], file: TextIO, name: str) -> None:
    """Writes one DoclingDocument. docling-core could join the pages only by holding them all."""
    outline = DoclingDocument(name="Document").export_to_dict()
    with ExitStack() as stack:
        spools = {
            part: Spool(stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")))
            for part in ("children", *ITEM_LISTS, "pages")
        }
        for page in pages:
            offsets = {part: spools[part].count for part in ITEM_LISTS}
            own = _renumbered(document_of(page).export_to_dict(), offsets, page.number)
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
