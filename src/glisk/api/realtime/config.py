"""A session's settings, from OpenAI's present and former shapes of them."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from glisk.config.options import field_path
from glisk.errors import InputError
from glisk.media.audio import SAMPLE_RATE
from glisk.utils.types import Json

Parsed = TypeVar("Parsed", bound=BaseModel)

CODECS = {"audio/pcm": "pcm_s16le", "audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
FORMER_TYPES = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
FORMER_FIELDS = {
    "input_audio_format": "format",
    "input_audio_transcription": "transcription",
    "turn_detection": "turn_detection",
}
OPENAI_RATE, PHONE_RATE = 24_000, 8_000
STOCK_NAMES = ("whisper-1", "gpt-")  # Clients of OpenAI's may be able to name no other.


class Format(BaseModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = Field(default=OPENAI_RATE, ge=8_000, le=192_000)


class Transcription(BaseModel):
    model: str | None = Field(default=None, max_length=1024)
    language: str | None = Field(default=None, max_length=64)
    prompt: str | None = Field(default=None, max_length=1 << 16)


class TurnDetection(BaseModel):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    silence_duration_ms: int = Field(default=500, ge=100, le=10_000)


class AudioInput(BaseModel):
    """Other fields, such as that for noise reduction, have no effect."""

    format: Format = Format()
    transcription: Transcription | None = Transcription()
    turn_detection: TurnDetection | None = TurnDetection()

    @property
    def rate(self) -> int:
        return self.format.rate if self.format.type == "audio/pcm" else PHONE_RATE

    @property
    def end_pause(self) -> int:
        return (self.turn_detection or TurnDetection()).silence_duration_ms * SAMPLE_RATE // 1000

    @property
    def request(self) -> Json:
        """The fields of each utterance's body."""
        fields = (self.transcription or Transcription()).model_dump(exclude_none=True)
        if fields.get("model", "").startswith(STOCK_NAMES):
            del fields["model"]
        return fields

    def updated(self, session: object) -> "AudioInput":
        """Returns these settings, changed by the `session` of one of OpenAI's updates."""
        given = _parsed(SessionUpdate, session, "session")
        former = given.model_extra or {}
        changes = {new: former[old] for old, new in FORMER_FIELDS.items() if old in former}
        if isinstance(name := changes.get("format"), str):
            changes["format"] = {"type": FORMER_TYPES.get(name, name)}
        fields = self.model_dump()
        for name, value in (changes | given.audio.get("input", {})).items():
            is_partial = isinstance(value, dict) and isinstance(fields.get(name), dict)
            fields[name] = fields[name] | value if is_partial else value
        return _parsed(AudioInput, fields, "session.audio.input")

    @staticmethod
    def of_model(model: object) -> "AudioInput":
        return _parsed(AudioInput, {"transcription": {"model": model}}, "session.audio.input")

    @staticmethod
    def of_vllm(model: object) -> "AudioInput":
        own = {"format": Format(rate=SAMPLE_RATE), "turn_detection": None}
        return AudioInput.of_model(model).model_copy(update=own)


class SessionUpdate(BaseModel, extra="allow"):
    audio: dict[str, dict[str, Any]] = {}


def _parsed(kind: type[Parsed], data: object, where: str) -> Parsed:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        raise InputError(f"{field_path((where, *first['loc']))}: {first['msg']}") from None
