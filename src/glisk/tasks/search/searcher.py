"""`glisk.search`, and what `glisk search` and `glisk ask` share with it."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from glisk.config.checks import require_int
from glisk.config.defaults import EMBEDDING_MODEL, TEXT_EMBEDDING_MODEL, TOP
from glisk.config.settings import Settings
from glisk.errors import InputError, ModelError, error_context
from glisk.inputs.media import Media
from glisk.media import files
from glisk.media.blob import Blob
from glisk.tasks.output.files import real_path
from glisk.tasks.replicas import Cluster
from glisk.tasks.search import ranking, updating
from glisk.tasks.search.embedders import PROBES, Embedders, are_alike
from glisk.tasks.search.entries import VECTOR_TYPE, Extra, FileContent, Space
from glisk.tasks.search.index import SearchIndex, index_path, open_index
from glisk.tasks.search.passages import snippet
from glisk.tasks.search.reader import FileReader, IndexWorker, ReadingOptions
from glisk.tasks.search.results import SearchResult
from glisk.tasks.search.vector_file import search_vectors
from glisk.utils.types import Floats

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

VECTOR_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_SCENES = 3  # Of one clip, among the results. They would crowd out every other file.
UNREAD = {
    Extra.SPEECH: "What is said in %d of the files is not searched; --speech adds it.",
    Extra.OCR: "The words in %d scans or pictures of text are not searched; --ocr adds them.",
}


@dataclass(frozen=True)
class SearchOptions:
    settings: Settings  # Of the picture model.
    text_model: str = TEXT_EMBEDDING_MODEL
    reading: ReadingOptions = field(default_factory=ReadingOptions)
    rebuild: bool = False
    shows_progress: bool = False
    cluster: Cluster | None = None  # Whose replicas read the files.


def search(
    folder: PathLike,
    query: str | None = None,
    *,
    like: PathLike | None = None,
    top: int = TOP,
    speech: bool = False,
    ocr: bool = False,
    rebuild: bool = False,
    encoding: str | None = None,
    use_tqdm: bool = False,
    model: PathLike = EMBEDDING_MODEL,
    text_model: PathLike = TEXT_EMBEDDING_MODEL,
    **options: Any,
) -> list[SearchResult]:
    """Finds what a query describes, or pictures like one. docs/search.md has the arguments."""
    reading = ReadingOptions(extras_of(speech=speech, ocr=ocr), encoding)
    chosen = SearchOptions(
        Settings.of(model, options), os.fspath(text_model), reading, rebuild, use_tqdm
    )
    return search_folder(
        os.fspath(folder), query, None if like is None else os.fspath(like), top, chosen
    )


def extras_of(*, speech: bool = False, ocr: bool = False) -> Extra:
    return (Extra.SPEECH if speech else Extra.NONE) | (Extra.OCR if ocr else Extra.NONE)


def search_folder(
    root: str, query: str | None, like: str | None, top: int, options: SearchOptions
) -> list[SearchResult]:
    """Updates a folder's index, and searches it if there is anything to look for."""
    require_int("top", top, 1, 2**31)
    wanted = _wanted(query, like)
    if not os.path.exists(root):  # noqa: PTH110  Path's may raise.
        raise InputError(f"there is no folder or file {root}")
    if root.lower().endswith(VECTOR_SUFFIXES) and Path(root).is_file():
        return search_vectors(Path(root), wanted, top, options.settings) if wanted else []
    settings = options.settings
    models = [
        each.result_key() | {"dtype": None}
        for each in (settings, settings.for_companion(options.text_model))
    ]
    with open_index(index_path(Path(root), models), options.rebuild) as index:
        changes = updating.find_changes(index, root, options.reading.extras)
        index.forget(changes.gone)
        with contextlib.closing(Searcher(index, options, root, query or "")) as searcher:
            searcher.read(changes)
            if isinstance(wanted, Media):
                return searcher.similar(wanted, top)
            return searcher.find(top) if wanted else []


def _wanted(query: str | None, like: str | None) -> str | Media | None:
    if query is not None and like is not None:
        raise InputError("give a query or --like, not both")
    if like is not None:
        with error_context(like):
            blob = Blob(Path(like))
            files.kind_of(blob)
        return Media(like, blob)
    if query is not None and not (isinstance(query, str) and query.strip()):
        raise InputError("the query must be some words")
    return query


class Searcher:
    """Fills an index, whose files are under `root`, and searches it for one query."""

    def __init__(self, index: SearchIndex, options: SearchOptions, root: str, query: str) -> None:
        self._index = index
        self._options = options
        self._root = root
        self._query = query.encode(errors="replace").decode()
        self._embedders = Embedders(options.settings, options.text_model, self._query)
        self.reader = FileReader(self._embedders, options.reading)

    def close(self) -> None:
        self.reader.close()
        self._embedders.close()

    def read(self, changes: updating.Changes) -> None:
        """Reads the files that are new or changed."""
        if not (names := updating.reading_order(changes.stamps)):
            return
        paths = (updating.path_in(self._root, name) for name in names)
        with contextlib.closing(self._contents(paths)) as contents:
            named = zip(names, contents, strict=True)
            updating.store(self._index, self._root, changes, named, self._options.shows_progress)
        for space in filter(self._index.has, Space):
            if self._index.probes(space) is None:
                self._make_probes(space)
        self.tell_of_unread()

    def _contents(self, paths: Iterable[str]) -> Generator[FileContent, None, None]:
        options = self._options
        if options.cluster is None:
            yield from updating.read_files(self.reader, paths)
            return
        make = partial(IndexWorker, options.text_model, options.reading)
        with options.cluster.start(options.settings, make) as replicas:
            yield from updating.read_on_replicas(replicas, paths)

    def tell_of_unread(self) -> None:
        for extra, message in UNREAD.items():
            if count := self._index.count_unread(extra):
                log.info(message, count)

    def find(self, top: int) -> list[SearchResult]:
        terms = ranking.terms_of(self._query)
        found = []
        for space in filter(self._index.has, Space):
            vector, probes = self._query_and_probes(space)
            matches = ranking.margins(self._index, space, vector, probes)
            if space is Space.TEXTS:
                matches = ranking.with_exact_words(self._index, matches, terms)
            found.append(matches)
        return list(islice(self._results(found, ranking.as_score, terms), top))

    def similar(self, picture: Media, top: int) -> list[SearchResult]:
        """Returns the nearest pictures by cosine, but for that file itself."""
        if not self._index.has(Space.PICTURES):
            return []
        self._query_and_probes(Space.PICTURES)
        (vector,) = self._embedders.embed(Space.PICTURES, [picture])
        results = self._results([ranking.cosines(self._index, Space.PICTURES, vector)], float, [])
        own = real_path(Path(picture.where))
        return list(islice((each for each in results if real_path(Path(each.file)) != own), top))

    def _make_probes(self, space: Space) -> bytes:
        vectors = self._embedders.embed_queries(space, PROBES).astype(VECTOR_TYPE).tobytes()
        self._index.put_probes(space, vectors)
        return vectors

    def _query_and_probes(self, space: Space) -> tuple[Floats, Floats]:
        """Returns their vectors. Raises if the model is no longer the one that made the index."""
        kept = self._index.probes(space) or self._make_probes(space)
        probes = np.frombuffer(kept, VECTOR_TYPE).reshape(len(PROBES), -1).astype(np.float32)
        vector, first_probe = self._embedders.embed_queries(space, [self._query, PROBES[0]])
        if not are_alike(first_probe, probes[0]):
            raise ModelError(
                "a model's weights have changed since this index was made; use --rebuild"
            )
        return vector, probes

    def _results(
        self, found: list[ranking.Matches], as_score: Callable[[float], float], terms: list[str]
    ) -> Iterator[SearchResult]:
        """Yields the best first. A page or a scan counts once, with its best passage."""
        if not found:
            return
        ids, scores = map(np.concatenate, zip(*found, strict=True))
        seen = set()
        scenes: Counter[str] = Counter()
        for at in np.argsort(-scores, kind="stable"):
            located = self._index.locate(int(ids[at]))
            if located is None or located[:2] in seen:
                continue
            name, place, text = located
            seen.add((name, place))
            scenes[name] += place.start is not None and text is None
            if name and text is None and scenes[name] > MAX_SCENES:
                continue
            file = updating.path_in(self._root, name)
            score = round(as_score(float(scores[at])), 4)
            shown = text and snippet(text, terms)
            yield SearchResult(file, score, *place, shown, text, Path(file))
