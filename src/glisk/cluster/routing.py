"""Chooses a replica for a request: the one that has its media or its prefix, unless it is busy."""

import hashlib
from collections.abc import Collection

from glisk.api.dialect import Dialect, HttpRequest
from glisk.utils.lru import LruCache

REMEMBERED_KEYS = 200_000
# Another replica would have to encode the picture again, so a request stays with its own until
# that has this much more than the mean load.
LOAD_FACTOR = 1.25
LOAD_SLACK = 4


def routing_key(dialect: Dialect, call: HttpRequest) -> bytes:
    """Returns a key that the later turns of the call's conversation will have too."""
    return hashlib.blake2b(dialect.affinity(call).encode(), digest_size=16).digest()


class Router:
    def __init__(self, replicas: int) -> None:
        self.loads = [0] * replicas  # Unfinished requests. The caller keeps them up to date.
        self._homes: LruCache[int] = LruCache(REMEMBERED_KEYS)

    def choose(self, key: bytes, candidates: Collection[int]) -> int:
        def rank(replica: int) -> tuple[int, bytes]:
            """Breaks ties by a hash, so that an idle cluster chooses alike after a restart."""
            return self.loads[replica], hashlib.blake2b(key + replica.to_bytes(4)).digest()

        home = self._homes.use(key)
        if home is None or home not in candidates:
            home = min(candidates, key=rank)
            self._homes.put(key, home, 1)
        mean_load = sum(self.loads[replica] for replica in candidates) / len(candidates)
        if self.loads[home] <= LOAD_FACTOR * mean_load + LOAD_SLACK:
            return home
        return min(candidates, key=rank)
