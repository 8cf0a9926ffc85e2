"""The routes, keys and errors of OpenAI's API."""

from glisk.api.dialect import DONE, Dialect, sse_event
from glisk.api.openai import audio, completions, endpoints, pooling
from glisk.utils.types import Json

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    422: "invalid_answer_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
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
        ("POST", "/tokenize"): endpoints.tokenize,
        ("POST", "/detokenize"): endpoints.detokenize,
        ("GET", "/v1/models"): endpoints.list_models,
        ("GET", "/v1/models/{name:path}"): endpoints.show_model,
    },
    error_body=error_body,
    stream_error=stream_error,
)
