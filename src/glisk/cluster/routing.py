"""Chooses a replica for a request: the one that has its media or its prefix, unless it is busy."""

import hashlib
import json
from collections.abc import Collection
from typing import Any

from glisk.api.bodies import is_form
from glisk.api.dialect import HttpRequest
from glisk.inputs.parts import MEDIA_PARTS
from glisk.utils import json_text
from glisk.utils.lru import LruCache

REMEMBERED_KEYS = 200_000
# Another replica would have to encode the image again, so a request stays with its own until
# that has this much more than the mean load.
LOAD_FACTOR = 1.25
LOAD_SLACK = 4


MEDIA_KEYS = (*MEDIA_PARTS, "source", "images", "file_data", "file_url")  # In any dialect.
PREFIX_CHARACTERS = 4096


def routing_key(http: HttpRequest) -> bytes:
    """Returns a key that the later turns of the request's conversation will have too."""
    if is_form(http):  # Each has a random boundary, so uploads go to the least busy replica.
        text = http.body[:PREFIX_CHARACTERS].hex()
    else:
        try:
            text = json.dumps(_opening(json_text.parse(http.body, "the body")), sort_keys=True)
        except (ValueError, AttributeError, RecursionError):  # A replica will say what is wrong.
            text = ""
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _opening(body: Any) -> object:
    """Returns a body's first image or video, or else its opening text."""
    messages = body.get("messages") or body.get("input")
    if not isinstance(messages, list):
        return body.get("images") or json.dumps(messages or body.get("prompt"))[:PREFIX_CHARACTERS]
    for message in messages:
        content = message.get("content")
        for part in [message, *(content if isinstance(content, list) else ())]:
            if isinstance(part, dict) and (media := [part[k] for k in MEDIA_KEYS if part.get(k)]):
                return media
    users = (index for index, message in enumerate(messages) if message.get("role") == "user")
    first_user = next(users, 0)
    return json.dumps(messages[: first_user + 1], sort_keys=True)[:PREFIX_CHARACTERS]


class Router:
    """Remembers which replica each routing key went to, and sends it there again."""

    def __init__(self, replicas: int) -> None:
        self.loads = [0] * replicas  # Unfinished requests. The caller keeps them up to date.
        self._homes: LruCache[int] = LruCache(REMEMBERED_KEYS)

    def choose(self, key: bytes, candidates: Collection[int]) -> int:
        def order(replica: int) -> tuple[int, bytes]:
            """Sorts by load, then by a hash, so that an idle cluster chooses alike on a restart."""
            return self.loads[replica], hashlib.blake2b(key + replica.to_bytes(4)).digest()

        home = self._homes.use(key)
        if home is None or home not in candidates:
            home = min(candidates, key=order)
            self._homes.put(key, home, 1)
        mean_load = sum(self.loads[replica] for replica in candidates) / len(candidates)
        if self.loads[home] <= LOAD_FACTOR * mean_load + LOAD_SLACK:
            return home
        return min(candidates, key=order)
