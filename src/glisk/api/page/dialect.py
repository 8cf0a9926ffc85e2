"""The page's routes. Keys and errors are as in OpenAI's API."""

from dataclasses import replace

from glisk.api.dialect import DONE, HttpRequest, ServedModel, TranscribeWork, sse_event
from glisk.api.openai.dialect import OPENAI
from glisk.api.page import chat, documents
from glisk.api.page.uploads import Upload
from glisk.inputs.media import Media
from glisk.loading.tasks import Task
from glisk.media.blob import Blob
from glisk.models.prompts import DEFAULT_OCR_PROMPT
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcript import Segment, Transcript
from glisk.utils.types import Json

DOWNLOADS = ("txt", "srt", "vtt")


def describe(model: ServedModel, http: HttpRequest) -> Json:
    """Says what the served model can do. Its first mode is what it was made for."""
    input_processor = model.runtime.input_processor
    kinds = input_processor.media_kinds
    modes = []
    if Task.GENERATE in model.runtime.tasks:
        modes = ["chat"]
        if "image" in kinds:
            modes.insert(1 if input_processor.ocr_prompt is DEFAULT_OCR_PROMPT else 0, "documents")
    if Task.TRANSCRIBE in model.runtime.tasks:
        modes.append("speech")
    return {
        "name": model.name,
        "modes": modes,
        "kinds": kinds,
        "context": input_processor.max_length,
    }


def transcribe(model: ServedModel, body: Upload) -> TranscribeWork:
    """Sends each segment with its time as it comes, and then the files to download."""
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


PAGE = replace(
    OPENAI,
    routes={
        ("GET", "/page/api/model"): describe,
        ("POST", "/page/api/answer"): chat.answer,
        ("POST", "/page/api/measure"): chat.measure,
        ("POST", "/page/api/convert"): documents.convert,
        ("POST", "/page/api/transcribe"): transcribe,
    },
    is_public=False,
)
