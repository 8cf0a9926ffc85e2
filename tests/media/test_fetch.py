"""The address rule as a pure function, and the fetcher against a loopback server of our own."""

import asyncio
import socket

import pytest
from support.checkpoints.oracle import greedy
from support.media.visual import encoded, picture, user
from support.server.serving import drip, website

from glisk import InputError
from glisk.errors import LimitError
from glisk.media.fetch import fetch, is_public
from glisk.media.limits import MediaLimits

PNG = encoded(picture(40, 40))


@pytest.mark.parametrize(
    "address",
    [
        *[
            "127.0.0.1",
            "127.9.9.9",
            "0.0.0.0",
            "10.1.2.3",
            "172.16.0.1",
            "192.168.1.1",
            "169.254.1.1",
        ],
        *["100.64.0.1", "192.0.0.99", "198.18.0.1", "224.0.0.1", "255.255.255.255"],
        *["::", "::1", "fe80::1", "fec0::1", "fd00::1", "ff02::1", "2001:db8::1", "::127.0.0.1"],
        *["::ffff:10.0.0.1", "64:ff9b::7f00:1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"],
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_addresses(address):
    assert is_public(address)


@pytest.fixture
def site():
    pages = {
        "/a.png": PNG,
        "/moved": "/a.png",
        "/loop": "/loop",
        "/drip": drip,
        "/file": "file:///a.png",
    }
    with website(pages) as server:
        pages["/elsewhere"] = f"http://localhost:{server.server_port}/a.png"
        yield server


def get(url, hosts=("127.0.0.1",), **limits):
    return asyncio.run(fetch(url, hosts, MediaLimits(**limits), lambda _: None))


def test_an_allowed_host_is_fetched_through_redirects(site):
    assert get(f"{site.url}/moved") == PNG


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_before_connecting(site, host):
    with pytest.raises(InputError, match="not a public address"):
        get(f"http://{host}:{site.server_port}/a.png", ())
    assert site.visits == []


def test_each_redirect_is_checked(site):
    for path, cause in [
        ("elsewhere", "not among"),
        ("file", "not a valid http"),
        ("loop", "more than 5"),
    ]:
        with pytest.raises(InputError, match=cause):
            get(f"{site.url}/{path}")
    assert "/a.png" not in dict(site.visits)


def test_it_connects_to_the_address_that_was_checked(site, monkeypatch):
    lookups, resolve = [], socket.getaddrinfo

    def only_ours(host, *args, **options):
        lookups.append(host)
        return resolve("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_ours)
    assert get(f"http://pictures.test:{site.server_port}/a.png", ["Pictures.test"]) == PNG
    assert lookups.count("pictures.test") == 1
    assert site.visits == [("/a.png", f"pictures.test:{site.server_port}")]


def test_size_and_time_are_capped(site):
    for path in ("a.png", "drip"):
        with pytest.raises(LimitError, match="bytes to download"):
            get(f"{site.url}/{path}", fetch_bytes=500)
    with pytest.raises(LimitError, match=r"limit of 0\.2 s"):
        get(f"{site.url}/drip", fetch_seconds=0.2)
    with pytest.raises(InputError, match="status 404"):
        get(f"{site.url}/missing")


def test_the_library_fetches_even_from_inside_an_event_loop(site, load):
    llm = load("qwen2_vl", allowed_media_domains=["127.0.0.1"])

    async def ask():
        link = {"type": "image_url", "image_url": {"url": f"{site.url}/a.png"}}
        return llm.chat([user(link), user(PNG)], greedy(3))

    fetched, given = asyncio.run(ask())
    assert fetched.outputs == given.outputs
