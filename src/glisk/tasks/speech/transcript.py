"""A transcript with its segments and words, and how it is written as text, subtitles or JSON."""

import heapq
import html
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from glisk.config.defaults import MAX_LINE_COUNT, MAX_LINE_WIDTH
from glisk.errors import InputError
from glisk.tasks.output.files import atomic_output, output_lock
from glisk.tasks.output.guard import require_not_media
from glisk.tasks.speech.segments import Gap, Segment, Word, clock
from glisk.tasks.speech.subtitles import Cue, CueLimits, cues_of

JSON_VERSION = 1


@dataclass
class Transcript:
    """A recording's text. `language` is the code of the one that is spoken most, if it is known."""

    duration: float
    language: str | None = None
    segments: list[Segment] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    lists_words: bool = field(default=True, compare=False)  # Whether its JSON has the words' times.

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words]

    def moved(self, seconds: float) -> "Transcript":
        """Returns it as the end of a recording in which it begins so much later."""
        segments = [each.moved(seconds) for each in self.segments]
        gaps = [each.moved(seconds) for each in self.gaps]
        return replace(
            self, duration=round(self.duration + seconds, 3), segments=segments, gaps=gaps
        )

    def with_gaps(self) -> list[Segment]:
        """Returns the segments, and among them a note for each gap."""
        merged = heapq.merge(
            self.segments, map(Gap.as_note, self.gaps), key=lambda each: each.start
        )
        return list(merged)

    def to(
        self,
        format: str,
        *,
        max_line_width: int = MAX_LINE_WIDTH,
        max_line_count: int = MAX_LINE_COUNT,
    ) -> str:
        """Returns the content of a txt, srt, vtt or json file."""
        return writer(format)(self, CueLimits(max_line_width, max_line_count))

    def save(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        max_line_width: int = MAX_LINE_WIDTH,
        max_line_count: int = MAX_LINE_COUNT,
    ) -> None:
        """Writes a file, by default in the format that its suffix names.

        It replaces an earlier file once the new one is whole, but never a recording or other media.
        """
        path = Path(path)
        write = writer(format or path.suffix.removeprefix("."))
        content = write(self, CueLimits(max_line_width, max_line_count))
        require_not_media(path)
        with output_lock(path), atomic_output(path) as file:
            file.write(content.encode())


def _text(transcript: Transcript, _: CueLimits) -> str:
    return "".join(f"{segment.line}\n" for segment in transcript.with_gaps())


def _srt(transcript: Transcript, limits: CueLimits) -> str:
    """Returns SubRip, which has no escapes: a zero-width space keeps text from reading as times or
    tags.
    """
    blocks = []
    for number, cue in enumerate(cues_of(transcript.with_gaps(), limits), 1):
        text = cue.text.replace("-->", "--\u200b>").replace("<", "<\u200b")
        blocks.append(f"{number}\n{_span(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def _vtt(transcript: Transcript, limits: CueLimits) -> str:
    blocks = [
        f"{_span(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n"
        for cue in cues_of(transcript.with_gaps(), limits)
    ]
    return "WEBVTT\n\n" + "".join(blocks)


def _span(cue: Cue, decimal_mark: str) -> str:
    return f"{clock(cue.start, decimal_mark)} --> {clock(cue.end, decimal_mark)}"


def _json(transcript: Transcript, _: CueLimits) -> str:
    content = {"version": JSON_VERSION, "text": transcript.text, **asdict(transcript)}
    if not content.pop("lists_words"):
        content["segments"] = [asdict(replace(each, words=[])) for each in transcript.segments]
    return json.dumps(content, ensure_ascii=False) + "\n"


WRITERS = {"txt": _text, "srt": _srt, "vtt": _vtt, "json": _json}


def writer(name: str) -> Callable[[Transcript, CueLimits], str]:
    if name.lower() not in WRITERS:
        raise InputError(f"a transcript's format is {', '.join(WRITERS)}, not {name!r:.40}")
    return WRITERS[name.lower()]


def opening_of(transcript: Transcript, format: str, limits: CueLimits) -> str:
    """Returns what a file that is not empty starts with, whatever segments are added."""
    content = writer(format)(transcript, limits)
    if format == "json":
        return content.partition('", "duration": ')[0]
    if format != "txt" and " --> " in content:  # The last cue may have to make way for the next.
        return content.rpartition(" --> ")[0]
    return content or ("1\n" if format == "srt" else "")
