"""The text that takes a model to get: what is said, and what scans show."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from glisk.config.defaults import AUTO_SPEECH, DOCUMENT_MODEL
from glisk.config.settings import Settings
from glisk.loading.memory import sharing_device
from glisk.media.blob import Blob
from glisk.media.times import ALL_TIME
from glisk.tasks.search.entries import Place
from glisk.tasks.search.passages import passages
from glisk.utils.interrupts import Interrupt
from glisk.utils.lazy import Lazy

if TYPE_CHECKING:
    from glisk.tasks.documents.model.asking import DocumentModel
    from glisk.tasks.speech.segments import Segment
    from glisk.tasks.speech.transcriber import Transcriber

PASSAGE_SECONDS = 20  # Of speech, unless one segment is longer.
FILES_AT_ONCE, PAGES_AT_ONCE = 2, 4  # That the document model works on.


class ExtraReaders:
    """Loads each model, and imports its task, when it is first needed. A query needs neither."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._resources = contextlib.ExitStack()
        self._transcriber = Lazy(self._load_transcriber)
        self._document_model = Lazy(self._load_document_model)
        self._scans = threading.Semaphore(FILES_AT_ONCE)

    def close(self) -> None:
        self._resources.close()

    def speech(self, blob: Blob, interrupt: Interrupt) -> tuple[list[tuple[Place, str]], list[str]]:
        """Returns passages of what is said, and a line for each gap."""
        from glisk.tasks.speech.recogniser import SpeechOptions

        transcriber = self._transcriber.get()
        if (audio := transcriber.decode(blob, ALL_TIME, interrupt)) is None:
            return [], []
        transcript = transcriber.transcribe(audio, SpeechOptions(may_swap=True), interrupt)
        return list(_timed_passages(transcript.segments)), list(map(str, transcript.gaps))

    def scanned_text(
        self, name: str, blob: Blob, frames: Mapping[int, int], interrupt: Interrupt
    ) -> tuple[dict[int, str], list[str]]:
        """Returns the text of pages by their numbers, and a line for each that is incomplete."""
        from glisk.tasks.documents.loading import require_extra

        require_extra()
        from glisk.inputs.lazy_data import DataBudget
        from glisk.tasks.documents.blocks import passages_of
        from glisk.tasks.documents.page import Page
        from glisk.tasks.documents.pixels import PageDecoder
        from glisk.tasks.documents.reader import PageReader

        limits = self._settings.limits
        decoder = PageDecoder(limits, DataBudget(limits.pixel_bytes), interrupt)
        reader = PageReader(self._document_model.get, decoder, "auto")
        pages = [Page(name, name, number, blob, frame) for number, frame in frames.items()]
        with self._scans:
            contents = list(reader.read(pages, PAGES_AT_ONCE))
        texts = {
            each.page.number: "\n".join(part.text for part in passages_of(each.blocks))
            for each in contents
        }
        return texts, [
            f"page {each.page.number}: {each.problem}" for each in contents if each.problem
        ]

    def _companion(self, model: str) -> Settings:
        return sharing_device(self._settings.for_companion(model))

    def _load_transcriber(self) -> "Transcriber":
        from glisk.tasks.speech.recogniser import SpeechOptions
        from glisk.tasks.speech.transcriber import Transcriber

        transcriber = Transcriber.load(self._companion(AUTO_SPEECH), SpeechOptions(may_swap=True))
        return self._resources.enter_context(contextlib.closing(transcriber))

    def _load_document_model(self) -> "DocumentModel":
        from glisk.tasks.documents.conversion import open_model

        return self._resources.enter_context(open_model(self._companion(DOCUMENT_MODEL)))


def _timed_passages(segments: Sequence["Segment"]) -> Iterator[tuple[Place, str]]:
    """Joins neighbouring segments, so that each passage has enough words to mean something."""
    groups: list[list[Segment]] = []
    for segment in segments:
        if not groups or segment.end - groups[-1][0].start > PASSAGE_SECONDS:
            groups.append([])
        groups[-1].append(segment)
    for group in groups:
        place = Place(start=group[0].start, end=group[-1].end)
        yield from ((place, text) for _, text in passages("".join(each.text for each in group)))
