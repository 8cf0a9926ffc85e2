"""What a session tells its client, as OpenAI and as vLLM spell it."""

import math
import time
import uuid
from dataclasses import dataclass, field

from glisk.api.openai.dialect import OPENAI
from glisk.media.audio import SAMPLE_RATE
from glisk.utils.types import Json

TRANSCRIPTION = "conversation.item.input_audio_transcription"


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex}"


@dataclass
class Turn:
    """The speech that gets one transcript: an utterance, or all up to the client's commit."""

    id: str = field(default_factory=lambda: new_id("item"))
    text: str = ""
    samples: int = 0
    faults: list[str] = field(default_factory=list)
    is_cleared: bool = False


def _event(kind: str, **fields: object) -> Json:
    return {"type": kind, "event_id": new_id("event"), **fields}


def created(session: Json) -> Json:
    """Returns the first event, which suits both kinds of client."""
    return _event("session.created", id=session["id"], created=int(time.time()), session=session)


class OpenAIEvents:
    def updated(self, kind: str, session: Json) -> list[Json]:
        return [_event(f"{kind}d", session=session)]

    def started(self, turn: Turn, sample: int) -> Json:
        start = 1000 * sample // SAMPLE_RATE
        return _event("input_audio_buffer.speech_started", item_id=turn.id, audio_start_ms=start)

    def stopped(self, turn: Turn, sample: int) -> Json:
        end = 1000 * sample // SAMPLE_RATE
        return _event("input_audio_buffer.speech_stopped", item_id=turn.id, audio_end_ms=end)

    def committed(self, turn: Turn, previous: Turn | None) -> list[Json]:
        before = previous and previous.id
        return [_event("input_audio_buffer.committed", item_id=turn.id, previous_item_id=before)]

    def cleared(self) -> Json:
        return _event("input_audio_buffer.cleared")

    def delta(self, turn: Turn, text: str) -> Json:
        return _event(f"{TRANSCRIPTION}.delta", item_id=turn.id, content_index=0, delta=text)

    def done(self, turn: Turn) -> list[Json]:
        """Ends a turn. One that lacks some of its text says so first."""
        place = {"item_id": turn.id, "content_index": 0}
        error = {"type": "transcription_error", "message": "; ".join(turn.faults)}
        failed = _event(f"{TRANSCRIPTION}.failed", **place, error=error)
        usage = {"type": "duration", "seconds": math.ceil(turn.samples / SAMPLE_RATE)}
        completed = _event(f"{TRANSCRIPTION}.completed", **place, transcript=turn.text, usage=usage)
        if not turn.faults:
            return [completed]
        return [failed, completed] if turn.text else [failed]

    def error(self, status: int, message: str) -> Json:
        return _event("error", **OPENAI.error_body(status, message))


class VllmEvents(OpenAIEvents):
    def updated(self, kind: str, session: Json) -> list[Json]:
        return []

    def committed(self, turn: Turn, previous: Turn | None) -> list[Json]:
        return []

    def delta(self, turn: Turn, text: str) -> Json:
        return {"type": "transcription.delta", "delta": text}

    def done(self, turn: Turn) -> list[Json]:
        errors = [self.error(500, fault) for fault in turn.faults]
        return [*errors, {"type": "transcription.done", "text": turn.text, "usage": None}]

    def error(self, status: int, message: str) -> Json:
        codes = {400: "invalid_event", 404: "model_not_found"}
        return {"type": "error", "error": message, "code": codes.get(status, "processing_error")}
