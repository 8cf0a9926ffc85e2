"""The routes of the Responses API. Its keys and errors are those of OpenAI's others."""

from urllib.parse import parse_qsl

from glisk.api import bodies
from glisk.api.dialect import (
    Dialect,
    GenerateWork,
    HttpRequest,
    ServedModel,
    TokenizeWork,
    named_event,
)
from glisk.api.openai.completions import as_chat_request
from glisk.api.openai.dialect import error_body
from glisk.api.responses.protocol import ItemQuery, ResponsesBody
from glisk.api.responses.replies import ResponseReply
from glisk.api.responses.store import ResponseStore, home_replica, item_id, size_of
from glisk.prompt.prompt import Prompt
from glisk.utils.types import Json


def create(model: ServedModel, body: ResponsesBody) -> GenerateWork:
    """Answers a conversation, which may go on from an earlier response."""

    store = ResponseStore(model)
    items = _conversation(model, body)
    request = as_chat_request(model, body.as_chat(items))
    body.temperature = request.params.temperature
    body.top_p = request.params.top_p
    body.store = body.store and store.has_room_for(items, body.echoed())
    reply = ResponseReply(body, model.name, store, items if body.store else None)
    return GenerateWork([request], reply)


def count_tokens(model: ServedModel, body: ResponsesBody) -> TokenizeWork:
    """Counts the tokens of a request's input."""

    request = as_chat_request(model, body.as_chat(_conversation(model, body)))
    return TokenizeWork(request, _count_reply)


def _count_reply(prompt: Prompt) -> Json:
    return {"object": "response.input_tokens", "input_tokens": prompt.pruned_length}


def retrieve(model: ServedModel, http: HttpRequest) -> Json:
    """Returns a stored response."""
    return ResponseStore(model).find(http.path.rpartition("/")[2]).response


def input_items(model: ServedModel, http: HttpRequest) -> Json:
    """Lists the items that a stored response was made from, by default the newest first."""
    response_id = http.path.split("/")[-2]
    response, conversation = ResponseStore(model).find(response_id)
    given = conversation[: len(conversation) - len(response["output"])]
    items = [
        _as_listed(item, item_id(response_id, "in", index)) for index, item in enumerate(given)
    ]
    query = bodies.validate_body(ItemQuery, dict(parse_qsl(http.query.decode("latin-1"))))
    items = items if query.order == "asc" else items[::-1]
    start = next((index + 1 for index, item in enumerate(items) if item["id"] == query.after), 0)
    page = items[start : start + query.limit]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": start + query.limit < len(items),
    }


def _as_listed(item: Json, own_id: str) -> Json:
    listed = {"id": own_id, "type": "message"} | item
    if isinstance(text := item.get("content"), str):
        kind = "output_text" if item.get("role") == "assistant" else "input_text"
        listed["content"] = [{"type": kind, "text": text}]
    return listed


def delete(model: ServedModel, http: HttpRequest) -> Json:
    """Forgets a stored response."""
    response_id = http.path.rpartition("/")[2]
    ResponseStore(model).remove(response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def _conversation(model: ServedModel, body: ResponsesBody) -> list[Json]:
    """Returns all the items. Those from the store are charged as if the body had brought them."""
    store = ResponseStore(model)
    previous = body.previous_response_id
    items = list(store.find(previous).conversation) if previous else []
    model.charge(size_of(items))
    for given in body.items:
        item = store.resolved(given)
        if item is not given:
            model.charge(size_of(item))
        items.append(item)
    return items


def stream_error(status: int, message: str) -> bytes:
    """Returns an error event. It has an `error`, since only then does the openai package raise."""
    fields = {"type": "error", "code": str(status), "message": message, "param": None}
    return named_event(fields | error_body(status, message))


RESPONSES = Dialect(
    routes={
        ("POST", "/v1/responses"): create,
        ("POST", "/v1/responses/input_tokens"): count_tokens,
        ("GET", "/v1/responses/{id}"): retrieve,
        ("GET", "/v1/responses/{id}/input_items"): input_items,
        ("DELETE", "/v1/responses/{id}"): delete,
    },
    error_body=error_body,
    stream_error=stream_error,
    home_replica=home_replica,
)
