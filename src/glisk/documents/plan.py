"""Decides which pages go into which output, before any is read."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from glisk.documents.formats import FORMATS, SUFFIXES
from glisk.documents.page import Page
from glisk.errors import InputError
from glisk.media import files, folders
from glisk.media.blob import Blob
from glisk.media.pages import PageRanges

log = logging.getLogger(__name__)

FIGURES = "_figures"
STORE = ".glisk-pages"


@dataclass(frozen=True)
class Target:
    """One output. Without a path it is a stream."""

    path: Path | None
    pages: Sequence[Page]

    @property
    def figures(self) -> Path | None:
        return self.path and self.path.with_name(self.path.stem + FIGURES)


@dataclass(frozen=True)
class Plan:
    format: str
    targets: Sequence[Target]
    store: Path | None

    @property
    def pages(self) -> list[Page]:
        return [page for target in self.targets for page in target.pages]


@dataclass(frozen=True)
class Source:
    path: Path
    relative: Path  # To the folder that was named, or else the file's own name.
    fault: str | None


def plan(inputs: Sequence[str], output: str | None, to: str | None, pages: str | None) -> Plan:
    """`output` is a folder if it is one already, ends in a slash, or has no suffix."""
    ranges = None if pages is None else PageRanges.parse(pages)
    if to is not None and to not in SUFFIXES:
        raise InputError(f"the format must be one of {', '.join(SUFFIXES)}, not {to!r}")
    path = None if output is None else Path(output).expanduser()
    is_folder = bool(path and (path.is_dir() or not path.suffix or str(output).endswith(os.sep)))
    sources = [source for name in inputs for source in _sources(Path(name).expanduser())]
    if not sources:
        raise InputError(f"there are no files to convert in {', '.join(inputs) or 'the inputs'}")
    documents = [_pages(source, ranges) for source in sources]
    if all(document[0].fault for document in documents):
        raise InputError(f"{documents[0][0].name}: {documents[0][0].fault}")
    if path and is_folder:
        chosen = to or "markdown"
        names = _output_names(sources, SUFFIXES[chosen][0])
        targets = [Target(path / name, own) for name, own in zip(names, documents, strict=True)]
        return Plan(chosen, targets, path / STORE)
    joined = Target(path, [page for document in documents for page in document])
    if path is None:
        return Plan(to or "markdown", [joined], None)
    if path.resolve() in (source.path.resolve() for source in sources):
        raise InputError(f"the output {path} is an input")
    if not (to or path.suffix.lower() in FORMATS):
        raise InputError(f"the output must end in {', '.join(FORMATS)}, or --to must name a format")
    store = path.with_name(f".{path.stem}{STORE}")
    return Plan(to or FORMATS[path.suffix.lower()], [joined], store)


def _sources(path: Path) -> Iterator[Source]:
    if not path.exists():
        raise InputError(f"{path} is no file or folder")
    if not path.is_dir():
        yield Source(path, Path(path.name), None)
        return
    found = sorted(folders.walk(path), key=lambda entry: folders.natural_order(entry.path))
    for file, fault in found:
        if _is_saved_figure(file):
            continue
        if fault or _may_be_a_document(file):
            yield Source(file, file.relative_to(path), fault)
        elif file.suffix.lower() not in FORMATS:
            log.warning("Skipping %s, which is no PDF or picture.", file)


def _is_saved_figure(file: Path) -> bool:
    return file.parent.name.endswith(FIGURES) and file.match("page-*-figure-*.png")


def _may_be_a_document(file: Path) -> bool:
    """Goes by the name as well as the content, so that a damaged document is reported."""
    if file.suffix.lower() in (".pdf", ".heic", ".heif", *Image.registered_extensions()):
        return True
    try:
        return files.is_still(Blob(file))
    except InputError:
        return True


def _pages(source: Source, ranges: PageRanges | None) -> list[Page]:
    name = str(source.path)
    blob = Blob(source.path)
    try:
        if source.fault:
            raise InputError(source.fault)
        if not files.is_still(blob):
            raise InputError("it is no PDF or picture" if blob.head else "the file is empty")
        frames = files.chosen_pages(blob, ranges)
    except InputError as error:
        return [Page(name, 1, blob, 0, str(error))]
    return [Page(name, number, blob, frame) for number, frame in frames.items()]


def _output_names(sources: Sequence[Source], suffix: str) -> list[Path]:
    """Names each output after its input, in full where two would be alike."""
    stems = Counter(str(source.relative.with_suffix("")).lower() for source in sources)
    used: Counter[str] = Counter()
    names = []
    for source in sources:
        name = str(source.relative.with_suffix(""))
        if stems[name.lower()] > 1:
            name = str(source.relative)
        used[name.lower()] += 1
        if used[name.lower()] > 1:
            name += f"-{used[name.lower()]}"
        names.append(Path(name + suffix))
    return names
