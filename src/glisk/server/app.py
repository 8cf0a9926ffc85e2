"""The app of one engine: the dialects' routes, health, metrics and the chat page."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import glisk
from glisk.api.dialect import Dialect, Endpoint, ServedModel
from glisk.api.dialects import DIALECTS
from glisk.api.dispatch import Caller, Dispatcher, EncodedReply
from glisk.runtime.runtime import Runtime
from glisk.server.admission import Admission, ServerLimits
from glisk.server.exchange import Exchange, ExchangeResponse, json_response
from glisk.server.metrics import Metrics
from glisk.server.routes import dialect_app

PAGE_FOLDER = Path(__file__).parent / "page"
PAGE_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
GET_BODY_BYTES = 1 << 16


def create_app(
    runtime: Runtime,
    names: Sequence[str],
    api_keys: Sequence[str],
    limits: ServerLimits,
    dialects: Sequence[Dialect] = DIALECTS,
    replica: int = 0,
) -> FastAPI:
    """Requests may use any of `names` for the model. Replies use the first."""
    admission = Admission(limits)
    # A GET asks no work of the model, so it is answered even while the queue is full.
    unqueued = Admission(
        replace(limits, max_queued_requests=sys.maxsize, max_body_bytes=GET_BODY_BYTES)
    )
    metrics = Metrics(names[0], runtime.engine, admission, runtime.input_processor.items.budget)
    model = ServedModel(runtime, names, int(time.time()), replica, count=metrics.finished)
    dispatcher = Dispatcher(model)

    async def answer(endpoint: Endpoint, exchange: Exchange) -> Response | None:
        caller = Caller(exchange, exchange.charge, metrics.between_tokens)
        reply = await dispatcher.answer(endpoint, exchange.call, caller)
        if isinstance(reply, EncodedReply):
            return Response(reply.data, media_type=reply.content_type)
        return None if reply is None else json_response(reply)

    def respond(dialect: Dialect, endpoint: Endpoint, method: str) -> Response:
        handler = partial(answer, endpoint)
        return ExchangeResponse(handler, dialect, unqueued if method == "GET" else admission)

    app = dialect_app(dialects, api_keys, respond)

    @app.get("/health")
    async def health() -> Response:
        if stopped := runtime.stopped:
            raise HTTPException(503, str(stopped))
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_static_routes(app)
    return app


def add_static_routes(app: FastAPI) -> None:
    """Adds the routes that need neither a model nor a key."""

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": glisk.__version__})

    def add_file(route: str, path: Path) -> None:
        async def send() -> Response:
            content = path.read_bytes()
            return Response(content, headers=PAGE_HEADERS, media_type=PAGE_TYPES[path.suffix])

        app.add_api_route(route, send, methods=["GET", "HEAD"])

    add_file("/", PAGE_FOLDER / "index.html")
    for path in PAGE_FOLDER.rglob("*"):
        if path.suffix in PAGE_TYPES:
            add_file(f"/page/{path.relative_to(PAGE_FOLDER).as_posix()}", path)
