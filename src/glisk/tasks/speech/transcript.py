"""A transcript with its segments and words, and how it is written as text, subtitles or JSON."""

import html
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from glisk.errors import InputError
from glisk.tasks.output.files import atomic_output, output_lock
from glisk.tasks.output.guard import require_not_media

JSON_VERSION = 1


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


def clock(seconds: float, decimal_mark: str = ".") -> str:
    """Returns a time like 01:02:03.450."""
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, whole = divmod(whole, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole:02}{decimal_mark}{milliseconds:03}"


def one_line_of(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _text(transcript: Transcript) -> str:
    return "".join(f"{one_line_of(segment)}\n" for segment in transcript.segments)


def _srt(transcript: Transcript) -> str:
    """Returns SubRip, which has no escapes: a zero-width space keeps text from reading as times or
    tags.
    """
    cues = []
    for number, segment in enumerate(transcript.segments, 1):
        text = one_line_of(segment).replace("-->", "--\u200b>").replace("<", "<\u200b")
        cues.append(f"{number}\n{_span(segment, ',')}\n{text}\n\n")
    return "".join(cues)


def _vtt(transcript: Transcript) -> str:
    cues = [
        f"{_span(segment, '.')}\n{html.escape(one_line_of(segment), quote=False)}\n\n"
        for segment in transcript.segments
    ]
    return "WEBVTT\n\n" + "".join(cues)


def _span(segment: Segment, decimal_mark: str) -> str:
    return f"{clock(segment.start, decimal_mark)} --> {clock(segment.end, decimal_mark)}"


def _json(transcript: Transcript) -> str:
    content = {"version": JSON_VERSION, "text": transcript.text} | asdict(transcript)
    return json.dumps(content, ensure_ascii=False) + "\n"


WRITERS = {"txt": _text, "srt": _srt, "vtt": _vtt, "json": _json}


def writer(name: str) -> Callable[[Transcript], str]:
    if name.lower() not in WRITERS:
        raise InputError(f"a transcript's format is {', '.join(WRITERS)}, not {name!r:.40}")
    return WRITERS[name.lower()]


def opening_of(transcript: Transcript, format: str) -> str:
    """Returns what a file that is not empty starts with, whatever segments are added."""
    content = writer(format)(transcript)
    if format == "json":
        return content.partition('", "duration": ')[0]
    return content or ("1\n" if format == "srt" else "")
