"""What a recording says, and when. Times are seconds from its start."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from glisk.tasks.output.files import atomic_output, output_lock
from glisk.tasks.output.guard import require_not_media
from glisk.tasks.speech.formats import writer


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A phrase or a sentence. Its text begins with any space that parts it from the one before.

    The last five fields are those of OpenAI's API, and describe the window that it comes from.
    """

    start: float
    end: float
    text: str
    tokens: list[int]
    words: list[Word] = field(default_factory=list)
    seek: int = 0
    temperature: float = 0
    avg_logprob: float = 0
    compression_ratio: float = 0
    no_speech_prob: float = 0


@dataclass
class Transcript:
    """A recording's text. `language` is a code like "en", or None if it is not known."""

    duration: float
    language: str | None = None
    segments: list[Segment] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words]

    def to(self, format: str) -> str:
        """Returns the content of a txt, srt, vtt or json file."""
        return writer(format)(self)

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes a file, by default in the format that its suffix names.

        It replaces an earlier file once the new one is whole, but never a recording or other media.
        """
        path = Path(path)
        content = self.to(format or path.suffix.removeprefix("."))
        require_not_media(path)
        with output_lock(path), atomic_output(path) as file:
            file.write(content.encode())
