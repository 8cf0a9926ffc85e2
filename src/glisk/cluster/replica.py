"""An HTTP app inside Ray Serve. The front sends it requests as Ray calls."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Message

from glisk.api.catalog import Catalog
from glisk.api.dialect import HttpRequest
from glisk.api.dialects import DIALECTS
from glisk.cluster.encoders import EncoderPool
from glisk.cluster.placement import Placement
from glisk.cluster.ranks import RayLauncher
from glisk.errors import GliskError
from glisk.loading.engine import EncoderWorkers
from glisk.runtime.runtime import Runtime
from glisk.server.admission import ServerLimits
from glisk.server.app import create_app
from glisk.server.hosting.handler import Hosting, HostingHandler
from glisk.server.routes import build_app
from glisk.server.run import SWITCH_SECONDS

HEARTBEAT_SECONDS = 2


class Replica:
    _app: ASGIApp
    _fault: str | None = None  # Raised, it would reach the user buried in Serve's own report.

    async def fault(self) -> str | None:
        """Returns why the replica could not start, if it could not."""
        return self._fault

    async def call(self, http: HttpRequest) -> AsyncIterator[list[Message]]:
        """Yields the ASGI messages. An empty list, at once and in any pause, shows it alive."""
        yield []
        async with contextlib.aclosing(call_app(self._app, http)) as batches:
            async for messages in batches:
                yield messages


class EngineReplica(Replica):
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
        try:
            self._runtime = Runtime(placement.enter(), workers, RayLauncher(placement))
            self._app = create_app(self._runtime, names, (), limits, replica=number)
        except GliskError as error:
            self._fault = placement.at_node(error)

    def check_health(self) -> None:
        """Raises if the engine has stopped, so that Serve replaces the replica."""
        if not self._fault and (stopped := self._runtime.stopped):
            raise stopped


class HostingReplica(Replica):
    """The Serve deployment that loads any of several models on request."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it.
        self, placement: Placement, hosting: Hosting, limits: ServerLimits, count: int, number: int
    ) -> None:
        placement.enter()
        self._resources = contextlib.AsyncExitStack()
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="glisk-"))
        self._handler = HostingHandler(hosting, limits, Path(folder), number, count)
        await self._resources.enter_async_context(self._handler.running())
        self._app = build_app(self._handler, DIALECTS, ())

    async def __del__(self) -> None:  # Serve awaits this too.
        await self._resources.aclose()

    async def catalog(self) -> Catalog:
        return await self._handler.catalog()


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
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    batch = [await outgoing.get()]
            except TimeoutError:
                yield []
                continue
            while not outgoing.empty():
                batch.append(outgoing.get_nowait())
            yield [message for message in batch if message]
            if batch[-1] is None:
                return
    finally:
        incoming.put_nowait({"type": "http.disconnect"})
