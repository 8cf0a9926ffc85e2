"""Writes a transcript as text, subtitles or JSON."""

import html
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING

from glisk.errors import InputError

if TYPE_CHECKING:
    from glisk.tasks.speech.transcript import Segment, Transcript

JSON_VERSION = 1


def clock(seconds: float, decimal_mark: str = ".") -> str:
    """Returns a time like 01:02:03.450."""
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, whole = divmod(whole, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole:02}{decimal_mark}{milliseconds:03}"


def one_line_of(segment: "Segment") -> str:
    return " ".join(segment.text.split())


def _text(transcript: "Transcript") -> str:
    return "".join(f"{one_line_of(segment)}\n" for segment in transcript.segments)


def _srt(transcript: "Transcript") -> str:
    """Returns SubRip, which has no escapes: a zero-width space keeps text from reading as times or
    tags.
    """
    cues = []
    for number, segment in enumerate(transcript.segments, 1):
        text = one_line_of(segment).replace("-->", "--\u200b>").replace("<", "<\u200b")
        cues.append(f"{number}\n{_span(segment, ',')}\n{text}\n\n")
    return "".join(cues)


def _vtt(transcript: "Transcript") -> str:
    cues = [
        f"{_span(segment, '.')}\n{html.escape(one_line_of(segment), quote=False)}\n\n"
        for segment in transcript.segments
    ]
    return "WEBVTT\n\n" + "".join(cues)


def _span(segment: "Segment", decimal_mark: str) -> str:
    return f"{clock(segment.start, decimal_mark)} --> {clock(segment.end, decimal_mark)}"


def _json(transcript: "Transcript") -> str:
    content = {"version": JSON_VERSION, "text": transcript.text} | asdict(transcript)
    return json.dumps(content, ensure_ascii=False) + "\n"


WRITERS = {"txt": _text, "srt": _srt, "vtt": _vtt, "json": _json}


def writer(name: str) -> Callable[["Transcript"], str]:
    if name.lower() not in WRITERS:
        raise InputError(f"a transcript's format is {', '.join(WRITERS)}, not {name!r:.40}")
    return WRITERS[name.lower()]


def opening_of(transcript: "Transcript", format: str) -> str:
    """Returns what a file that is not empty starts with, whatever segments are added."""
    content = writer(format)(transcript)
    if format == "json":
        return content.partition('", "duration": ')[0]
    return content or ("1\n" if format == "srt" else "")
