"""The page's routes. Keys and errors are as in OpenAI's API."""

from dataclasses import replace

from glisk.api.dialect import HttpRequest, ServedModel
from glisk.api.openai.dialect import OPENAI
from glisk.api.page import chat, documents, speech
from glisk.loading.tasks import Task
from glisk.models.prompts import DEFAULT_OCR_PROMPT
from glisk.utils.types import Json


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


PAGE = replace(
    OPENAI,
    routes={
        ("GET", "/page/api/model"): describe,
        ("POST", "/page/api/answer"): chat.answer,
        ("POST", "/page/api/measure"): chat.measure,
        ("POST", "/page/api/convert"): documents.convert,
        ("POST", "/page/api/transcribe"): speech.transcribe,
    },
    is_public=False,
)
