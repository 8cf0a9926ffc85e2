"""One engine and its HTTP app inside Ray Serve. The front sends it requests as Ray calls."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message

from glisk.api.dialect import HttpRequest
from glisk.cluster.encoders import EncoderPool
from glisk.cluster.ranks import RayLauncher
from glisk.cluster.start import Placement
from glisk.errors import GliskError
from glisk.loading.engine import EncoderWorkers
from glisk.runtime.runtime import Runtime
from glisk.server.admission import ServerLimits
from glisk.server.app import create_app
from glisk.server.run import SWITCH_SECONDS


class Replica:
    """The Serve deployment that holds one engine."""

    def __init__(
        self,
        placement: Placement,
        names: Sequence[str],
        limits: ServerLimits,
        encoders: Sequence[Any],
        number: int,
    ) -> None:
        sys.setswitchinterval(SWITCH_SECONDS)
        workers = None
        if encoders:
            workers = EncoderWorkers(len(encoders), partial(EncoderPool, encoders))
        self._fault = None  # Raised here, it would reach the user buried in Serve's own report.
        try:
            self._runtime = Runtime(placement.enter(), workers, RayLauncher(placement))
            self._app = create_app(self._runtime, names, (), limits, replica=number)
        except GliskError as error:
            self._fault = str(error)

    async def fault(self) -> str | None:
        """Returns why the replica could not start, if it could not."""
        return self._fault

    def check_health(self) -> None:
        """Raises if the engine has stopped, so that Serve replaces the replica."""
        if not self._fault and (stopped := self._runtime.stopped):
            raise stopped

    async def call(self, http: HttpRequest) -> AsyncIterator[list[Message]]:
        """Yields an empty list at once, to show that it is alive, and then the ASGI messages."""
        yield []
        async with contextlib.aclosing(call_app(self._app, http)) as batches:
            async for messages in batches:
                yield messages


async def call_app(app: ASGIApp, http: HttpRequest) -> AsyncGenerator[list[Message], None]:
    """Yields an app's reply to a request. Messages that have piled up are yielded together."""
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": http.body})
    scope = {
        "type": "http",
        "method": http.method,
        "path": http.path,
        "query_string": http.query,
        "headers": list(http.headers),
    }
    work = asyncio.ensure_future(app(scope, incoming.get, outgoing.put))
    work.add_done_callback(lambda _: outgoing.put_nowait(None))
    try:
        while True:
            batch = [await outgoing.get()]
            while not outgoing.empty():
                batch.append(outgoing.get_nowait())
            yield [message for message in batch if message]
            if batch[-1] is None:
                return
    finally:
        incoming.put_nowait({"type": "http.disconnect"})
