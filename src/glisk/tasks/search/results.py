"""What a search returns."""

from dataclasses import dataclass, field
from pathlib import Path

from glisk.media.times import minutes
from glisk.utils.types import Json

KEYS = ("file", "score", "page", "start", "end", "line", "snippet")


@dataclass(frozen=True)
class SearchResult:
    """A photo, a moment, a page or a passage. What does not apply to it is None."""

    file: str
    score: float
    page: int | None = None
    start: float | None = None
    end: float | None = None
    line: int | None = None  # Of a text file.
    snippet: str | None = None
    passage: str | None = field(default=None, repr=False)  # The text that the snippet is from.
    path: Path | None = field(default=None, repr=False)  # Where the file is, if that is known.

    @property
    def place(self) -> str:
        """The file's name, with where in it this is."""
        if self.start is not None and self.end is not None:
            return f"{self.file}, {minutes(self.start)} to {minutes(self.end)}"
        if self.page is not None:
            return f"{self.file}, page {self.page}"
        return self.file if self.line is None else f"{self.file}, line {self.line}"

    def as_json(self) -> Json:
        return {key: value for key in KEYS if (value := getattr(self, key)) is not None}
