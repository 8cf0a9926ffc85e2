"""One engine and its HTTP app inside Ray Serve. Requests reach it as calls, from the front."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from starlette.types import Message

from glisk.cluster.encoders import EncoderTier
from glisk.cluster.start import Placement
from glisk.errors import GliskError
from glisk.runtime.runtime import Runtime
from glisk.runtime.tiering import Encoders
from glisk.server.admission import ServerLimits
from glisk.server.app import create_app
from glisk.server.run import SWITCH_SECONDS


class Replica:
    def __init__(
        self,
        placement: Placement,
        names: Sequence[str],
        limits: ServerLimits,
        workers: Sequence[Any],
    ) -> None:
        sys.setswitchinterval(SWITCH_SECONDS)
        encoders = Encoders(len(workers), partial(EncoderTier, workers)) if workers else None
        self._fault = None  # Raised here, it would reach the user buried in Serve's own report.
        try:
            self._runtime = Runtime(placement.enter(), encoders)
            self._app = create_app(self._runtime, names, (), limits)
        except GliskError as error:
            self._fault = str(error)

    async def fault(self) -> str | None:
        return self._fault

    def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        if not self._fault and (stopped := self._runtime.thread.stopped):
            raise stopped

    async def call(self, method: str, path: str, body: bytes) -> AsyncIterator[list[Message]]:
        """Yields nothing at once, to show that it is alive, and then the reply's ASGI messages."""
        yield []
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
        work = asyncio.create_task(self._app(scope, incoming.get, outgoing.put))
        work.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while True:  # Whatever has piled up travels together.
                batch = [
                    await outgoing.get(),
                    *(outgoing.get_nowait() for _ in range(outgoing.qsize())),
                ]
                yield [message for message in batch if message]
                if batch[-1] is None:
                    return
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
