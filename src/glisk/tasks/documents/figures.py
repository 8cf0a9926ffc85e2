"""The figures that are cut out of a document's pages."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from glisk.tasks.output.files import write_errors


class Figures:
    """Holds the figures for `folder` in a private file, until their document is in place."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with write_errors(folder):
            self._spool = tempfile.TemporaryFile(dir=folder.parent)  # noqa: SIM115
        self._spans: dict[Path, tuple[int, int]] = {}

    def add(self, name: str, figure: Image.Image) -> None:
        start = self._spool.seek(0, os.SEEK_END)
        figure.save(self._spool, "PNG")
        self._spans[self.folder / name] = start, self._spool.tell()

    def __iter__(self) -> Iterator[tuple[Path, bytes]]:
        for path, (start, end) in self._spans.items():
            self._spool.seek(start)
            yield path, self._spool.read(end - start)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A full disk has been reported already.
            self._spool.close()
