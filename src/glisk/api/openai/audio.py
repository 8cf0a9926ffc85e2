"""OpenAI's routes for transcription and translation."""

import math
from dataclasses import asdict
from typing import ClassVar, Literal

from pydantic import Field, StrictBytes

from glisk.api import bodies
from glisk.api.dialect import HttpRequest, ServedModel, TranscribeWork, to_json
from glisk.api.forms import read_form
from glisk.api.openai.replies import DONE, sse_event
from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.media.blob import Blob
from glisk.tasks.speech.languages import NAMES
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcript import Segment, Transcript
from glisk.utils.types import Json

TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class AudioForm(bodies.Body):
    file: StrictBytes = Field(json_schema_extra={"format": "binary"})
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0
    seed: int | None = None
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default_factory=list)
    stream: bool = False

    ignored_fields: ClassVar = ("user", "stream_include_usage", "stream_continuous_usage_stats")
    neutral_values: ClassVar = {"chunking_strategy": "auto", "to_language": "en"}
    replacements: ClassVar = {
        "include": "verbose_json, whose segments have avg_logprob",
        "keywords": "prompt",
        "languages": "language",
    }

    @property
    def timestamps(self) -> str | None:
        if "word" in self.timestamp_granularities:
            return "word"
        return None if self.response_format in ("json", "text") else "segment"


def transcriptions(model: ServedModel, call: HttpRequest) -> TranscribeWork:
    """Writes down what is said in a recording."""
    return _transcribe(model, call, translate=False)


def translations(model: ServedModel, call: HttpRequest) -> TranscribeWork:
    """Writes down in English what is said in a recording."""
    return _transcribe(model, call, translate=True)


def _transcribe(model: ServedModel, call: HttpRequest, *, translate: bool) -> TranscribeWork:
    fields = {name: value for name, value in read_form(call).items() if value != ""}
    if isinstance(one := fields.get("timestamp_granularities"), str):
        fields["timestamp_granularities"] = one.split(",")
    if isinstance(fields.get("file"), str):
        raise InputError("file must be an upload, not a name or a URL")
    form = bodies.validate_body(AudioForm, fields)
    model = model.named(None if form.model == "whisper-1" else form.model)  # Many clients fix it.
    if "word" in form.timestamp_granularities and form.response_format != "verbose_json":
        raise InputError("the times of words need the response_format verbose_json")
    if form.stream and form.response_format not in ("json", "text"):
        raise InputError("a stream has only text, so its response_format must be json or text")
    options = SpeechOptions(
        language=form.language,
        prompt=form.prompt,
        translate=translate,
        timestamps=form.timestamps,
        temperature=form.temperature,
        seed=form.seed,
        adapter=model.adapter,
    )
    media = Media("file", Blob(form.file), "audio")
    return TranscribeWork(media, options, AudioReply(form.response_format, form.stream, translate))


class AudioReply:
    """A `TranscriptReply`."""

    def __init__(self, response_format: str, streams: bool, translate: bool) -> None:
        self.streams = streams
        self.content_type = TEXT_TYPES.get(response_format, "application/json")
        if streams:
            self.content_type = "text/event-stream"
        self._format = response_format
        self._translate = translate
        self._has_begun = False

    def chunk(self, segment: Segment) -> bytes:
        """The deltas add up to the text, which has no space at either end."""
        delta = segment.text if self._has_begun else segment.text.lstrip()
        self._has_begun = True
        return sse_event({"type": "transcript.text.delta", "delta": delta})

    def end(self, transcript: Transcript) -> bytes:
        if self.streams:
            return sse_event({"type": "transcript.text.done", "text": transcript.text}) + DONE
        if self._format == "text":
            return f"{transcript.text}\n".encode()
        if self._format in TEXT_TYPES:
            return transcript.to(self._format).encode()
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        details = self._details(transcript) if self._format == "verbose_json" else {}
        return to_json({"text": transcript.text, **details, "usage": usage}).encode()

    def _details(self, transcript: Transcript) -> Json:
        """OpenAI gives the language of the text, as a name."""
        code = "en" if self._translate else transcript.language
        segments: list[Json] = [
            {"id": number} | asdict(each) for number, each in enumerate(transcript.segments)
        ]
        words = [word for segment in segments for word in segment.pop("words")]
        return {
            "task": "translate" if self._translate else "transcribe",
            "language": NAMES[code].lower() if code else "unknown",
            "duration": transcript.duration,
            "segments": segments,
        } | ({"words": words} if words else {})
