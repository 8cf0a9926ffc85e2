"""The page's routes. Keys and errors are as in OpenAI's API."""

from dataclasses import replace
from functools import partial

from glisk.api.catalog import Catalog
from glisk.api.dialect import (
    GenerateWork,
    HttpRequest,
    ServedModel,
    TokenizeWork,
)
from glisk.api.documents import chosen_pages
from glisk.api.openai.completions import chat_completion
from glisk.api.openai.dialect import OPENAI
from glisk.api.openai.protocol import ChatBody
from glisk.api.page import documents, speech
from glisk.api.page.uploads import Upload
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
from glisk.utils.types import Json

MODES = (Job.CHAT, Job.DOCUMENTS, Job.SPEECH)


def describe(catalog: Catalog, http: HttpRequest) -> Json:
    """Says what the server can do. The first mode is what its first model was made for."""
    able = [job for each in catalog.listings for job in each.description.jobs if job in MODES]
    return {
        "name": catalog.listings[0].names[0],
        "modes": [job.value for job in dict.fromkeys(able)],
        "models": {job.value: _models_for(catalog, job) for job in able},
        "loads_on_request": catalog.has_defaults,
    }


def _models_for(catalog: Catalog, job: Job) -> list[Json]:
    """Returns those that can do a job, with its default first."""
    default = catalog.default(job)
    able = [each for each in catalog.listings if job in each.description.jobs]
    return [
        {
            "name": each.names[0],
            "kinds": each.description.media_kinds,
            "context": each.description.max_length,
            "is_loaded": each.is_loaded,
        }
        for each in sorted(able, key=lambda each: each is not default)
    ]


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


PAGE = replace(
    OPENAI,
    routes={
        ("GET", "/page/api/models"): describe,
        ("POST", "/page/api/answer"): answer,
        ("POST", "/page/api/measure"): measure,
        ("POST", "/page/api/convert"): documents.convert,
        ("POST", "/page/api/transcribe"): speech.transcribe,
    },
    is_public=False,
)
