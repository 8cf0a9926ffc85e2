"""The HTTP server before the replicas. It checks keys and limits, routes, and relays replies."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.types import Message

from glisk.cluster.routing import Router, affinity
from glisk.errors import EngineError
from glisk.server.admission import Admission, ServerLimits
from glisk.server.app import authoriser, bare_app
from glisk.server.exchange import EVENT_HEADERS, Exchange, Handled, error_response

log = logging.getLogger(__name__)

# Serve holds a call until its replica is back, so silence is all that shows one to be gone.
SILENCE_SECONDS = 5
BYTES_PER_SECOND = 20e6  # A large body is given time to travel.
FAILURES = RayError, RayServeException, TimeoutError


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

    def _lose(self, number: int) -> None:
        async def await_return() -> None:
            while True:
                with contextlib.suppress(*FAILURES):
                    if not await self._handles[number].fault.remote():
                        break
                await asyncio.sleep(1)
            del self._down[number]
            log.info("Replica %d is back.", number)

        if number not in self._down:
            log.warning("Replica %d does not answer.", number)
            self._down[number] = asyncio.create_task(await_return())

    async def _call(
        self, number: int, method: str, path: str, body: bytes
    ) -> AsyncIterator[Message]:
        stream, finished = self._streams[number].call.remote(method, path, body), False
        self._router.loads[number] += 1
        try:
            async with asyncio.timeout(SILENCE_SECONDS + len(body) / BYTES_PER_SECOND):
                await anext(stream)
            async for messages in stream:
                for message in messages:
                    yield message
            finished = True
        except FAILURES:
            self._lose(number)
            raise
        finally:
            self._router.loads[number] -= 1
            if not finished:
                stream.cancel()

    async def relay(self, method: str, path: str, exchange: Exchange) -> None:
        """A request goes to one more replica if the first fails before any of the reply is sent."""
        body = bytes(exchange.body)
        exchange.body.clear()
        key = await asyncio.to_thread(affinity, body) if len(body) > 1 << 16 else affinity(body)
        for _ in range(2):
            if not self.up:
                break
            number, held = self._router.choose(key, self.up), list[Message]()
            try:
                calling: Any = self._call(number, method, path, body)
                async with contextlib.aclosing(calling) as messages:
                    async for message in messages:
                        held.append(message)
                        if message["type"] == "http.response.body":
                            exchange.streaming |= held[0].get("headers") == EVENT_HEADERS
                            while held:
                                await exchange.send(held.pop(0))
                return
            except FAILURES as error:
                if exchange.streaming:
                    raise EngineError("the replica that was answering has died") from error
        raise EngineError("no replica could answer; those that died are being restarted")

    async def metrics(self) -> bytes:
        async def scrape(number: int) -> tuple[int, str]:
            with contextlib.suppress(*FAILURES):
                parts = [
                    m.get("body", b"") async for m in self._call(number, "GET", "/metrics", b"")
                ]
                return number, b"".join(parts).decode()
            return number, ""

        registry = CollectorRegistry()
        registry.register(Merged(await asyncio.gather(*map(scrape, self.up))))
        return generate_latest(registry)


class Merged(Collector):
    """Every replica's metrics, told apart by a label."""

    def __init__(self, scraped: Iterable[tuple[int, str]]) -> None:
        self._scraped = scraped

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for number, text in self._scraped:
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    sample.labels["replica"] = str(number)
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        return families.values()


def create_front(handles: Sequence[Any], api_keys: Sequence[str], limits: ServerLimits) -> FastAPI:
    replicas, admission, app = Replicas(handles), Admission(limits), bare_app()

    @app.get("/health")
    async def health() -> Response:
        return Response() if replicas.up else error_response(503, "no replica is running")

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(await replicas.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def relay(request: Request) -> Response:
        method, path = request.method, request.scope["path"]
        return Handled(lambda exchange: replicas.relay(method, path, exchange), admission)

    for path in ("/", "/page/{name}", "/version"):
        app.get(path)(relay)
    guard = [Depends(authoriser(api_keys))]
    app.api_route("/{path:path}", methods=["GET", "POST"], dependencies=guard)(relay)

    return app
