"""Puts one converted document on disk with its figures, unless that would lose something."""

import codecs
import contextlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from glisk.tasks.documents.figures import Figures
from glisk.tasks.documents.formats import FORMATS
from glisk.tasks.documents.page import Page, PageContent
from glisk.tasks.documents.plan import FIGURE_NAMES, OutputTarget, figures_folder
from glisk.tasks.output.files import (
    OutputRefusedError,
    make_folder,
    output_lock,
    real_path,
    write_errors,
)
from glisk.tasks.output.guard import GuardedOutput
from glisk.tasks.output.record import short_hash

log = logging.getLogger(__name__)


class WorseResultError(OutputRefusedError):
    """An output has pages that have failed this time."""


def _guarded_figure(path: Path, overwrite: bool) -> GuardedOutput:
    return GuardedOutput(path, overwrite, is_text=False, record_folder=path.parent.parent)


def _parts(page: Page) -> tuple[str, str]:
    """Returns the names by which the record knows a page's file, and the page."""
    file = str(real_path(Path(page.name)))
    return short_hash(file), short_hash(f"{file}\0{page.number}")


class DocumentOutput:
    """One target's file, which the caller has checked and locked."""

    def __init__(self, target: OutputTarget, output: GuardedOutput, overwrite: bool) -> None:
        self._target = target
        self._output = output
        self._overwrite = overwrite
        self._file: BinaryIO | None = None
        self._whole: set[str] = set()
        self._failed: set[str] = set()
        self.figures = Figures(target.figures) if target.figures else None

    @contextlib.contextmanager
    def writing(self) -> Iterator[TextIO]:
        """Yields the file for pages that come through `noting`."""
        with self._output.writing(self._whole) as self._file:
            yield cast(TextIO, codecs.getwriter("utf-8")(self._file, "backslashreplace"))
            if self._is_worse():
                raise WorseResultError(
                    f"{self._output.path} is kept, since the new result would be less complete; "
                    "delete it to get that result"
                )

    def noting(self, pages: Iterable[PageContent]) -> Iterator[PageContent]:
        """Passes pages on, notes which are whole, and stops once the output is known to stay."""
        assert self._file
        for page, content in zip(self._target.pages, pages, strict=True):
            file_part, page_part = _parts(page)
            if content.problem:
                self._failed.add(file_part if page.fault else page_part)
            else:
                self._whole |= {file_part, page_part}
            yield content
            if not page.fault:  # For that, `writing` has the better reason to give.
                self._output.compare_written(self._file)

    def _is_worse(self) -> bool:
        if not (self._failed and self._output.digest()):
            return False
        if entry := self._output.entry():
            return bool(self._failed & entry.parts) or len(self._whole) < len(entry.parts)
        # With no record, it may have the whole of a file that cannot be read now.
        assert self._file
        return any(page.fault for page in self._target.pages) and not self._is_unchanged(self._file)

    def _is_unchanged(self, file: BinaryIO) -> bool:
        file.seek(0)
        return file.read() == self._output.path.read_bytes()

    def save_figures(self) -> list[tuple[Path, OutputRefusedError]]:
        """Writes the figures, and returns those that were refused."""
        refused = []
        for path, content in self.figures or ():
            make_folder(path.parent)
            try:
                _guarded_figure(path, self._overwrite).write(content)
            except OutputRefusedError as error:
                refused.append((path, error))
        return refused

    def remove_former(self) -> None:
        """Deletes this input's output under its former name, if the new one has all of that."""
        path = self._target.former
        if path is None or not path.is_file():
            return
        former = GuardedOutput(path, overwrite=False)
        entry = former.entry()
        is_own = bool(entry and _parts(self._target.pages[0])[0] in entry.parts)
        is_covered = entry and entry.parts <= self._whole and former.is_untouched()
        is_same = former.digest() and former.digest() == self._output.digest()
        if not ((is_own and is_covered) or is_same):
            if is_own or not entry:
                log.warning("%s is no longer updated; see %s.", path, self._output.path)
            return
        with contextlib.suppress(OutputRefusedError), write_errors(path), output_lock(path):
            path.unlink()
            log.info("%s is now %s.", path, self._output.path)
            if not any(path.with_suffix(suffix).exists() for suffix in FORMATS):
                _remove_figures(figures_folder(path))

    def close(self) -> None:
        if self.figures:
            self.figures.close()


def _remove_figures(folder: Path) -> None:
    """Deletes the figures that are as Glisk wrote them, and their folder if nothing is left."""
    for path in list(folder.glob(FIGURE_NAMES)):
        if _guarded_figure(path, overwrite=False).is_untouched():
            path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()
