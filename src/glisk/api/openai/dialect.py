"""The routes, keys and errors of OpenAI's API."""

import json
from typing import Any

from glisk import json_text
from glisk.api.dialect import Call, Dialect, Json
from glisk.api.openai import endpoints
from glisk.api.openai.replies import DONE, event
from glisk.inputs.parts import MEDIA_PARTS

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
PREFIX_CHARACTERS = 4096


def api_key(call: Call) -> str:
    scheme, _, key = call.header("authorization").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def error_body(status: int, message: str) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def stream_error(status: int, message: str) -> bytes:
    return event(error_body(status, message)) + DONE


def affinity(call: Call) -> str:
    """Returns the first picture or clip, or else the opening text."""
    try:
        return json.dumps(_opening(json_text.parse(call.body, "the body")), sort_keys=True)
    except (ValueError, AttributeError, RecursionError):  # A replica will say what is wrong.
        return ""


def _opening(body: Any) -> object:
    messages = body.get("messages")
    if not isinstance(messages, list):
        return json.dumps(body.get("prompt"))[:PREFIX_CHARACTERS]
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and (media := [part[k] for k in MEDIA_PARTS if k in part]):
                return media
    users = (index for index, message in enumerate(messages) if message.get("role") == "user")
    first_user = next(users, 0)
    return json.dumps(messages[: first_user + 1], sort_keys=True)[:PREFIX_CHARACTERS]


OPENAI = Dialect(
    routes={
        ("POST", "/v1/chat/completions"): endpoints.chat_completions,
        ("POST", "/v1/completions"): endpoints.completions,
        ("POST", "/tokenize"): endpoints.tokenize,
        ("POST", "/detokenize"): endpoints.detokenize,
        ("GET", "/v1/models"): endpoints.list_models,
        ("GET", "/v1/models/{name:path}"): endpoints.show_model,
    },
    api_key=api_key,
    error_body=error_body,
    stream_error=stream_error,
    affinity=affinity,
)
