"""The routes, keys and errors of OpenAI's API, and its small endpoints."""

from functools import partial

from glisk.api.catalog import Catalog, Listing
from glisk.api.dialect import DONE, Dialect, HttpRequest, ServedModel, TokenizeWork, sse_event
from glisk.api.openai import audio, completions, pooling, protocol
from glisk.config.params import SamplingParams
from glisk.inputs.conversation import Conversation, RawPrompt
from glisk.prompt.prompt import Prompt
from glisk.runtime.request import Request
from glisk.utils.types import Json

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    422: "invalid_answer_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


def tokenize(model: ServedModel, body: protocol.TokenizeBody) -> TokenizeWork:
    """Returns the token ids of a prompt or a conversation."""
    given: Conversation | RawPrompt
    if body.prompt is None:
        turns = model.parser().turns(body.messages)
        given = Conversation(turns, body.prompt_options())
    else:
        given = RawPrompt(body.prompt, body.prompt_options(), (), body.add_special_tokens)

    reply = partial(_tokens_reply, model, body.return_token_strs)
    return TokenizeWork(Request(given, SamplingParams()), reply)


def _tokens_reply(model: ServedModel, with_strings: bool, prompt: Prompt) -> Json:
    input_processor = model.runtime.input_processor
    ids = prompt.token_ids.tolist()
    strings = list(map(input_processor.tokenizer.token_text, ids)) if with_strings else None
    return {
        "count": len(ids),
        "max_model_len": input_processor.max_length,
        "tokens": ids,
        "token_strs": strings,
    } | ({"image_sizes": prompt.image_sizes} if prompt.image_sizes else {})


def detokenize(model: ServedModel, body: protocol.DetokenizeBody) -> Json:
    """Returns the text of token ids."""
    return {"prompt": model.runtime.input_processor.detokenize(body.tokens)}


def list_models(catalog: Catalog, http: HttpRequest) -> Json:
    """Lists the served models under each of their names, and their adapters."""
    return {"object": "list", "data": [_card(catalog, *each) for each in catalog.by_name()]}


def show_model(catalog: Catalog, http: HttpRequest) -> Json:
    """Describes a served model."""
    name = http.path.removeprefix("/v1/models/")
    return _card(catalog, name, catalog.find(name))


def _card(catalog: Catalog, name: str, listing: Listing) -> Json:
    about = listing.description
    return {
        "id": name,
        "object": "model",
        "created": catalog.created,
        "owned_by": "glisk",
        "parent": listing.names[0] if name in listing.adapters else None,
        "max_model_len": about.max_length,
        "architecture": {
            "input_modalities": ["text", *about.media_kinds],
            "output_modalities": ["text" if about.writes_text else "embeddings"],
        },
        "jobs": [job.value for job in about.jobs],
        "loaded": listing.is_loaded,
    }


def error_body(status: int, message: str) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def stream_error(status: int, message: str) -> bytes:
    return sse_event(error_body(status, message)) + DONE


OPENAI = Dialect(
    routes={
        ("POST", "/v1/chat/completions"): completions.chat_completion,
        ("POST", "/v1/completions"): completions.text_completion,
        ("POST", "/v1/audio/transcriptions"): audio.transcriptions,
        ("POST", "/v1/audio/translations"): audio.translations,
        ("POST", "/v1/embeddings"): pooling.embeddings,
        **{("POST", f"{version}/score"): pooling.score for version in ("", "/v1")},
        **{("POST", f"{version}/rerank"): pooling.rerank for version in ("", "/v1", "/v2")},
        ("POST", "/tokenize"): tokenize,
        ("POST", "/detokenize"): detokenize,
        ("GET", "/v1/models"): list_models,
        ("GET", "/v1/models/{name:path}"): show_model,
    },
    error_body=error_body,
    stream_error=stream_error,
)
