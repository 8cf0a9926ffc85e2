"""Makes the entries of a file: of its pictures and scenes, its text, and what is said in it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from glisk.config.settings import Settings
from glisk.errors import InputError, LimitError, TransientError
from glisk.inputs.media import Media
from glisk.loading.distributed.launch import Launcher
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.pages import PageRanges
from glisk.media.text import has_text_suffix, read_text
from glisk.tasks.search.embedders import PHOTOS, SCANS, Embedders
from glisk.tasks.search.entries import VECTOR_TYPE, Entry, Extra, FileContent, Place, Space
from glisk.tasks.search.extras import ExtraReaders
from glisk.tasks.search.passages import passages
from glisk.tasks.search.scenes import scenes
from glisk.utils.interrupts import Interrupt, never_interrupt
from glisk.utils.lazy import Lazy

Content = TypeVar("Content", str, Media)

BATCHES = {Space.PICTURES: 8, Space.TEXTS: 512}
FILES_AT_ONCE = 16
CLIPS_AT_ONCE = 2  # Each decoder may hold hundreds of megabytes.
MIN_PAGE_CHARACTERS = 40  # A page with fewer may be a scan that was stamped or numbered.


class ReadingOptions(NamedTuple):
    extras: Extra = Extra.NONE
    encoding: str | None = None  # Of text files.
    pages: PageRanges | None = None


class FileReader:
    """Reads files, for any number of threads at once."""

    def __init__(self, embedders: Embedders, options: ReadingOptions) -> None:
        self._embedders = embedders
        self._options = options
        self._limits = embedders.pictures.limits
        self._extras = ExtraReaders(embedders.pictures)
        self._clips = threading.Semaphore(CLIPS_AT_ONCE)
        self._kinds = Lazy(lambda: embedders.embed_queries(Space.PICTURES, [*SCANS, *PHOTOS]))

    def close(self) -> None:
        self._extras.close()

    def read(self, name: str, blob: Blob, interrupt: Interrupt = never_interrupt) -> FileContent:
        """Returns what could be read. It raises only if the fault is not the file's."""
        content = FileContent()
        try:
            self._fill(content, name, blob, interrupt)
        except InputError as error:
            content.problems = [*content.problems, _cause(error)]
            content.is_retried = isinstance(error, TransientError) and not isinstance(
                error, LimitError
            )
        return content

    def read_text(self, text: str, interrupt: Interrupt = never_interrupt) -> FileContent:
        return FileContent(list(self._embedded(Space.TEXTS, _by_line(text), interrupt)))

    def _fill(self, content: FileContent, name: str, blob: Blob, interrupt: Interrupt) -> None:
        if has_text_suffix(name) and not files.is_still(blob):
            text = read_text(name, blob, self._options.encoding)
            content.entries = self.read_text(text, interrupt).entries
            return
        kind = files.kind_of(blob, None, self._limits, interrupt)
        if kind == "image":
            self._add_pages(content, name, blob, interrupt)
            return
        with self._clips:
            if kind == "video":
                frames = scenes(blob, self._limits, interrupt)
                with contextlib.closing(frames):
                    content.entries += self._embedded(Space.PICTURES, frames, interrupt)
            if files.has_audio(blob, self._limits, interrupt):
                self._add_speech(content, blob, interrupt)

    def _add_pages(self, content: FileContent, name: str, blob: Blob, interrupt: Interrupt) -> None:
        """Adds the text of a document's pages, and as pictures those that have next to none."""
        frames = files.chosen_pages(blob, self._options.pages, self._limits, interrupt)
        is_pdf = files.is_pdf(blob)
        texts: dict[int, str] = {}
        if is_pdf:
            layers = files.page_texts(blob, list(frames.values()), self._limits, interrupt)
            texts = dict(zip(frames, layers, strict=True))
        bare = [page for page in frames if len(texts.get(page, "").strip()) < MIN_PAGE_CHARACTERS]
        is_paged = is_pdf or list(frames) != [1]
        pictures = (
            (Place(page if is_paged else None), Media("the file", blob, "image", page=frames[page]))
            for page in bare
        )
        content.entries += self._embedded(Space.TEXTS, _by_page(texts, is_paged), interrupt)
        seen = list(self._embedded(Space.PICTURES, pictures, interrupt))
        content.entries += seen
        if not bare or not (is_paged or self._shows_text(seen[0])):
            return
        if Extra.OCR not in self._options.extras:
            content.unread = Extra.OCR
            return
        scans = {page: frames[page] for page in bare}
        texts, content.problems = self._extras.scanned_text(name, blob, scans, interrupt)
        content.entries += self._embedded(Space.TEXTS, _by_page(texts, is_paged), interrupt)

    def _shows_text(self, picture: Entry) -> bool:
        """Returns whether a picture is more like a scan than like a photo."""
        return int(np.argmax((self._kinds.get() * picture.vector).sum(axis=1))) < len(SCANS)

    def _add_speech(self, content: FileContent, blob: Blob, interrupt: Interrupt) -> None:
        if Extra.SPEECH not in self._options.extras:
            content.unread = Extra.SPEECH
            return
        said, content.problems = self._extras.speech(blob, interrupt)
        content.entries += self._embedded(Space.TEXTS, said, interrupt)

    def _embedded(
        self, space: Space, placed: Iterable[tuple[Place, Content]], interrupt: Interrupt
    ) -> Iterator[Entry]:
        remaining = iter(placed)
        while batch := list(islice(remaining, BATCHES[space])):
            contents: Sequence[str | Media] = [each for _, each in batch]
            vectors = self._embedders.embed(space, contents, interrupt).astype(VECTOR_TYPE)
            for (place, each), vector in zip(batch, vectors, strict=True):
                yield Entry(place, vector, each if isinstance(each, str) else None)


class IndexWorker:
    """The `Worker` that reads files for an index which is elsewhere."""

    capacity = FILES_AT_ONCE

    def __init__(
        self, text_model: str, options: ReadingOptions, settings: Settings, _: Launcher
    ) -> None:
        self._embedders = Embedders(settings, text_model)
        self._reader = FileReader(self._embedders, options)

    def close(self) -> None:
        self._reader.close()
        self._embedders.close()

    def read(self, file: tuple[str, Blob], interrupt: Interrupt) -> FileContent:
        return self._reader.read(*file, interrupt)


def _by_line(text: str) -> Iterator[tuple[Place, str]]:
    line = 1
    counted = 0
    for offset, passage in passages(text):
        line += text.count("\n", counted, offset)
        counted = offset
        yield Place(line=line), passage


def _by_page(texts: dict[int, str], is_paged: bool) -> Iterator[tuple[Place, str]]:
    for page, text in texts.items():
        for _, passage in passages(text):
            yield Place(page if is_paged else None), passage


def _cause(error: InputError) -> str:
    """Returns an error's message without the places that were put before it."""
    while error.where and isinstance(error.__cause__, InputError):
        error = error.__cause__
    return str(error)
