"""The routes of the Responses API. Its keys and errors are those of OpenAI's others."""

from glisk.api import bodies
from glisk.api.affinity import affinity
from glisk.api.dialect import (
    Call,
    Dialect,
    Generate,
    Json,
    ServedModel,
    Tokenize,
    bearer_token,
    named_event,
)
from glisk.api.openai.completions import as_chat_request
from glisk.api.openai.dialect import error_body
from glisk.api.responses.protocol import ResponsesBody
from glisk.api.responses.replies import ResponseReply
from glisk.api.responses.store import Store, home


def create(model: ServedModel, call: Call) -> Generate:
    """Answers a conversation, which may go on from an earlier response."""
    model, body = bodies.read(model, call, ResponsesBody)
    store = Store(model)
    items = _conversation(body, store)
    request = as_chat_request(model, body.as_chat(items))
    body.store = body.store and store.can_keep(items)
    earlier = items if body.store else None

    def keep(response: Json) -> None:
        if earlier is not None:
            store.keep(response, earlier)

    return Generate([request], ResponseReply(body, store.new_id(), model.names[0], keep))


def count_tokens(model: ServedModel, call: Call) -> Tokenize:
    """Counts the tokens of a request's input."""
    model, body = bodies.read(model, call, ResponsesBody)
    request = as_chat_request(model, body.as_chat(_conversation(body, Store(model))))
    return Tokenize(
        request,
        lambda prompt: {"object": "response.input_tokens", "input_tokens": prompt.pruned_length},
    )


def retrieve(model: ServedModel, call: Call) -> Json:
    """Returns a stored response."""
    return Store(model).find(call.path.rpartition("/")[2]).response


def delete(model: ServedModel, call: Call) -> Json:
    """Forgets a stored response."""
    response_id = call.path.rpartition("/")[2]
    Store(model).remove(response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def _conversation(body: ResponsesBody, store: Store) -> list[Json]:
    previous = body.previous_response_id
    earlier = store.find(previous).conversation if previous else []
    return earlier + list(map(store.resolved, body.items))


def stream_error(status: int, message: str) -> bytes:
    """The openai package raises for an event that has an `error`."""
    fields = {"type": "error", "code": str(status), "message": message, "param": None}
    return named_event(fields | error_body(status, message))


RESPONSES = Dialect(
    routes={
        ("POST", "/v1/responses"): create,
        ("POST", "/v1/responses/input_tokens"): count_tokens,
        ("GET", "/v1/responses/{id}"): retrieve,
        ("DELETE", "/v1/responses/{id}"): delete,
    },
    api_key=bearer_token,
    error_body=error_body,
    stream_error=stream_error,
    affinity=affinity,
    home=home,
    bodies={create: ResponsesBody, count_tokens: ResponsesBody},
)
