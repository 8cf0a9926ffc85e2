"""Lists a batch's tasks from a folder, a pattern or a manifest, without holding them all."""

import glob
import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from glisk.batch.intervals import Intervals
from glisk.batch.manifest import read_manifest
from glisk.batch.task import BatchEntry, BatchTask, Row
from glisk.errors import InputError, TransientError
from glisk.inputs.media import Media
from glisk.inputs.messages import MessageParser
from glisk.media import files, folders
from glisk.media.blob import Blob
from glisk.media.pages import PageRanges
from glisk.media.text import has_text_suffix

MANIFESTS = {".csv", ".tsv", ".jsonl", ".ndjson", ".json"}


@dataclass(frozen=True)
class BatchSource:
    """A batch's input, which can be iterated more than once. `skipped` are its own files."""

    name: str
    parser: MessageParser
    per_page: bool
    skipped: Collection[Path]
    label: str | None = None  # The `file` of every row, if the input is a lone file.
    encoding: str | None = None  # Of a manifest. By default it is detected.
    pages: PageRanges | None = None  # With `per_page`.
    limit: int | None = None  # Of files.
    keys: Mapping[str, object] = field(default_factory=dict)  # For each file's message part.
    intervals: Intervals | None = None

    @property
    def is_manifest(self) -> bool:
        return Path(self.name).suffix.lower() in MANIFESTS and Path(self.name).is_file()

    @property
    def is_relative_pattern(self) -> bool:
        """Whether it matches other files from another working folder."""
        return not (Path(self.name).exists() or Path(self.name).expanduser().is_absolute())

    @property
    def has_only_texts(self) -> bool:
        return all(has_text_suffix(task.labels.get("file", "")) for task in self._whole_files())

    @property
    def may_have_clips(self) -> bool:
        return any(_may_be_clip(task.work) for task in self._whole_files())

    def __iter__(self) -> Iterator[BatchEntry]:
        for task in islice(self._whole_files(), self.limit):
            if self.label:
                task = replace(task, labels={"file": self.label})
            source = task.work.source if isinstance(task.work, Media) else None
            blob = source if isinstance(source, Blob) else None
            yield BatchEntry(task.labels, blob, self._parts(task))

    def paths(self) -> Iterator[Path]:
        """Yields the manifest, if there is one, and every file that is named or found."""
        if not self.is_manifest:
            folder = Path(self.name) if Path(self.name).is_dir() else Path()
            yield from (folder / task.labels["file"] for task in self._whole_files())
            return
        yield Path(self.name)
        for row in read_manifest(Path(self.name), self.encoding):
            if "file" in row:
                yield Path(_located(row["file"], Path(self.name).parent))

    def _parts(self, whole: BatchTask) -> Iterator[BatchTask]:
        """Yields a task for each of a file's rows."""
        if not isinstance(whole.work, Media) or has_text_suffix(whole.labels["file"]):
            yield whole
            return
        media = replace(whole.work, keys={**whole.work.keys, **self.keys})
        task = BatchTask(whole.labels, media)
        for part in self.intervals.tasks(task, media) if self.intervals else [task]:
            if self.per_page and part is task:
                yield from _pages(task, media, self.pages)
            else:
                yield part

    def _whole_files(self) -> Iterator[BatchTask]:
        path = Path(self.name)
        if self.is_manifest:
            for row in read_manifest(path, self.encoding):
                yield self._listed(row, path.parent)
        elif path.is_dir():
            yield from self._found(path, path)
        elif path.exists():
            yield from self._found(path)
        elif matches := sorted(glob.iglob(str(path.expanduser()), recursive=True)):  # noqa: PTH207
            for match in map(Path, matches):
                wild = set(match.parts) - set(path.expanduser().parts)
                if not match.is_dir() and not any(map(folders.is_hidden, wild)):
                    yield from self._found(match)
        else:
            raise InputError(f"{self.name} is no file or folder, and matches none")

    def _found(self, path: Path, folder: Path | None = None) -> Iterator[BatchTask]:
        """Yields a file, or all that is under a folder. Labels are relative to `folder`."""
        for file, fault in folders.walk(path, self.skipped):
            labels = {"file": str(file.relative_to(folder) if folder else file)}
            work = TransientError(fault) if fault else Media("the file", Blob(file))
            yield BatchTask(labels, work)

    def _listed(self, row: Row, folder: Path) -> BatchTask:
        if request := row.pop("request", None):
            # The id is a hash of the content, so that a changed request is noticed on resuming.
            digest = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
            return BatchTask({"id": f"batch_req_{digest[:24]}"} | row, request)
        labels = {name: value for name, value in row.items() if value not in ("", None)}
        try:
            media = self.parser.local(_located(row["file"], folder), "the file")
        except InputError as error:
            return BatchTask(labels, error)
        return BatchTask(labels, replace(media, where="the file"))


def _may_be_clip(work: Media | Row | InputError) -> bool:
    if isinstance(work, Media) and isinstance(work.source, Blob):
        return files.is_clip(work.source)
    return not isinstance(work, InputError)


def lone_file_label(name: str) -> str | None:
    """Returns the label of an input that is one file, and neither a manifest nor a folder."""
    path = Path(name)
    return str(path) if path.suffix.lower() not in MANIFESTS and path.is_file() else None


def _located(listed: str, folder: Path) -> Path | str:
    """Returns a manifest's file, from its folder or else the working one. A URL stays as it is."""
    name = os.path.expanduser(listed)  # noqa: PTH111  Path's raises for an unknown user.
    spellings = (Path(name), Path(name.replace("\\", "/")))
    candidates = [place for path in spellings for place in (folder / path, path)]
    return next(filter(os.path.exists, candidates), listed)


def _pages(task: BatchTask, media: Media, ranges: PageRanges | None) -> Iterator[BatchTask]:
    try:
        if not isinstance(media.source, Blob) or files.kind_of(media.source) != "image":
            yield task
            return
        pages = files.chosen_pages(media.source, ranges)
    except InputError as error:
        yield BatchTask(task.labels, error)
        return
    for number, page in pages.items():
        yield BatchTask(task.labels | {"page": number}, replace(media, page=page))
