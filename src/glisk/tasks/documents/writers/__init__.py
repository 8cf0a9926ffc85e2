"""The output formats. Each writes a page as it comes, so memory does not grow with a document."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import TextIO, TypeAlias

from glisk.tasks.documents.page import PageContent

# Writes pages to a file, given the document's name.
Writer: TypeAlias = Callable[[Iterable[PageContent], TextIO, str], None]


def writer_for(format: str) -> Writer:
    """Imports only the format's own module, because docling-core takes a second."""
    writer: Writer = import_module(f"{__name__}.{format}").write
    return writer
