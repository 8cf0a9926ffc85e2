"""The HTTP server before the replicas. It checks keys and limits, routes, and relays replies."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Iterable, Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.exceptions import HTTPException
from starlette.types import Message

from glisk.api.dialect import Dialect, Endpoint, HttpRequest
from glisk.api.dialects import DIALECTS
from glisk.cluster.routing import Router, routing_key
from glisk.errors import EngineError
from glisk.server.admission import Admission, ServerLimits
from glisk.server.app import add_static_routes
from glisk.server.exchange import Exchange, ExchangeResponse
from glisk.server.routes import dialect_app

log = logging.getLogger(__name__)

# Serve holds a call until its replica is back, so silence is all that shows one to be gone.
SILENCE_SECONDS = 5
BYTES_PER_SECOND = 20e6  # A large body is given time to travel.
FAILURES = (RayError, RayServeException, TimeoutError)
MAX_ATTEMPTS = 2
SMALL_BODY_BYTES = 1 << 16  # A larger one is parsed on another thread.


class Replicas:
    """Each of `handles` is a Serve application with one replica, so that the choice is ours."""

    def __init__(self, handles: Sequence[Any]) -> None:
        self._handles = handles
        self._streams = [handle.options(stream=True) for handle in handles]
        self._router = Router(len(handles))
        self._down: dict[int, asyncio.Task[None]] = {}

    @property
    def up(self) -> list[int]:
        return [number for number in range(len(self._handles)) if number not in self._down]

    async def relay(self, dialect: Dialect, exchange: Exchange) -> None:
        """Sends a call to a replica, and to one more if that fails before it has begun to reply."""
        call = exchange.call

        def read_routing() -> tuple[bytes, int | None]:
            return routing_key(dialect, call), dialect.home(call)

        is_small = len(call.body) <= SMALL_BODY_BYTES
        key, home = read_routing() if is_small else await asyncio.to_thread(read_routing)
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
        registry = CollectorRegistry()
        registry.register(MergedMetrics(dict(zip(up, texts, strict=True))))
        return generate_latest(registry)

    async def _relay_to(self, number: int, exchange: Exchange) -> None:
        """Holds the headers back until the body begins, so that a retry stays possible."""
        held: list[Message] = []
        async with contextlib.aclosing(self._call(number, exchange.call)) as messages:
            async for message in messages:
                held.append(message)
                if message["type"] == "http.response.body":
                    while held:
                        await exchange.send(held.pop(0))

    async def _scrape(self, number: int) -> str:
        try:
            messages = [
                message async for message in self._call(number, HttpRequest("GET", "/metrics"))
            ]
        except FAILURES:
            return ""
        return b"".join(message.get("body", b"") for message in messages).decode()

    async def _call(self, number: int, call: HttpRequest) -> AsyncGenerator[Message, None]:
        stream = self._streams[number].call.remote(call)
        finished = False
        self._router.loads[number] += 1
        try:
            async with asyncio.timeout(SILENCE_SECONDS + len(call.body) / BYTES_PER_SECOND):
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


class MergedMetrics(Collector):
    """Every replica's metrics, told apart by a label."""

    def __init__(self, texts: dict[int, str]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for number, text in self._texts.items():
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    sample.labels["replica"] = str(number)
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return families.values()


def create_front(
    handles: Sequence[Any],
    api_keys: Sequence[str],
    limits: ServerLimits,
    dialects: Sequence[Dialect] = DIALECTS,
) -> FastAPI:
    replicas = Replicas(handles)
    admission = Admission(limits)

    def respond(dialect: Dialect, endpoint: Endpoint, method: str) -> Response:
        return ExchangeResponse(partial(replicas.relay, dialect), dialect, admission)

    app = dialect_app(dialects, api_keys, respond)

    @app.get("/health")
    async def health() -> Response:
        if not replicas.up:
            raise HTTPException(503, "no replica is running")
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(await replicas.metrics(), media_type=CONTENT_TYPE_LATEST)

    add_static_routes(app)
    return app
