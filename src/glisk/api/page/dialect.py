"""The page's routes. Keys and errors are as in OpenAI's API."""

from dataclasses import replace

from glisk.api.dialect import Call, Json, ServedModel
from glisk.api.openai.dialect import OPENAI
from glisk.api.page import chat, documents, speech
from glisk.models.prompts import GENERAL


def describe(model: ServedModel, call: Call) -> Json:
    """Says what the served model can do. Its first mode is what it was made for."""
    config = model.runtime.config
    prompter = model.runtime.prompter
    kinds = prompter.media_kinds
    modes = []
    if config.source_tokens:
        modes = ["speech"]
    elif config.generates:
        modes = ["chat"]
        if "image" in kinds:
            modes.insert(1 if prompter.transcription is GENERAL else 0, "documents")
        if "audio" in kinds:
            modes.append("speech")
    return {"name": model.names[0], "modes": modes, "kinds": kinds, "context": prompter.max_length}


PAGE = replace(
    OPENAI,
    routes={
        ("GET", "/page/api/model"): describe,
        ("POST", "/page/api/answer"): chat.answer,
        ("POST", "/page/api/measure"): chat.measure,
        ("POST", "/page/api/convert"): documents.convert,
        ("POST", "/page/api/transcribe"): speech.transcribe,
    },
    bodies={},
    is_public=False,
)
