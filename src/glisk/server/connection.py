"""Bounds what one connection can cost, below the level of requests."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10
HEADER_SECONDS = 20
# In either direction, a client must move so many bytes, or all that are left, in so long.
PACE_BYTES = 64 << 10
PACE_SECONDS = 30
MAX_PIPELINED_REQUESTS = 64
MAX_CONNECTIONS = 4096  # Beyond this, each new connection closes an idle one.


class BoundedConnection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits on headers and on a client that stops reading."""

    _framing_bytes = 0  # Of headers and the like, since the last byte of a body.
    _is_websocket = False  # Then another protocol has taken the connection over.
    _receiving: asyncio.TimerHandle | None = None
    _sending: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers(self.timeout_keep_alive)
        if len(self.connections) > MAX_CONNECTIONS:
            others = (
                each for each in self.connections - {self} if isinstance(each, BoundedConnection)
            )
            next((other for other in others if other._is_idle), self).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._receiving)
        _cancel(self._sending)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        at = 0
        while at < len(data) and not self.transport.is_closing():
            part = data[at : at + MAX_HEADER_BYTES - self._framing_bytes]
            at += len(part)
            self._framing_bytes += len(part)
            super().data_received(part)
            if self._is_websocket:
                return
            if self._framing_bytes >= MAX_HEADER_BYTES:
                self._refuse(431, f"the headers are over the limit of {MAX_HEADER_BYTES:,} bytes")
            elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.transport.abort()
        if self._is_idle and self._receiving is None and self.timeout_keep_alive_task is None:
            self._expect_headers(HEADER_SECONDS)

    def handle_websocket_upgrade(self) -> None:
        self._is_websocket = True
        super().handle_websocket_upgrade()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._is_idle:
            self._expect_headers(HEADER_SECONDS)

    def on_headers_complete(self) -> None:
        self._framing_bytes = 0
        _cancel(self._receiving)
        self._receiving = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        _cancel(self._sending)
        super().resume_writing()

    @property
    def _is_idle(self) -> bool:
        """Whether no request is being answered. A refused one's body may still be arriving."""
        return self.cycle is None or self.cycle.response_complete

    def _expect_headers(self, seconds: float) -> None:
        _cancel(self._receiving)
        message = f"no whole request came in {seconds:g} s"
        self._receiving = self.loop.call_later(seconds, self._refuse, 408, message)

    def _expect_reading(self) -> None:
        unsent = self.transport.get_write_buffer_size()

        def check() -> None:
            if unsent - self.transport.get_write_buffer_size() < min(PACE_BYTES, unsent):
                self.transport.abort()
            else:
                self._expect_reading()

        self._sending = self.loop.call_later(PACE_SECONDS, check)

    def _refuse(self, status: int, message: str) -> None:
        if self._is_idle and not self.transport.is_closing():
            head = f"HTTP/1.1 {status} \r\ncontent-length: {len(message)}\r\nconnection: close"
            self.transport.write(f"{head}\r\ncontent-type: text/plain\r\n\r\n{message}".encode())
        self.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
