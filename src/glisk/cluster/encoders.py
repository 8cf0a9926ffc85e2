"""Workers that hold only a model's encoders, and the pool through which a replica uses them."""

import logging
import queue
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from glisk.cluster.placement import Placement
from glisk.engine.offload.store import DataGetter
from glisk.errors import GliskError, one_line
from glisk.loading.identity import model_fingerprint
from glisk.loading.load import load_encoders
from glisk.models.encoder import run_to_end
from glisk.models.runner import serialize_embeddings
from glisk.prompt.prompt import PieceData

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 300  # A dead worker fails at once. This is for one that hangs.
BACKOFF_SECONDS = 10  # Before a worker that failed is asked again.


class EncoderActor:
    """A Ray actor that holds a model's encoders, and encodes one piece at a time."""

    def __init__(self, placement: Placement) -> None:
        self._fault = None
        try:
            loaded = load_encoders(placement.enter())
            self._loaded = loaded
            self._identity = model_fingerprint(loaded.checkpoint, loaded.tensors, loaded.ops)
        except GliskError as error:
            self._fault = placement.at_node(error)

    def fault(self) -> str | None:
        """Returns why the worker could not start, if it could not."""
        return self._fault

    def encode(self, wanted_identity: bytes, encoder: str, data: PieceData) -> bytes | str:
        """Returns the serialized embeddings, or the reason why it cannot make them."""
        if self._fault:
            return self._fault
        if wanted_identity != self._identity:
            return "it has other weights, kernels or precision"
        (embeddings,) = run_to_end(self._loaded.encoders[encoder].encode([data]))
        return serialize_embeddings(self._loaded.ops, embeddings)


def start_encoders(placement: Placement, count: int) -> list[Any]:
    actor: Any = ray.remote(max_restarts=-1, **placement.resources)(EncoderActor)
    return [actor.remote(placement) for _ in range(count)]


class EncoderPool:
    """The `RemoteEncoder` of a replica. Each worker gets one piece at a time, when it is free."""

    def __init__(self, workers: Sequence[Any], identity: bytes) -> None:
        self._workers = workers
        self._identity = identity
        self._skipped_until = [0.0] * len(workers)
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in range(len(workers)):
            self._free.put(number)

    def encode(self, encoder: str, data: DataGetter) -> bytes | None:
        while min(self._skipped_until) <= time.monotonic():
            number = self._free.get()
            try:
                if self._skipped_until[number] > time.monotonic():
                    time.sleep(0.01)
                elif value := self._ask(number, encoder, data()):
                    return value
            finally:
                self._free.put(number)
        return None

    def _ask(self, number: int, encoder: str, data: PieceData) -> bytes | None:
        """Returns one worker's result. A worker that fails is skipped for a while."""
        call = self._workers[number].encode.remote(self._identity, encoder, data)
        backoff_seconds = BACKOFF_SECONDS
        try:
            answer = ray.get(call, timeout=TIMEOUT_SECONDS)
        except RayError as error:
            answer = one_line(error)
            if isinstance(error, GetTimeoutError):
                backoff_seconds = TIMEOUT_SECONDS * len(self._workers)
        if isinstance(answer, bytes):
            return answer
        log.warning("Encoder %d is passed over for %d s: %s", number, backoff_seconds, answer)
        self._skipped_until[number] = time.monotonic() + backoff_seconds
        return None
