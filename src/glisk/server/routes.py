"""Puts the dialects' routes into an app, behind the API keys. The Ray front shares this."""

import difflib
import functools
import hmac
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from glisk.api.dialect import Dialect, Endpoint
from glisk.server.exchange import error_response, json_response, request_of
from glisk.server.openapi import openapi

# Returns the response to an authorised call of an endpoint, with the given method.
Respond: TypeAlias = Callable[[Dialect, Endpoint, str], Response]


def dialect_app(dialects: Sequence[Dialect], api_keys: Sequence[str], respond: Respond) -> FastAPI:
    app = FastAPI(openapi_url=None)
    public = [dialect for dialect in dialects if dialect.is_public]

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        if error.status_code in (404, 405):
            return _no_such_route(public, request, error.status_code)
        return error_response(dialects[0], error.status_code, error.detail)

    description = functools.cache(lambda: openapi(public))

    @app.get("/openapi.json")
    def describe() -> Response:
        return json_response(description())

    def route(dialect: Dialect, endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            if api_keys and not _is_among(dialect.api_key(request_of(request.scope)), api_keys):
                return error_response(dialect, 401, "the API key is missing or wrong")
            return respond(dialect, endpoint, request.method)

        return handle

    for dialect in dialects:
        for (method, path), endpoint in dialect.routes.items():
            app.add_api_route(path, route(dialect, endpoint), methods=[method])
    return app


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
    """Takes the same time whichever key matches, and however much of it."""
    matches = [hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in keys]
    return any(matches)
