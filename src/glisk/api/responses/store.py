"""The responses that are kept in memory, so that a later request can go on from one."""

import re
import secrets
import sys
from typing import NamedTuple

from glisk.api.dialect import RESPONSE_STORE_BYTES, HttpRequest, ServedModel
from glisk.api.errors import NotFoundError
from glisk.utils.types import Json

# An id begins with the number of the replica that keeps it.
REFERENCE = re.compile(rb'"previous_response_id"\s*:\s*"resp_([0-9a-f]{4})')
ITEM_ID = re.compile(rb'"id"\s*:\s*"(?:msg|rs|fc)_([0-9a-f]{4})')
ROUTE = re.compile(r"/resp_([0-9a-f]{4})")


class StoredResponse(NamedTuple):
    response: Json
    conversation: list[Json]  # Its items, up to and with the response's own.


def home_replica(http: HttpRequest) -> int | None:
    found = ROUTE.search(http.path) or REFERENCE.search(http.body)
    if not found and b'"item_reference"' in http.body:
        found = ITEM_ID.search(http.body)
    return int(found[1], 16) if found else None


def size_of(value: object) -> int:
    """Returns about how many bytes parsed JSON takes."""
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(size_of, value)) + sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return sys.getsizeof(value) + sum(map(size_of, value))
    return sys.getsizeof(value)


class ResponseStore:
    """An LRU store of responses, each of which counts with its whole conversation."""

    def __init__(self, model: ServedModel) -> None:
        self._responses = model.responses
        self._replica = model.replica

    def new_id(self) -> str:
        return f"resp_{self._replica:04x}{secrets.token_hex(16)}"

    def has_room_for(self, conversation: list[Json], echoed: Json) -> bool:
        """Returns whether a response will fit. `echoed` is what it repeats of its request."""
        return size_of((conversation, echoed)) < RESPONSE_STORE_BYTES // 2

    def put(self, response: Json, earlier: list[Json]) -> None:
        stored = StoredResponse(response, earlier + response["output"])
        self._responses.put(response["id"], stored, size_of(stored))

    def find(self, response_id: str) -> StoredResponse:
        stored: StoredResponse | None = self._responses.use(response_id)
        if stored is None:
            raise NotFoundError(
                f"the response {response_id:.80} is not kept: it was not stored, or newer ones or "
                "a restart have displaced it; send the whole conversation as input"
            )
        return stored

    def remove(self, response_id: str) -> None:
        self.find(response_id)
        self._responses.remove(response_id)

    def resolved(self, item: Json) -> Json:
        """Returns the item that a reference stands for, or else the item itself."""
        if item.get("type") != "item_reference":
            return item
        item_id = str(item.get("id"))
        _, _, rest = item_id.partition("_")
        output = self.find(f"resp_{rest.partition('_')[0]}").response["output"]
        return next((each for each in output if each["id"] == item_id), item)


def item_id(response_id: str, prefix: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"
