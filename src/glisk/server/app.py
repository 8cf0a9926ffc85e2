"""The app of one engine."""

import time
from collections.abc import Sequence
from dataclasses import replace

from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from glisk.api.dialect import Dialect, Endpoint, ServedModel
from glisk.api.dialects import DIALECTS
from glisk.api.dispatch import Dispatcher, EncodedReply
from glisk.runtime.runtime import Runtime
from glisk.server.admission import Admission, Admissions, ServerLimits
from glisk.server.exchange import Exchange, json_response
from glisk.server.metrics import Metrics
from glisk.server.routes import build_app


class EngineHandler:
    """The `RequestHandler` that answers with the engine in this process."""

    def __init__(self, model: ServedModel, limits: ServerLimits) -> None:
        self._runtime = runtime = model.runtime
        self._admissions = Admissions(limits)
        budget = runtime.input_processor.items.budget
        metrics = Metrics(model.name, runtime.engine, self._admissions.queued, budget)
        self._registry = metrics.registry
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
        return self._admissions.for_method(method)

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
) -> FastAPI:
    """Returns the app that serves a model under any of `names`. Replies use the first."""
    model = ServedModel(runtime, names, int(time.time()), replica)
    return build_app(EngineHandler(model, limits), dialects, api_keys)
