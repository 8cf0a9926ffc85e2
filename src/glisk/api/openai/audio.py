"""OpenAI's routes for transcription and translation."""

import math
from dataclasses import asdict
from typing import ClassVar, Literal

from pydantic import Field, StrictBytes

from glisk.api import bodies
from glisk.api.dialect import DONE, HttpRequest, ServedModel, TranscribeWork, sse_event, to_json
from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.loading.description import Job
from glisk.media.blob import Blob
from glisk.tasks.speech.languages import NAMES
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.transcript import Transcript
from glisk.utils.types import Json

TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class AudioForm(bodies.FormBody):
    file: StrictBytes = Field(json_schema_extra={"format": "binary"})
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0
    seed: int | None = None
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default_factory=list)
    stream: bool = False
    hotwords: str | None = None
    top_p: float = 1

    job: ClassVar = Job.SPEECH
    # A limit on tokens could only drop speech.
    ignored_fields: ClassVar = (
        "max_completion_tokens",
        "user",
        "stream_include_usage",
        "stream_continuous_usage_stats",
    )
    neutral_values: ClassVar = {"chunking_strategy": "auto", "to_language": "en"}
    replacements: ClassVar = {
        "include": "verbose_json, whose segments have avg_logprob",
        "keywords": "prompt",
        "languages": "language",
    }

    @classmethod
    def read_fields(cls, http: HttpRequest) -> Json:
        fields = {name: value for name, value in super().read_fields(http).items() if value != ""}
        if isinstance(one := fields.get("timestamp_granularities"), str):
            fields["timestamp_granularities"] = one.split(",")
        if isinstance(fields.get("file"), str):
            raise InputError("file must be an upload, not a name or a URL")
        if fields.get("model") == "whisper-1":  # Many clients can name no other.
            del fields["model"]
        return fields

    @property
    def timestamps(self) -> str | None:
        if "word" in self.timestamp_granularities:
            return "word"
        return None if self.response_format in ("json", "text") else "segment"


def transcriptions(model: ServedModel, body: AudioForm) -> TranscribeWork:
    """Writes down what is said in a recording."""
    return _transcribe(model, body, translate=False)


def translations(model: ServedModel, body: AudioForm) -> TranscribeWork:
    """Writes down in English what is said in a recording."""
    return _transcribe(model, body, translate=True)


def _transcribe(model: ServedModel, body: AudioForm, *, translate: bool) -> TranscribeWork:
    if "word" in body.timestamp_granularities and body.response_format != "verbose_json":
        raise InputError("the times of words need the response_format verbose_json")
    if body.stream and body.response_format not in ("json", "text"):
        raise InputError("a stream has only text, so its response_format must be json or text")
    if body.top_p != 1 and body.temperature:
        raise InputError("top_p is not supported in a transcription; lower temperature instead")
    options = SpeechOptions(
        language=body.language,
        prompt=" ".join(filter(None, [body.hotwords, body.prompt])),
        translate=translate,
        timestamps=body.timestamps,
        temperature=body.temperature,
        seed=body.seed,
        adapter=model.adapter,
        may_swap=model.may_swap,
    )
    media = Media("file", Blob(body.file), "audio")
    return TranscribeWork(media, options, AudioReply(body.response_format, body.stream, options))


class AudioReply:
    """Shapes a transcript in one of OpenAI's formats, whole or as server-sent events."""

    def __init__(self, response_format: str, streams: bool, options: SpeechOptions) -> None:
        self.streams = streams
        self.content_type = TEXT_TYPES.get(response_format, "application/json")
        if streams:
            self.content_type = "text/event-stream"
        self._format = response_format
        self._translate = options.translate
        self._lists_words = options.timestamps == "word"
        self._has_begun = False

    def chunk(self, segment: Segment) -> bytes:
        """Returns a segment's delta. The deltas add up to the text, stripped at both ends."""
        delta = segment.text if self._has_begun else segment.text.lstrip()
        self._has_begun = True
        return sse_event({"type": "transcript.text.delta", "delta": delta})

    def end(self, transcript: Transcript) -> bytes:
        gaps = {"gaps": list(map(asdict, transcript.gaps))} if transcript.gaps else {}
        if self.streams:
            return (
                sse_event({"type": "transcript.text.done", "text": transcript.text, **gaps}) + DONE
            )
        if self._format == "text":
            return ("".join(each.text for each in transcript.with_gaps()).strip() + "\n").encode()
        if self._format in TEXT_TYPES:
            return transcript.to(self._format).encode()
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        details = self._details(transcript) if self._format == "verbose_json" else {}
        return to_json({"text": transcript.text, **details, **gaps, "usage": usage}).encode()

    def _details(self, transcript: Transcript) -> Json:
        """Returns the fields of verbose_json. Its language is that of the text, as a name."""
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
        } | ({"words": words} if words and self._lists_words else {})
