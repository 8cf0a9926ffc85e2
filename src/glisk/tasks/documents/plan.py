"""Decides which pages go into which output, before any is read."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from glisk.config.defaults import STDIN
from glisk.errors import InputError, TransientError
from glisk.media import files, folders
from glisk.media.blob import Blob
from glisk.media.pages import PageRanges
from glisk.tasks.documents.formats import FORMATS, SUFFIXES
from glisk.tasks.documents.page import Page
from glisk.tasks.output.files import is_folder, is_stream, require_not_input

log = logging.getLogger(__name__)

FIGURES = "_figures"
FIGURE_NAMES = "page-*-figure-*.png"
STORE = ".glisk-pages"


def figures_folder(output: Path) -> Path:
    return output.with_name(output.stem + FIGURES)


@dataclass(frozen=True, eq=False)
class OutputTarget:
    """One output. Without a path it is the caller's stream."""

    path: Path | None
    pages: Sequence[Page]
    former: Path | None = None  # Its name when the folder had other inputs.

    @property
    def figures(self) -> Path | None:
        return figures_folder(self.path) if self.path and not is_stream(self.path) else None


@dataclass(frozen=True)
class ConversionPlan:
    format: str
    targets: Sequence[OutputTarget]
    store: Path | None
    is_folder: bool = False


@dataclass(frozen=True)
class SourceFile:
    path: Path
    relative: Path  # To the folder that was named, or else the file's own name.
    fault: str | None = None
    title: str | None = None  # What the user calls it, if that is not its path.

    @property
    def label(self) -> str:
        """Its name in an output. A path from the root would tell others of the user's folders."""
        return self.title or str(self.relative if self.path.is_absolute() else self.path)


def plan(
    inputs: Sequence[str],
    output: str | None,
    to: str | None,
    pages: str | None,
    password: str | None = None,
    stdin: Path | None = None,
) -> ConversionPlan:
    """Lists the pages of each output. `stdin` is the file that the input "-" stands for."""
    ranges = None if pages is None else PageRanges.parse(pages)
    if to is not None and to not in SUFFIXES:
        raise InputError(f"the format must be one of {', '.join(SUFFIXES)}, not {to!r}")
    sources: list[SourceFile] = []
    for name in inputs:
        if stdin and name == STDIN:
            sources.append(SourceFile(stdin, Path("stdin"), title="stdin"))
        else:
            sources += _sources(Path(name).expanduser())
    if not sources:
        raise InputError(f"there are no files to convert in {', '.join(inputs) or 'the inputs'}")
    documents = [_pages(source, ranges, password) for source in sources]
    if all(document[0].fault for document in documents):
        raise InputError(f"{documents[0][0].name}: {documents[0][0].fault}")
    if output is not None and is_folder(output):
        planned = _folder_plan(Path(output).expanduser(), to or "markdown", sources, documents)
    else:
        path = None if output is None else Path(output).expanduser()
        planned = _file_plan(path, to, [page for document in documents for page in document])
    require_not_input(_existing_outputs(planned), (source.path for source in sources))
    return planned


def _folder_plan(
    folder: Path, format: str, sources: Sequence[SourceFile], documents: Sequence[list[Page]]
) -> ConversionPlan:
    suffix = SUFFIXES[format][0]
    names = _output_names(sources, suffix)
    taken = {str(name).lower() for name in names}
    targets = []
    for source, name, pages in zip(sources, names, documents, strict=True):
        possible = (f"{source.relative.with_suffix('')}{suffix}", f"{source.relative}{suffix}")
        former = next((folder / other for other in possible if other.lower() not in taken), None)
        targets.append(OutputTarget(folder / name, pages, former))
    return ConversionPlan(format, targets, folder / STORE, is_folder=True)


def _file_plan(path: Path | None, to: str | None, pages: Sequence[Page]) -> ConversionPlan:
    format = to or (path and FORMATS.get(path.suffix.lower()))
    if path is None or is_stream(path):
        return ConversionPlan(format or "markdown", [OutputTarget(path, pages)], None)
    if not format:
        raise InputError(f"the output must end in {', '.join(FORMATS)}, or --to must name a format")
    return ConversionPlan(
        format, [OutputTarget(path, pages)], path.with_name(f".{path.stem}{STORE}")
    )


def _existing_outputs(planned: ConversionPlan) -> Iterator[Path]:
    """Yields every file that the plan could replace or delete."""
    for target in planned.targets:
        yield from filter(None, [target.path, target.former])
        if target.figures:
            yield from target.figures.glob(FIGURE_NAMES)


def _sources(path: Path) -> Iterator[SourceFile]:
    if not path.exists():
        raise InputError(f"{path} is no file or folder")
    if not path.is_dir():
        yield SourceFile(path, Path(path.name))
        return
    found = sorted(folders.walk(path), key=lambda entry: folders.natural_order(entry.path))
    for file, fault in found:
        if _is_saved_figure(file):
            continue
        reason = None if fault else _reason_to_skip(file)
        if not reason:
            yield SourceFile(file, file.relative_to(path), fault)
        elif file.suffix.lower() not in FORMATS:
            log.warning("Skipping %s: %s", file, reason)


def _is_saved_figure(file: Path) -> bool:
    return file.parent.name.endswith(FIGURES) and file.match(FIGURE_NAMES)


def _reason_to_skip(file: Path) -> str | None:
    """Goes by the name as well as the content, so that a damaged document is reported."""
    if file.suffix.lower() in (".pdf", ".heic", ".heif", *Image.registered_extensions()):
        return None
    try:
        files.require_pages(Blob(file))
    except TransientError:
        return None
    except InputError as error:
        return str(error)
    return None


def _pages(source: SourceFile, ranges: PageRanges | None, password: str | None) -> list[Page]:
    name = source.title or str(source.path)
    blob = Blob(source.path, password)
    try:
        if source.fault:
            raise InputError(source.fault)
        files.require_pages(blob)
        frames = files.chosen_pages(blob, ranges)
    except InputError as error:
        return [Page(name, source.label, 1, blob, 0, str(error))]
    return [Page(name, source.label, number, blob, frame) for number, frame in frames.items()]


def _output_names(sources: Sequence[SourceFile], suffix: str) -> list[Path]:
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
