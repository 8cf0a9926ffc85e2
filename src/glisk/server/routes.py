"""Builds the app around a `RequestHandler`: the dialects' routes, health, metrics and the page."""

import difflib
import functools
import hmac
import inspect
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI, Request, Response, WebSocket
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

import glisk
from glisk.api.bodies import FORM_TYPE, FormBody, body_type
from glisk.api.dialect import Dialect, Endpoint
from glisk.server import realtime
from glisk.server.exchange import (
    ExchangeResponse,
    RequestHandler,
    error_response,
    json_response,
    request_of,
)
from glisk.utils.types import Json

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

WRONG_KEY = "the API key is missing or wrong"

OPENAPI_RESPONSES = {
    "200": {"description": "The reply, in the shape of the API that the route belongs to."},
    "default": {"description": "An error in that API's shape, whose message names the cause."},
}


@dataclass(frozen=True, eq=False)
class Route:
    """A dialect's endpoint, behind the API keys."""

    handler: RequestHandler
    dialect: Dialect
    endpoint: Endpoint
    api_keys: Sequence[str]

    async def respond(self, request: Request) -> Response:
        key = self.dialect.api_key(request_of(request.scope))
        if self.api_keys and not _is_among(key, self.api_keys):
            return error_response(self.dialect, 401, WRONG_KEY)
        return ExchangeResponse(self.handler, self.dialect, self.endpoint, request.method)


def build_app(
    handler: RequestHandler, dialects: Sequence[Dialect], api_keys: Sequence[str]
) -> FastAPI:
    """Returns the app. Only the dialects' routes and the WebSocket need a key."""
    app = FastAPI(openapi_url=None)
    public = [dialect for dialect in dialects if dialect.is_public]

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        if error.status_code in (404, 405):
            return _no_such_route(public, request, error.status_code)
        return error_response(dialects[0], error.status_code, error.detail)

    description = functools.cache(lambda: _openapi(public))

    @app.get("/openapi.json")
    def describe() -> Response:
        return json_response(description())

    for dialect in dialects:
        for (method, path), endpoint in dialect.routes.items():
            route = Route(handler, dialect, endpoint, api_keys)
            app.add_api_route(path, route.respond, methods=[method])

    @app.websocket("/v1/realtime")
    async def listen(socket: WebSocket) -> None:
        if api_keys and not _is_among(realtime.key_of(socket), api_keys):
            await socket.send_denial_response(error_response(dialects[0], 401, WRONG_KEY))
        else:
            await realtime.serve(handler, socket)

    @app.get("/health")
    async def health() -> Response:
        if fault := handler.fault():
            raise HTTPException(503, fault)
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await handler.metrics(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": glisk.__version__})

    _add_page_file(app, "/", PAGE_FOLDER / "index.html")
    for file in PAGE_FOLDER.rglob("*"):
        if file.suffix in PAGE_TYPES:
            _add_page_file(app, f"/page/{file.relative_to(PAGE_FOLDER).as_posix()}", file)
    return app


def _add_page_file(app: FastAPI, path: str, file: Path) -> None:
    @app.api_route(path, methods=["GET", "HEAD"])
    async def send() -> Response:
        return Response(file.read_bytes(), headers=PAGE_HEADERS, media_type=PAGE_TYPES[file.suffix])


def _no_such_route(dialects: Sequence[Dialect], request: Request, status: int) -> Response:
    """Names the nearest route, in the shape of its errors if it is in the same top folder."""
    path = request.scope["path"][:200]
    owners = {route: dialect for dialect in dialects for route in dialect.routes}
    method, nearest = max(
        owners, key=lambda route: difflib.SequenceMatcher(None, path, route[1]).ratio()
    )
    message = f"there is no route {request.method} {path}; the nearest is {method} {nearest}"
    is_near = path.split("/")[:2] == nearest.split("/")[:2]
    return error_response(owners[method, nearest] if is_near else dialects[0], status, message)


def _is_among(given: str, keys: Sequence[str]) -> bool:
    """Compares a key with all of them, in a time that does not depend on how much matches."""
    matches = [hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in keys]
    return any(matches)


def _openapi(dialects: Sequence[Dialect]) -> Json:
    """Returns the description of the dialects' routes that /openapi.json serves."""
    endpoints = [endpoint for dialect in dialects for endpoint in dialect.routes.values()]
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in map(body_type, endpoints) if kind],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Json] = defaultdict(dict)
    for dialect in dialects:
        for (method, route), endpoint in dialect.routes.items():
            path = route.replace(":path}", "}")
            operation: Json = {
                "summary": inspect.getdoc(endpoint) or "",
                "responses": OPENAPI_RESPONSES,
            }
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"\{(\w+)\}", path)
            ]
            if kind := body_type(endpoint):
                content_type = FORM_TYPE if issubclass(kind, FormBody) else "application/json"
                content = {content_type: {"schema": references[kind, "validation"]}}
                operation["requestBody"] = {"required": True, "content": content}
            paths[path][method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Glisk", "version": glisk.__version__},
        "paths": paths,
        "components": {"schemas": schemas.get("$defs", {})},
    }
