"""Keeps web pages of other origins from using the server, and gives CORS to those that may."""

import ipaddress
import json
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from glisk.api.dialects import DIALECTS
from glisk.errors import InputError
from glisk.server.exchange import error_response

DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_origins(words: Sequence[str]) -> list[str]:
    """Reads origins, or vLLM's JSON list of them. Returns them as browsers spell them."""
    try:
        given = [w for word in words for w in (json.loads(word) if word[:1] == "[" else [word])]
        return [_normalised(str(origin)) for origin in given]
    except ValueError as error:
        example = "an origin looks like https://example.com:8443, or is * for all"
        raise InputError(f"--allowed-origins: {example}") from error


def _normalised(origin: str) -> str:
    if origin in ("*", "null"):
        return origin
    scheme, host, path, *_ = urlsplit(origin.lower())
    if not scheme or not host or path.strip("/"):
        raise ValueError(origin)
    return f"{scheme}://{host.removesuffix(DEFAULT_PORTS.get(scheme, ''))}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith((".localhost", ".localhost."))
    mapped = address.ipv4_mapped if isinstance(address, ipaddress.IPv6Address) else None
    return (mapped or address).is_loopback


def _host_name(url: str) -> str:
    """Returns a URL's host in lower case, or an empty string if it has no valid one."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


class OriginGuard:
    """ASGI middleware that refuses requests from foreign origins and hosts.

    Browsers send `Origin` with every POST, and programs do not. But any site can point its own name
    at loopback, and so become the server's own origin. So a server that `trusts_loopback`, having
    no key, takes a `Host` or an origin as its own only if that has a loopback name, or the name
    that it was told to listen on.
    """

    def __init__(
        self, app: ASGIApp, allowed: Sequence[str], *, trusts_loopback: bool, own_name: str
    ) -> None:
        self._own_name = own_name.lower()
        self._allowed_names = set(map(_host_name, allowed)) - {""}
        self._app = app
        self._allowed = allowed
        self._trusts_loopback = trusts_loopback
        self._cors = CORSMiddleware(
            app,
            allowed,
            ["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        foreign = [host for host in headers.getlist("host") if not self._accepts_host(host)]
        app: ASGIApp
        if foreign:
            message = f"the host {foreign[0]:.200} is not among the --allowed-origins"
            app = error_response(DIALECTS[0], 403, message)
        elif origin is None or self._is_own(origin, headers):
            app = self._app
        elif origin in self._allowed or "*" in self._allowed:
            app = self._cors
        else:
            message = f"the origin {origin:.200} is not among the --allowed-origins"
            app = error_response(DIALECTS[0], 403, message)
        await app(scope, receive, send)

    def _accepts_host(self, host: str) -> bool:
        name = _host_name(f"//{host}")
        return self._is_own_name(name) or name in self._allowed_names or "*" in self._allowed

    def _is_own_name(self, name: str) -> bool:
        return not self._trusts_loopback or is_loopback(name) or name == self._own_name

    def _is_own(self, origin: str, headers: Headers) -> bool:
        try:
            parts = urlsplit(origin)
        except ValueError:
            return False
        # A proxy may change the host, but not what the browser says in this header.
        is_same = headers.get("sec-fetch-site") == "same-origin"
        if not is_same and (not parts.netloc or parts.netloc != headers.get("host", "").lower()):
            return False
        return self._is_own_name(parts.hostname or "")
