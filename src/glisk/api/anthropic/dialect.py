"""The routes, keys and errors of Anthropic's API."""

import re

from glisk.api.anthropic.protocol import MessagesBody
from glisk.api.anthropic.replies import MessageReply
from glisk.api.dialect import (
    Dialect,
    GenerateWork,
    ServedModel,
    TokenizeWork,
    bearer_token,
    named_event,
)
from glisk.api.openai.completions import as_chat_request
from glisk.prompt.prompt import Prompt
from glisk.utils.types import Json

TOO_LONG = re.compile(r"(\d+) tokens, but the maximum context length is (\d+)")
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def create(model: ServedModel, body: MessagesBody) -> GenerateWork:
    """Answers a conversation, or continues its last message if that is the assistant's."""

    reply = MessageReply(model.name, body, model.runtime.input_processor.max_length)
    return GenerateWork([as_chat_request(model, body.as_chat())], reply)


def count_tokens(model: ServedModel, body: MessagesBody) -> TokenizeWork:
    """Counts the tokens of a conversation."""

    return TokenizeWork(as_chat_request(model, body.as_chat()), _count_reply)


def _count_reply(prompt: Prompt) -> Json:
    return {"input_tokens": prompt.pruned_length}


def error_body(status: int, message: str) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    if found := TOO_LONG.search(message):  # Claude Code shortens its conversation at these words.
        message = f"prompt is too long: {found[1]} tokens > {found[2]} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}


ANTHROPIC = Dialect(
    routes={("POST", "/v1/messages"): create, ("POST", "/v1/messages/count_tokens"): count_tokens},
    api_key=lambda http: http.header("x-api-key") or bearer_token(http),
    error_body=error_body,
    stream_error=lambda status, message: named_event(error_body(status, message)),
)
