"""The HTTP server in front of the replicas, which routes requests and relays the replies."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from fastapi import FastAPI
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.types import Message

from glisk.api.dialect import Dialect, Endpoint, HttpRequest
from glisk.api.dialects import DIALECTS
from glisk.cluster.routing import Router, routing_key
from glisk.errors import EngineError
from glisk.server.admission import Admission, ServerLimits
from glisk.server.exchange import Exchange
from glisk.server.metrics import MergedMetrics
from glisk.server.routes import build_app

log = logging.getLogger(__name__)

# Serve holds a call until its replica is back, so silence is all that shows one to be gone.
SILENCE_SECONDS = 5
BYTES_PER_SECOND = 20e6  # A large body is given time to travel.
FAILURES = (RayError, RayServeException, TimeoutError)
MAX_ATTEMPTS = 2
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

    async def answer(self, dialect: Dialect, endpoint: Endpoint, exchange: Exchange) -> None:
        """Sends a request to a replica, and to one more if that fails before it replies."""
        if len(exchange.http.body) <= SMALL_BODY_BYTES:
            key, home = _routing(dialect, exchange.http)
        else:
            key, home = await asyncio.to_thread(_routing, dialect, exchange.http)
        for _ in range(MAX_ATTEMPTS):
            if not self.up:
                break
            choices = [number for number in self.up if number == home] or self.up
            try:
                return await self._relay_to(self._router.choose(key, choices), exchange)
            except FAILURES as error:
                if exchange.ended:
                    return
                if exchange.begun:
                    raise EngineError("the replica that was answering has died") from error
        raise EngineError("no replica could answer; those that died are being restarted")

    async def metrics(self) -> bytes:
        up = self.up
        texts = await asyncio.gather(*map(self._scrape, up))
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

    async def _scrape(self, number: int) -> str:
        http = HttpRequest("GET", "/metrics")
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
            async for messages in stream:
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
                if not await self._handles[number].fault.remote():
                    break
            await asyncio.sleep(1)
        del self._down[number]
        log.info("Replica %d is back.", number)


def _routing(dialect: Dialect, http: HttpRequest) -> tuple[bytes, int | None]:
    return routing_key(http), dialect.home_replica(http)


def create_front(
    handles: Sequence[Any],
    api_keys: Sequence[str],
    limits: ServerLimits,
    dialects: Sequence[Dialect] = DIALECTS,
) -> FastAPI:
    return build_app(ReplicaHandler(handles, limits), dialects, api_keys)
