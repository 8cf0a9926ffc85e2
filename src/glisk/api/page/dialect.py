"""The page's routes. Keys and errors are as in OpenAI's API."""

from dataclasses import replace
from functools import partial

from glisk.api.catalog import Catalog
from glisk.api.dialect import (
    DONE,
    GenerateWork,
    HttpRequest,
    ServedModel,
    TokenizeWork,
    TranscribeWork,
    sse_event,
)
from glisk.api.documents import chosen_pages
from glisk.api.openai.completions import chat_completion
from glisk.api.openai.dialect import OPENAI
from glisk.api.openai.protocol import ChatBody
from glisk.api.page import documents
from glisk.api.page.uploads import RecordingUpload, Upload
from glisk.config.params import SamplingParams
from glisk.errors import error_context
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.loading.description import Job
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits, require_at_most
from glisk.prompt.prompt import Prompt
from glisk.runtime.request import Request
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.transcript import Transcript
from glisk.utils.types import Json

MODES = (Job.CHAT, Job.DOCUMENTS, Job.SPEECH)
DOWNLOADS = ("txt", "srt", "vtt")


def describe(catalog: Catalog, http: HttpRequest) -> Json:
    """Says what the server can do. The first mode is what its first model was made for."""
    able = [job for each in catalog.listings for job in each.description.jobs if job in MODES]
    chat = catalog.default(Job.CHAT) or catalog.listings[0]
    return {
        "name": chat.names[0],
        "modes": [job.value for job in dict.fromkeys(able)],
        "kinds": chat.description.media_kinds,
        "context": chat.description.max_length,
    }


def answer(model: ServedModel, body: ChatBody) -> GenerateWork:
    """Answers a chat completion's body, whose `file` parts may also have `pages`."""
    work = chat_completion(model, body)
    limits = model.runtime.settings.limits
    (request,) = work.requests
    assert isinstance(request.given, Conversation)
    model.runtime.input_processor.check_counts(request.given.media)
    for turn in request.given.turns:
        if isinstance(turn.content, list):
            turn.content = [page for part in turn.content for page in _pages(part, limits)]
    return replace(work, sends_progress=True)


def _pages(part: str | Media, limits: MediaLimits) -> list[str | Media]:
    """Returns the pages that were chosen of a document, and any other part as it is."""
    if isinstance(part, str) or not isinstance(part.source, Blob) or "pages" not in part.keys:
        return [part]
    with error_context(part.where):
        pages = chosen_pages(part.source, str(part.keys["pages"]), limits)
        require_at_most(len(pages), limits.pages, "pages")
    return [
        Media(f"{part.where}, page {number}", part.source, "image", page=frame)
        for number, frame in pages.items()
    ]


def measure(model: ServedModel, body: Upload) -> TokenizeWork:
    """Counts a document's pages, and the tokens of a prompt that has only its first."""
    blob = Blob(body.file)
    with error_context(body.name):
        pages = chosen_pages(blob, "", model.runtime.settings.limits)
    turn = Turn("user", [Media(body.name, blob, "image", page=pages[1])])

    request = Request(Conversation([turn], PromptOptions()), SamplingParams())
    return TokenizeWork(request, partial(_measure_reply, len(pages)))


def _measure_reply(pages: int, prompt: Prompt) -> Json:
    return {"pages": pages, "tokens": len(prompt)}


def transcribe(model: ServedModel, body: RecordingUpload) -> TranscribeWork:
    """Sends each segment with its time as it comes, and then the files to download."""
    options = SpeechOptions(language=body.language.strip() or None, may_swap=model.may_swap)
    return TranscribeWork(Media(body.name, Blob(body.file), "audio"), options, TimedReply())


class TimedReply:
    """Shapes a transcript as server-sent events for the page."""

    content_type = "text/event-stream"
    streams = True

    def chunk(self, segment: Segment) -> bytes:
        return sse_event({"segment": {"start": segment.start, "text": segment.text.strip()}})

    def end(self, transcript: Transcript) -> bytes:
        notes = b"".join(self.chunk(gap.as_note()) for gap in transcript.gaps)
        return (
            notes
            + sse_event({"files": {suffix: transcript.to(suffix) for suffix in DOWNLOADS}})
            + DONE
        )


PAGE = replace(
    OPENAI,
    routes={
        ("GET", "/page/api/model"): describe,
        ("POST", "/page/api/answer"): answer,
        ("POST", "/page/api/measure"): measure,
        ("POST", "/page/api/convert"): documents.convert,
        ("POST", "/page/api/transcribe"): transcribe,
    },
    is_public=False,
)
