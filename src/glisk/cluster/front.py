"""The HTTP server in front of the replicas, which routes requests and relays the replies."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from fastapi import Response
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.types import Message

from glisk.api.bodies import body_type, call_catalog_endpoint, is_about_models
from glisk.api.catalog import Catalog, Listing
from glisk.api.dialect import Dialect, Endpoint, HttpRequest
from glisk.cluster.routing import Router, routing_key
from glisk.errors import EngineError
from glisk.server.admission import Admission, ServerLimits
from glisk.server.exchange import Exchange, json_response
from glisk.server.hosting.handler import keep_alive_of, routing_fields_of
from glisk.server.metrics import MergedMetrics

log = logging.getLogger(__name__)

# Serve holds a call until its replica is back, so silence is all that shows one to be gone.
SILENCE_SECONDS = 5
PAUSE_SECONDS = 15  # Within a reply, which has heartbeats. Ray takes longer to see a cut link.
BYTES_PER_SECOND = 20e6  # A large body is given time to travel.
FAILURES = (RayError, RayServeException, TimeoutError)
MAX_ATTEMPTS = 2
NO_REPLICA = "no replica could answer; those that died are being restarted"
SMALL_BODY_BYTES = 1 << 16  # A larger one is parsed on another thread.


class ReplicaHandler:
    """The `RequestHandler` that relays to replicas.

    Each of `handles` is a Serve application with one replica, so that Glisk chooses among them.
    """

    def __init__(self, handles: Sequence[Any], limits: ServerLimits) -> None:
        self._admission = Admission(limits)
        self._handles = handles
        self._streams = [handle.options(stream=True) for handle in handles]
        self._router = Router(len(handles))
        self._down: dict[int, asyncio.Task[None]] = {}

    @property
    def up(self) -> list[int]:
        return [number for number in range(len(self._handles)) if number not in self._down]

    def admission_for(self, method: str) -> Admission:
        return self._admission

    def fault(self) -> str | None:
        return None if self.up else "no replica is running"

    async def answer(
        self, dialect: Dialect, endpoint: Endpoint, exchange: Exchange
    ) -> Response | None:
        """Sends a request to a replica, and to one more if that fails before it replies."""
        if len(exchange.http.body) <= SMALL_BODY_BYTES:
            key, home = _routing(dialect, exchange.http)
        else:
            key, home = await asyncio.to_thread(_routing, dialect, exchange.http)
        if home is not None:  # With several models, each replica has many such numbers.
            home %= len(self._handles)
        for _ in range(MAX_ATTEMPTS):
            if not self.up:
                break
            choices = [number for number in self.up if number == home] or self.up
            try:
                await self._relay_to(self._router.choose(key, choices), exchange)
                return None
            except FAILURES as error:
                if exchange.ended:
                    return None
                if exchange.begun:
                    raise EngineError("the replica that was answering has died") from error
        raise EngineError(NO_REPLICA)

    async def metrics(self) -> bytes:
        up = self.up
        texts = await asyncio.gather(
            *(self._text_of(n, HttpRequest("GET", "/metrics")) for n in up)
        )
        labels = ({"replica": str(number)} for number in up)
        return MergedMetrics(list(zip(labels, texts, strict=True))).text()

    async def _relay_to(self, number: int, exchange: Exchange) -> None:
        """Relays a reply. Its headers wait for the body, so that a retry stays possible."""
        held: list[Message] = []
        async with contextlib.aclosing(self._call(number, exchange.http)) as messages:
            async for message in messages:
                held.append(message)
                if message["type"] == "http.response.body":
                    while held:
                        await exchange.send(held.pop(0))

    async def _text_of(self, number: int, http: HttpRequest) -> str:
        try:
            messages = [message async for message in self._call(number, http)]
        except FAILURES:
            return ""
        return b"".join(message.get("body", b"") for message in messages).decode()

    async def _call(self, number: int, http: HttpRequest) -> AsyncGenerator[Message, None]:
        stream = self._streams[number].call.remote(http)
        finished = False
        self._router.loads[number] += 1
        try:
            async with asyncio.timeout(SILENCE_SECONDS + len(http.body) / BYTES_PER_SECOND):
                await anext(stream)
            while (messages := await _next_of(stream)) is not None:
                for message in messages:
                    yield message
            finished = True
        except FAILURES:
            self._mark_down(number)
            raise
        finally:
            self._router.loads[number] -= 1
            if not finished:
                stream.cancel()

    def _mark_down(self, number: int) -> None:
        if number not in self._down:
            log.warning("Replica %d does not answer.", number)
            self._down[number] = asyncio.create_task(self._await_return(number))

    async def _await_return(self, number: int) -> None:
        while True:
            with contextlib.suppress(*FAILURES):
                async with asyncio.timeout(PAUSE_SECONDS):
                    if not await self._handles[number].fault.remote():
                        break
            await asyncio.sleep(1)
        del self._down[number]
        log.info("Replica %d is back.", number)


class HostingReplicaHandler(ReplicaHandler):
    """Relays to replicas with several models. What concerns the models themselves goes to all."""

    async def answer(
        self, dialect: Dialect, endpoint: Endpoint, exchange: Exchange
    ) -> Response | None:
        http, kind = exchange.http, body_type(endpoint)
        if is_about_models(endpoint):
            if kind and kind.downloads:
                await self._tell_all(http)
            return json_response(call_catalog_endpoint(endpoint, await self._catalog(), http))
        if kind and len(http.body) <= SMALL_BODY_BYTES:
            fields = await routing_fields_of(exchange)
            if keep_alive_of(fields) == 0 and dialect.unloaded(fields):
                await self._tell_all(http)
        return await super().answer(dialect, endpoint, exchange)

    async def _tell_all(self, http: HttpRequest) -> None:
        await asyncio.gather(*(self._text_of(number, http) for number in self.up))

    async def _catalog(self) -> Catalog:
        """Returns every replica's models. One counts as loaded if any of them has it loaded."""
        replies = await asyncio.gather(*map(self._catalog_of, self.up))
        if not (catalogs := list(filter(None, replies))):
            raise EngineError(NO_REPLICA)
        listings: dict[str, Listing] = {}
        for listing in (each for catalog in catalogs for each in catalog.listings):
            if listing.is_loaded or listing.names[0] not in listings:
                listings[listing.names[0]] = listing
        return replace(catalogs[0], listings=list(listings.values()))

    async def _catalog_of(self, number: int) -> Catalog | None:
        with contextlib.suppress(*FAILURES):
            async with asyncio.timeout(PAUSE_SECONDS):
                catalog: Catalog = await self._handles[number].catalog.remote()
                return catalog
        return None


async def _next_of(stream: AsyncIterator[list[Message]]) -> list[Message] | None:
    async with asyncio.timeout(PAUSE_SECONDS):
        return await anext(stream, None)


def _routing(dialect: Dialect, http: HttpRequest) -> tuple[bytes, int | None]:
    return routing_key(http), dialect.home_replica(http)
