"""A camera's password and certificate, and macOS's cameras, for which there is a stand-in."""

import contextlib
import errno
import hashlib
import shutil
import ssl
import subprocess
import sys
import traceback
from types import SimpleNamespace

import av
import pytest
from PIL import Image
from support.media.cameras import PASSWORD, camera

from glisk import InputError
from glisk.media.decoders import stream
from glisk.media.limits import MediaLimits
from glisk.media.stream_address import StreamAddress
from glisk.tasks.watch.options import WatchSettings
from glisk.tasks.watch.sources import WatchSource
from glisk.tasks.watch.streams import StreamFeed
from glisk.utils.interrupts import never_interrupt

RED = Image.new("RGB", (64, 48), "#e00")
LIMITS = MediaLimits(stream_seconds=120)
PIN = "GLISK_CAMERA_SHA256"


def frames(url):
    return contextlib.closing(
        StreamFeed(StreamAddress.of_url(url), 10, LIMITS).frames(never_interrupt)
    )


def first_colour(url):
    with frames(url) as shown:
        return pytest.approx(next(shown).image.getpixel((9, 9)), abs=8)


@pytest.mark.parametrize("kind", ["rtsp", "mjpeg"])
def test_the_password_comes_from_the_environment(monkeypatch, kind):
    with camera(RED) as source:
        source.password = "a/b?c#d@e%41 +é"
        url = source.url(kind, "{password}")
        with pytest.raises(InputError, match="GLISK_CAMERA_PASSWORD is not set"):
            first_colour(url)
        monkeypatch.setenv("GLISK_CAMERA_PASSWORD", source.password)
        assert first_colour(url) == (238, 0, 0)
        assert source.requests[0][0].endswith("?p=a%2Fb%3Fc%23d%40e%2541%20%2B%C3%A9")
        monkeypatch.setenv("GLISK_CAMERA_PASSWORD", wrong := "sesame")
        with pytest.raises(InputError, match="401") as caught:
            first_colour(url)
    assert wrong not in "".join(traceback.format_exception(caught.value))


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two, as cameras make them: self-signed, for an address that they no longer have."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")

    def make():
        folder = tmp_path_factory.mktemp("certificate")
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        command += "-subj /CN=192.0.2.1 -keyout key -out certificate"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / "certificate", folder / "key")
        content = ssl.PEM_cert_to_DER_cert((folder / "certificate").read_text())
        return SimpleNamespace(tls=tls, hash=hashlib.sha256(content))

    return make(), make()


@pytest.mark.parametrize("kind", ["rtsp", "mjpeg"])
def test_an_untrusted_certificate_is_named_and_can_be_pinned(certificates, monkeypatch, kind):
    own, other = certificates
    with camera(RED, own.tls) as source:
        advice = f"certificate is not trusted .self.signed.* {PIN}={own.hash.hexdigest()}$"
        with pytest.raises(InputError, match=advice):
            first_colour(source.url(kind))
        monkeypatch.setenv(PIN, other.hash.hexdigest())
        with pytest.raises(InputError, match=f"{own.hash.hexdigest()}, is not in {PIN}"):
            first_colour(source.url(kind))
        assert not source.requests
        monkeypatch.setenv(PIN, f"{other.hash.hexdigest()},{own.hash.digest().hex(':').upper()}")
        assert first_colour(source.url(kind)) == (238, 0, 0)
        if kind == "mjpeg":
            assert source.requests[0][1]["host"] == f"127.0.0.1:{source.server_address[1]}"


def test_each_connection_is_held_to_the_pin(certificates, monkeypatch):
    own, other = certificates
    monkeypatch.setenv(PIN, own.hash.hexdigest())
    with camera(RED, own.tls) as source:
        address = StreamAddress.of_url(source.url("ts"))
        connection = StreamFeed(address, 10, LIMITS)._connection
        with contextlib.closing(connection(never_interrupt)) as shown:
            next(shown)
            source.tls = other.tls
            source.requests.clear()
            source.drop()
            with contextlib.suppress(InputError):  # FFmpeg may itself try to connect again.
                list(shown)
        with pytest.raises(InputError, match=f"is not in {PIN}") as caught:
            next(connection(never_interrupt))
        assert not source.requests and PASSWORD not in str(caught.value)


def test_a_pin_that_is_no_hash_is_refused(monkeypatch):
    monkeypatch.setenv(PIN, "camera.pem")
    with pytest.raises(InputError, match=f"{PIN} must list SHA-256 hashes"):
        StreamAddress.of_url("rtsps://127.0.0.1/a")


class AvFoundation:
    """Gives three frames of FFmpeg's test pattern, and says "try again" before each and after."""

    def __init__(self, container):
        self._container = container
        self._is_ready = iter([False, True] * 3)

    def __getattr__(self, name):
        return getattr(self._container, name)

    def demux(self, track):
        while next(self._is_ready, False):
            yield next(self._container.demux(track))
        raise av.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")


def test_a_camera_on_macos(monkeypatch):
    def open_camera(location, mode, driver, container_options, **_):
        assert (location, driver, container_options) == (
            "1:none",
            "avfoundation",
            {"framerate": "30"},
        )
        return contextlib.nullcontext(AvFoundation(pattern))

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        address = WatchSource(1, WatchSettings(prompt="What?"), LIMITS)._feed._address
    seconds = []
    with av.open("testsrc=size=64x48:rate=1", format="lavfi") as pattern:
        monkeypatch.setattr(av, "open", open_camera)
        clock = SimpleNamespace(now=0)
        clock.monotonic = lambda: clock.now
        clock.sleep = lambda _: setattr(clock, "now", clock.now + 1)
        monkeypatch.setattr(stream, "time", clock)
        parts = stream.play(address, 1, LIMITS)
        assert next(parts) is True  # It is live.
        with pytest.raises(InputError, match="it sent nothing for 120 s"):
            seconds.extend(part.seconds for part in parts if hasattr(part, "seconds"))
    assert seconds == [0, 1, 2] and address.name == "camera 1"
