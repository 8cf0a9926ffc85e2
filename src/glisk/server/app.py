"""The app of one engine."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from glisk.api.dialect import Dialect, Endpoint, ServedModel
from glisk.api.dialects import DIALECTS
from glisk.api.dispatch import Dispatcher, EncodedReply
from glisk.runtime.runtime import Runtime
from glisk.server.admission import Admission, ServerLimits
from glisk.server.exchange import Exchange, json_response
from glisk.server.metrics import Metrics
from glisk.server.routes import build_app

GET_BODY_BYTES = 1 << 16


class EngineHandler:
    """The `RequestHandler` that answers with the engine in this process."""

    def __init__(
        self,
        runtime: Runtime,
        names: Sequence[str],
        limits: ServerLimits,
        replica: int,
        has_default_speech: bool,
    ) -> None:
        self._runtime = runtime
        self._queued = Admission(limits)
        self._unqueued = Admission(
            replace(limits, max_queued_requests=sys.maxsize, max_body_bytes=GET_BODY_BYTES)
        )
        budget = runtime.input_processor.items.budget
        metrics = Metrics(names[0], runtime.engine, self._queued, budget)
        self._registry = metrics.registry
        model = ServedModel(
            runtime, names, int(time.time()), replica, has_default_speech=has_default_speech
        )
        model = replace(model, on_finish=metrics.add, on_token_gap=metrics.add_token_gap)
        self._dispatcher = Dispatcher(model)

    async def answer(
        self, dialect: Dialect, endpoint: Endpoint, exchange: Exchange
    ) -> Response | None:
        reply = await self._dispatcher.answer(endpoint, exchange.http, exchange)
        if isinstance(reply, EncodedReply):
            return Response(reply.data, media_type=reply.content_type)
        return None if reply is None else json_response(reply)

    def admission_for(self, method: str) -> Admission:
        # A GET asks no work of the model, so it is answered even while the queue is full.
        return self._unqueued if method == "GET" else self._queued

    def fault(self) -> str | None:
        return str(self._runtime.stopped) if self._runtime.stopped else None

    async def metrics(self) -> bytes:
        return generate_latest(self._registry)


def create_app(
    runtime: Runtime,
    names: Sequence[str],
    api_keys: Sequence[str],
    limits: ServerLimits,
    dialects: Sequence[Dialect] = DIALECTS,
    replica: int = 0,
    has_default_speech: bool = False,
) -> FastAPI:
    """Returns the app that serves a model under any of `names`. Replies use the first."""
    handler = EngineHandler(runtime, names, limits, replica, has_default_speech)
    return build_app(handler, dialects, api_keys)
