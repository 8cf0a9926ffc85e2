"""The page's transcription: each segment as it comes, and then the subtitles."""

from dataclasses import asdict, dataclass, replace

from pydantic import TypeAdapter, ValidationError

from glisk.api.dialect import DONE, ServedModel, TranscribeWork, sse_event
from glisk.api.page.uploads import RecordingUpload
from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.media.blob import Blob
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.transcript import Transcript
from glisk.utils.types import Json

SUBTITLES = ("srt", "vtt")


def transcribe(model: ServedModel, body: RecordingUpload) -> TranscribeWork:
    """Goes on after any segments that the page has from an earlier attempt."""
    try:
        earlier = TypeAdapter(list[Segment]).validate_json(body.earlier)
    except ValidationError:
        raise InputError("earlier must be a list of segments") from None
    options = SpeechOptions(
        language=body.language.strip() or None,
        may_swap=model.may_swap,
        resume_at=earlier[-1].start if earlier else 0,
    )
    return TranscribeWork(Media(body.name, Blob(body.file), "audio"), options, TimedReply(earlier))


@dataclass
class TimedReply:
    """Shapes a transcript as server-sent events."""

    earlier: list[Segment]
    content_type = "text/event-stream"
    streams = True

    def chunk(self, segment: Segment) -> bytes:
        return sse_event({"segment": _json(segment)}) if self._is_new(segment) else b""

    def end(self, transcript: Transcript) -> bytes:
        segments = [*self.earlier, *filter(self._is_new, transcript.segments)]
        whole = replace(transcript, segments=segments)
        notes = [_json(gap.as_note()) for gap in whole.gaps]
        files = {suffix: whole.to(suffix) for suffix in SUBTITLES}
        return sse_event({"notes": notes, "files": files}) + DONE

    def _is_new(self, segment: Segment) -> bool:
        return not self.earlier or segment.start > self.earlier[-1].start


def _json(segment: Segment) -> Json:
    return asdict(replace(segment, tokens=[]))
