"""Chooses what `glisk ask` shows the model of a folder, or of files that do not fit its context."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.media import files
from glisk.media.blob import Blob
from glisk.tasks.search.index import open_index
from glisk.tasks.search.results import SearchResult
from glisk.tasks.search.searcher import Searcher, SearchOptions, search_folder
from glisk.tasks.search.thumbnails import picture_of
from glisk.tasks.speech.captioner import times_in
from glisk.utils.progress import spinner

log = logging.getLogger(__name__)

MAX_EXCERPTS = 4
MIN_SCORE_SHARE = (
    0.8  # Of the best result's. A small model is led astray by what is beside the point.
)


class Excerpt(NamedTuple):
    place: str
    parts: list[str | Media]


def best_excerpts(
    question: str,
    folders: Sequence[str],
    sources: Mapping[str, str | Blob],
    options: SearchOptions,
    *,
    sees: bool,
) -> list[Excerpt]:
    """Searches folders, and texts or documents by their names. Only a folder's index is kept."""
    results = [
        each
        for root in folders
        for each in search_folder(root, question, None, MAX_EXCERPTS, options)
    ]
    results += _search_sources(question, sources, options) if sources else []
    results = sorted(
        (each for each in results if sees or each.passage), key=lambda each: -each.score
    )
    if not results:
        raise InputError("there is nothing in those files that this model could be shown")
    best = [
        each for each in results[:MAX_EXCERPTS] if each.score >= MIN_SCORE_SHARE * results[0].score
    ]
    return [_excerpt(each, sources.get(each.file), options) for each in best]


def _search_sources(
    question: str, sources: Mapping[str, str | Blob], options: SearchOptions
) -> list[SearchResult]:
    with (
        spinner("Searching", options.shows_progress),
        open_index(None) as index,
        contextlib.closing(Searcher(index, options, "", question)) as searcher,
    ):
        reader = searcher.reader
        for name, source in sources.items():
            content = (
                reader.read_text(source) if isinstance(source, str) else reader.read(name, source)
            )
            if content.problems and not content.entries:
                raise InputError(f"{name}: {content.problems[0]}")
            for problem in content.problems:
                log.warning("%s: %s", name, problem)
            index.put({name: ("", content)})
        searcher.tell_of_unread()
        return searcher.find(MAX_EXCERPTS)


def _excerpt(result: SearchResult, source: str | Blob | None, options: SearchOptions) -> Excerpt:
    """Returns a page's whole text, a passage, or else the picture."""
    if result.line and (times := times_in(result.passage or "")):
        result = replace(result, start=times[0], end=times[1])
    blob = source if isinstance(source, Blob) else Blob(Path(result.file))
    limits = options.settings.limits
    heading = f"From {result.place}:"
    text = result.passage
    if text and result.page and files.is_pdf(blob):
        text = max(text, *files.page_texts(blob, [result.page - 1], limits), key=len)
    if text:
        return Excerpt(result.place, [f"{heading}\n{text}"])
    picture = picture_of(result, blob, limits)
    assert picture
    return Excerpt(result.place, [heading, Media(result.place, picture, "image")])
