"""One HTTP request from its body to its last byte, cancelled as soon as the client hangs up."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from glisk.errors import BusyError, EngineError, GliskError, InputError, LimitError
from glisk.media.limits import require_at_most
from glisk.server.admission import Admission

log = logging.getLogger(__name__)

BODY_IDLE_SECONDS = 60
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_encode = json.JSONEncoder(separators=(",", ":")).encode


class UnknownModelError(InputError):
    """The request names a model that is not the one served."""


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def json_response(content: object, status: int = 200) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return Response(_encode(content), status, headers, "application/json")


def error_response(status: int, message: str) -> Response:
    return json_response(error_body(status, message), status)


def describe(error: Exception) -> tuple[int, str]:
    """The status and message that a client gets."""
    statuses = {
        UnknownModelError: 404,
        LimitError: 413,
        InputError: 400,
        BusyError: 429,
        EngineError: 500,
    }
    if isinstance(error, GliskError):
        return next((code for kind, code in statuses.items() if isinstance(error, kind)), 500), str(
            error
        )
    log.error("A request failed", exc_info=error)
    return 500, "internal error; the server's log has the details"


class Exchange:
    """What a handler is given. `charge` accounts for further bytes that the request holds."""

    def __init__(self, body: bytearray, charge: Callable[[int], None], send: Send) -> None:
        self.body, self.charge, self.send = body, charge, send
        self.streaming = False

    async def begin_events(self) -> None:
        self.streaming = True
        await self.send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})

    async def event(self, content: object) -> None:
        data = f"data: {_encode(content)}\n\n".encode()
        await self.send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_events(self) -> None:
        await self.send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


# Returns the reply, or None after sending events.
Handler = Callable[[Exchange], Awaitable[object | None]]


class Handled(Response):
    """A response that does the request's work as it is sent, so that it can watch the socket."""

    def __init__(self, handler: Handler, admission: Admission) -> None:
        super().__init__()
        self._handler, self._admission = handler, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = None
        try:
            with self._admission.admitted() as charge:
                if (body := await self._read(scope, receive, charge)) is None:
                    return
                exchange = Exchange(body, charge, send)
                content = await _unless_disconnected(self._handler(exchange), receive)
            response = None if content is None else json_response(content)
        except Exception as error:
            status, message = describe(error)
            if exchange and exchange.streaming:
                await exchange.event(error_body(status, message))
                return await exchange.end_events()
            response = error_response(status, message)
        if response:
            await response(scope, receive, send)

    async def _read(
        self, scope: Scope, receive: Receive, charge: Callable[[int], None]
    ) -> bytearray | None:
        limit, what = self._admission.limits.max_body_bytes, "bytes in the body (--max-body-bytes)"
        require_at_most(int(Headers(scope=scope).get("content-length", 0)), limit, what)
        body = bytearray()
        while True:
            try:
                async with asyncio.timeout(BODY_IDLE_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise InputError(f"no part of the body came for {BODY_IDLE_SECONDS} s") from None
            if message["type"] == "http.disconnect":
                return None
            part = message.get("body", b"")
            require_at_most(len(body) + len(part), limit, what)
            charge(len(part))
            body += part
            if not message.get("more_body"):
                return body


async def _unless_disconnected(work: Awaitable[object | None], receive: Receive) -> object | None:
    """Once the body is read, the next message says that the connection or the response is over."""
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    await asyncio.wait([working])
    return None if working.cancelled() else working.result()
