"""The page's transcription: each segment with its times as it comes, and then the files."""

from glisk.api.dialect import DONE, ServedModel, TranscribeWork, sse_event
from glisk.api.page.uploads import Upload
from glisk.inputs.media import Media
from glisk.media.blob import Blob
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcript import Segment, Transcript

DOWNLOADS = ("txt", "srt", "vtt")


def transcribe(model: ServedModel, body: Upload) -> TranscribeWork:
    options = SpeechOptions(language=body.language.strip() or None, timestamps="segment")
    return TranscribeWork(Media(body.name, Blob(body.file), "audio"), options, TimedReply())


class TimedReply:
    """Shapes a transcript as server-sent events for the page."""

    content_type = "text/event-stream"
    streams = True

    def chunk(self, segment: Segment) -> bytes:
        return sse_event({"segment": {"start": segment.start, "text": segment.text.strip()}})

    def end(self, transcript: Transcript) -> bytes:
        return sse_event({"files": {suffix: transcript.to(suffix) for suffix in DOWNLOADS}}) + DONE
