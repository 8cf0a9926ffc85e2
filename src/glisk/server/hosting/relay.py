"""Passes a request on to a model's process, and its reply back as it comes."""

from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import quote

import httpx

from glisk.api.dialect import HttpRequest
from glisk.server.exchange import Exchange

PART_BYTES = 1 << 20
REPLY_HEADERS = b"content-type content-length cache-control x-accel-buffering retry-after".split()


class Relay:
    """Raises httpx's `TransportError` if the process is gone."""

    def __init__(self, socket: Path) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(verify=False, uds=str(socket), limits=limits)

    async def forward(self, exchange: Exchange) -> None:
        response = await self._send(exchange.http)
        try:
            headers = [(name.lower(), value) for name, value in response.headers.raw]
            headers = [(name, value) for name, value in headers if name in REPLY_HEADERS]
            start = {
                "type": "http.response.start",
                "status": response.status_code,
                "headers": headers,
            }
            if "content-length" in response.headers:  # Then a failure can still get its own status.
                data = await response.aread()
                await exchange.send(start)
                await exchange.stream(data, last=True)
                return
            await exchange.send(start)
            async for data in response.aiter_raw():
                await exchange.stream(data)
            await exchange.stream(b"", last=True)
        finally:
            await response.aclose()

    async def metrics(self) -> str:
        response = await self._send(HttpRequest("GET", "/metrics"))
        return (await response.aread()).decode()

    async def _send(self, http: HttpRequest) -> httpx.Response:
        url = httpx.URL(f"http://localhost{quote(http.path)}", query=http.query or None)
        kind = http.header("content-type").encode("latin-1")
        headers = {b"content-type": kind, b"content-length": b"%d" % len(http.body)}
        request = httpx.Request(http.method, url, headers=headers, content=_parts(http.body))
        return await self._transport.handle_async_request(request)


async def _parts(body: bytearray) -> AsyncIterator[bytes]:
    """Yields a body, and frees it on the way."""
    while body:
        yield bytes(body[:PART_BYTES])
        del body[:PART_BYTES]
