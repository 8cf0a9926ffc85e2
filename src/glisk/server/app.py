"""The routes."""

import hmac
import time
from collections.abc import Awaitable, Callable, Sequence
from importlib import resources

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import glisk
from glisk.runtime.runtime import Runtime
from glisk.server.admission import Admission, ServerLimits
from glisk.server.exchange import Handled, Handler, error_response, json_response
from glisk.server.handlers import Handlers
from glisk.server.metrics import Metrics

PAGE_FILES = {
    "index.html": "text/html",
    "style.css": "text/css",
    "api.js": "text/javascript",
    "chat.js": "text/javascript",
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def authoriser(api_keys: Sequence[str]) -> Callable[[Request], Awaitable[None]]:
    async def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in api_keys]
        if api_keys and not (scheme.lower() == "bearer" and any(matches)):
            raise HTTPException(401, "the API key is missing or wrong")

    return authorise


def bare_app() -> FastAPI:
    """No routes yet, and refusals in OpenAI's form."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail)

    return app


def create_app(
    runtime: Runtime, names: Sequence[str], api_keys: Sequence[str], limits: ServerLimits
) -> FastAPI:
    """Requests may use any of `names` for the model. Replies use the first."""
    admission, started = Admission(limits), int(time.time())
    metrics = Metrics(names[0], runtime.thread.engine, admission)
    handlers = Handlers(runtime, names, metrics)

    app = bare_app()
    guarded = APIRouter(dependencies=[Depends(authoriser(api_keys))])

    def post(path: str, handler: Handler) -> None:
        @guarded.post(path)
        async def route() -> Response:
            return Handled(handler, admission)

    post("/v1/chat/completions", handlers.chat)
    post("/v1/completions", handlers.text)
    post("/tokenize", handlers.tokenize)
    post("/detokenize", handlers.detokenize)

    def card(name: str) -> dict[str, object]:
        kinds = [
            kind
            for kind in runtime.prompter.processor.placeholders
            if runtime.settings.item_limit(kind)
        ]
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "glisk",
            "max_model_len": runtime.prompter.max_length,
            "architecture": {"input_modalities": ["text", *kinds], "output_modalities": ["text"]},
        }

    @guarded.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in names]})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in names:
            raise HTTPException(404, f"that model is not served; {names[0]} is")
        return json_response(card(name))

    @app.get("/health")
    async def health() -> Response:
        stopped = runtime.thread.stopped
        return error_response(503, str(stopped)) if stopped else Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": glisk.__version__})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    @app.get("/page/{name}")
    async def page(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in PAGE_FILES:
            raise HTTPException(404)
        content = (resources.files(__package__) / "page" / name).read_bytes()
        return Response(content, headers=PAGE_HEADERS, media_type=PAGE_FILES[name])

    app.include_router(guarded)
    return app
