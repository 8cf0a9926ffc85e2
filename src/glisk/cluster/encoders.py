"""Workers that hold only a tower, and the tier through which a replica uses them."""

import logging
import queue
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from glisk.cluster.start import Placement
from glisk.errors import GliskError, one_line
from glisk.prompt.prompt import Pixels
from glisk.runtime.identity import identity
from glisk.runtime.loading import load_tower
from glisk.tiers.tier import PixelGetter

log = logging.getLogger(__name__)

ANSWER_SECONDS = 300  # A dead worker fails at once. This is for one that hangs.
REST_SECONDS = 10  # Before a worker that failed is asked again.


class Encoder:
    """A Ray actor. It encodes one piece at a time."""

    def __init__(self, placement: Placement) -> None:
        self._fault = None
        try:
            checkpoint, self._network = load_tower(placement.enter())
            self._identity = identity(checkpoint, self._network)
        except GliskError as error:
            self._fault = str(error)

    def fault(self) -> str | None:
        return self._fault

    def encode(self, wanted: bytes, pixels: Pixels) -> bytes | str:
        """The embeddings, or why not."""
        if self._fault or wanted != self._identity:
            return self._fault or "it has other weights, kernels or precision"
        steps = self._network.encode(pixels)
        try:
            while True:
                next(steps)
        except StopIteration as done:
            return self._network.dump(done.value)


def start_encoders(placement: Placement, count: int) -> list[Any]:
    actor: Any = ray.remote(max_restarts=-1, **placement.resources)(Encoder)
    return [actor.remote(placement) for _ in range(count)]


class EncoderTier:
    """Gives each worker one of this replica's pieces at a time, so they go to whichever is free."""

    def __init__(self, workers: Sequence[Any], identity: bytes) -> None:
        self._workers, self._identity = workers, identity
        self._resting = [0.0] * len(workers)  # Until when.
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in range(len(workers)):
            self._free.put(number)

    def get(self, key: bytes, pixels: PixelGetter | None) -> bytes | None:
        if pixels is None:
            return None
        while min(self._resting) <= time.monotonic():
            number = self._free.get()
            try:
                if self._resting[number] > time.monotonic():
                    time.sleep(0.01)
                elif value := self._ask(number, pixels):
                    return value
            finally:
                self._free.put(number)
        return None

    def put(self, key: bytes, value: bytes) -> None:
        """Workers keep nothing."""

    def _ask(self, number: int, pixels: PixelGetter) -> bytes | None:
        call, rest = self._workers[number].encode.remote(self._identity, pixels()), REST_SECONDS
        try:
            answer = ray.get(call, timeout=ANSWER_SECONDS)
        except RayError as error:
            answer = one_line(error)
            rest = (
                ANSWER_SECONDS * len(self._workers) if isinstance(error, GetTimeoutError) else rest
            )
        if isinstance(answer, bytes):
            return answer
        log.warning("Encoder %d is passed over for %d s: %s", number, rest, answer)
        self._resting[number] = time.monotonic() + rest
        return None
