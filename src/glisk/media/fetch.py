"""Fetches http(s) URLs on behalf of people who must not reach the server's own network."""

import asyncio
import functools
import ipaddress
import socket
import ssl
from collections.abc import Callable, Collection

import httpx

from glisk.errors import InputError, TransientError, TransientLimitError, one_line
from glisk.media.limits import MediaLimits, require_at_most

MAX_REDIRECTS = 5
CONNECT_SECONDS = 10
NAT64 = ipaddress.ip_network("64:ff9b::/96")
GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
PROTOCOL_ASSIGNMENTS = ipaddress.ip_network("192.0.0.0/24")
HEADERS = {"User-Agent": "glisk", "Accept-Encoding": "identity"}


def is_public(address: str) -> bool:
    """Returns whether an address is on the internet. An embedded IPv4 address decides."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv4Address):
        return ip.is_global and not ip.is_multicast and ip not in PROTOCOL_ASSIGNMENTS
    inner = ipaddress.IPv4Address(ip.packed[12:]) if ip in NAT64 else ip.ipv4_mapped or ip.sixtofour
    return is_public(str(inner)) if inner else ip.is_global and ip in GLOBAL_UNICAST


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def fetch(
    url: str, allowed_hosts: Collection[str], limits: MediaLimits, on_bytes: Callable[[int], None]
) -> bytes:
    """Downloads a URL. If any hosts are named, only they are allowed, and at any address.
    `on_bytes` is called with each part's size before it is kept, and may raise.
    """
    try:
        async with asyncio.timeout(limits.fetch_seconds):
            target = httpx.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                addresses = await _addresses(target, allowed_hosts)
                result = await _get(target, addresses, limits, on_bytes)
                if isinstance(result, bytes):
                    return result
                target = result
    except TimeoutError as error:
        raise TransientLimitError(
            f"the download is over the limit of {limits.fetch_seconds:g} s"
        ) from error
    except (httpx.HTTPError, OSError) as error:
        raise TransientError(f"cannot fetch the URL: {one_line(error)}") from error
    except (httpx.InvalidURL, UnicodeError, OverflowError) as error:
        raise InputError(f"cannot fetch the URL: {one_line(error)}") from error
    raise TransientError(f"the URL redirects more than {MAX_REDIRECTS} times")


async def _addresses(url: httpx.URL, allowed_hosts: Collection[str]) -> list[str]:
    """Resolves the URL's host. Raises unless it may be fetched from."""
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InputError("the URL, or a redirect from it, is not a valid http(s) URL")
    named = url.host.rstrip(".") in {host.lower().rstrip(".") for host in allowed_hosts}
    if allowed_hosts and not named:
        raise InputError(f"{url.host} is not among the --allowed-media-domains")
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(url.raw_host.decode(), None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not named and not all(map(is_public, addresses)):
        raise InputError(f"{url.host} is not a public address; see --allowed-media-domains")
    return addresses


async def _get(
    url: httpx.URL, addresses: list[str], limits: MediaLimits, on_bytes: Callable[[int], None]
) -> bytes | httpx.URL:
    """Returns a URL's content, or where it redirects.

    It connects to an address that was checked, and not to the name, which could resolve anew.
    """
    timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
    tls = await asyncio.to_thread(_tls) if url.scheme == "https" else False
    try:
        async with (
            httpx.AsyncClient(verify=tls, trust_env=False, timeout=timeout) as client,
            client.stream(
                "GET",
                url.copy_with(host=addresses[0]),
                headers=HEADERS | {"Host": url.netloc.decode()},
                extensions={"sni_hostname": url.raw_host.decode()},
            ) as response,
        ):
            if response.has_redirect_location:
                return url.join(response.headers["location"])
            if response.status_code != 200:
                raise TransientError(f"{url.host} answered with status {response.status_code}")
            if (length := response.headers.get("content-length", "")).isdigit():
                require_at_most(int(length), limits.fetch_bytes, "bytes to download")
            parts = []
            size = 0
            async for part in response.aiter_raw():  # Raw, so nothing is ever inflated.
                size += len(part)
                require_at_most(size, limits.fetch_bytes, "bytes to download")
                on_bytes(len(part))
                parts.append(part)
            return await asyncio.to_thread(b"".join, parts)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        if len(addresses) == 1:
            raise
        return await _get(url, addresses[1:], limits, on_bytes)
