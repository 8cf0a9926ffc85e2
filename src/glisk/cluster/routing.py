"""Chooses a replica for a request: the one that has its media or its prefix, unless it is busy."""

import hashlib
import json
from collections.abc import Collection
from typing import Any

from glisk.inputs.messages import URL_PARTS
from glisk.lru import Lru

PREFIX_CHARACTERS = 4096
REMEMBERED = 200_000
# Another replica would have to encode the picture again, so a request stays with its own until
# that has this much more than the mean load.
LOAD_FACTOR, LOAD_SLACK = 1.25, 4


def _opening(request: Any) -> object:
    if not isinstance(messages := request.get("messages"), list):
        return json.dumps(request.get("prompt"))[:PREFIX_CHARACTERS]
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if isinstance(part, dict) and (media := [part[k] for k in URL_PARTS if k in part]):
                return media
    first = next((i for i, message in enumerate(messages) if message.get("role") == "user"), 0)
    return json.dumps(messages[: first + 1], sort_keys=True)[:PREFIX_CHARACTERS]


def affinity(body: bytes) -> bytes:
    """Of the first picture or clip, or else the opening text. Later turns have the same."""
    try:
        opening = json.dumps(_opening(json.loads(body)), sort_keys=True)
    except (ValueError, AttributeError, RecursionError):  # A replica will say what is wrong.
        opening = ""
    return hashlib.blake2b(opening.encode(), digest_size=16).digest()


class Router:
    def __init__(self, replicas: int) -> None:
        self.loads = [0] * replicas  # Unfinished requests. The caller keeps them up to date.
        self._homes: Lru[int] = Lru(REMEMBERED)

    def choose(self, key: bytes, candidates: Collection[int]) -> int:
        def rank(replica: int) -> tuple[int, bytes]:  # When idle, a restart makes the same choices.
            return self.loads[replica], hashlib.blake2b(key + replica.to_bytes(4)).digest()

        home, mean = self._homes.use(key), sum(self.loads[i] for i in candidates) / len(candidates)
        if home is None or home not in candidates:
            home = min(candidates, key=rank)
            self._homes.put(key, home, 1)
        return (
            home
            if self.loads[home] <= LOAD_FACTOR * mean + LOAD_SLACK
            else min(candidates, key=rank)
        )
