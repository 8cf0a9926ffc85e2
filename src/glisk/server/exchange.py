"""One HTTP request from its body to its last byte, cancelled as soon as the client hangs up."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Protocol

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from glisk.api.dialect import Charge, Dialect, Endpoint, HttpRequest, to_json
from glisk.api.errors import ShutdownError, SlowClientError, describe_error
from glisk.errors import drop_tracebacks
from glisk.media.limits import require_at_most
from glisk.server.admission import Admission
from glisk.server.connection import PACE_BYTES, PACE_SECONDS

STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
STATUS_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}


def json_response(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, STATUS_HEADERS.get(status), "application/json")


def error_response(dialect: Dialect, status: int, message: str) -> Response:
    return json_response(dialect.error_body(status, message), status)


def request_of(scope: Scope) -> HttpRequest:
    """Returns the request in an ASGI scope. Its body has yet to be read."""
    return HttpRequest(scope["method"], scope["path"], scope["query_string"], scope["headers"])


class Exchange:
    """A request, and the way back to its client. `charge` counts further bytes that it holds."""

    def __init__(self, http: HttpRequest, charge: Charge, send: Send) -> None:
        self.http = http
        self.charge = charge
        self.begun = False  # Some of the response has been sent.
        self.ended = False
        self._send = send

    async def send(self, message: Message) -> None:
        self.begun = True
        self.ended = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    async def begin_stream(self, content_type: str) -> None:
        headers = [(b"content-type", content_type.encode()), *STREAM_HEADERS]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})

    async def stream(self, data: bytes, *, last: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": data, "more_body": not last})


class RequestHandler(Protocol):
    """What stands behind the routes: one engine, or the replicas on Ray."""

    async def answer(
        self, dialect: Dialect, endpoint: Endpoint, exchange: Exchange
    ) -> Response | None:
        """Returns the response, or None after sending one through the exchange."""

    def admission_for(self, method: str) -> Admission:
        """Returns the queue in which requests of an HTTP method count."""

    def fault(self) -> str | None:
        """Returns why no request can be answered now, or None if they can."""

    async def metrics(self) -> bytes:
        """Returns the metrics in Prometheus's text format."""


class ExchangeResponse(Response):
    """A response that does the request's work as it is sent, so that it can watch the socket."""

    def __init__(
        self, handler: RequestHandler, dialect: Dialect, endpoint: Endpoint, method: str
    ) -> None:
        super().__init__()
        self._handler = handler
        self._dialect = dialect
        self._endpoint = endpoint
        self._admission = handler.admission_for(method)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A last message may still be waiting for a client that does not read when the loop ends.
        with contextlib.suppress(asyncio.CancelledError):
            await self._respond(scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = None
        try:
            self._admission.require_slot()
            with self._admission.account() as charge:
                exchange = Exchange(request_of(scope), charge, send)
                if not await self._read_body(exchange, receive):
                    return
                with self._admission.slot():
                    work = self._handler.answer(self._dialect, self._endpoint, exchange)
                    response = await _unless_disconnected(work, receive)
        except (Exception, asyncio.CancelledError) as error:
            shutdown = ShutdownError("the server is shutting down")  # Nothing else cancels this.
            status, message = describe_error(error if isinstance(error, Exception) else shutdown)
            drop_tracebacks(error)
            if exchange and exchange.begun:
                await exchange.stream(self._dialect.stream_error(status, message), last=True)
                return
            response = error_response(self._dialect, status, message)
        if response:
            await response(scope, receive, send)

    async def _read_body(self, exchange: Exchange, receive: Receive) -> bool:
        """Fills the request's body. Returns False if the client hangs up first."""
        body = exchange.http.body
        limit = self._admission.limits.max_body_bytes
        what = "bytes in the body (--max-body-bytes)"
        require_at_most(int(exchange.http.header("content-length") or 0), limit, what)
        loop = asyncio.get_running_loop()
        due_bytes = 0
        while True:
            if len(body) >= due_bytes:
                due_bytes = len(body) + PACE_BYTES
                deadline = loop.time() + PACE_SECONDS
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                pace = f"{PACE_BYTES:,} bytes in {PACE_SECONDS} s"
                raise SlowClientError(f"the body came at less than {pace}") from None
            if message["type"] == "http.disconnect":
                return False
            part = message.get("body", b"")
            require_at_most(len(body) + len(part), limit, what)
            exchange.charge(len(part))
            body += part
            if not message.get("more_body"):
                return True


async def _unless_disconnected(
    work: Awaitable[Response | None], receive: Receive
) -> Response | None:
    """Awaits the work, or cancels it at the next message. Once the body has been read, that can
    only say that the connection or the response is over.
    """
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    await asyncio.wait([working])
    return None if working.cancelled() else working.result()
