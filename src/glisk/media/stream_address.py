"""Where a stream or a device is, and how to name it without giving its password away."""

import os
import re
import sys
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from urllib.parse import quote, urlsplit

from glisk.errors import InputError

SCHEMES = ("rtsp", "rtsps", "http", "https")
URL = re.compile(r"\s*([a-zA-Z][\w+.-]+)://")
TLS_PORTS = {"rtsps": 322, "https": 443}
LINUX_CAMERAS = "v4l2"
MACOS_CAMERAS = "avfoundation"
LINUX_MICROPHONES = "alsa"
PASSWORD_FIELD = "{password}"
PASSWORD_VARIABLE = "GLISK_CAMERA_PASSWORD"
FINGERPRINT_VARIABLE = "GLISK_CAMERA_SHA256"


class HostPort(NamedTuple):
    host: str
    port: int


@dataclass(frozen=True)
class StreamAddress:
    name: str  # For messages.
    location: str = field(repr=False)
    device_format: str | None = None  # FFmpeg's name for a device's driver.
    tls: HostPort | None = field(default=None, repr=False)
    fingerprints: frozenset[str] = frozenset()  # If there are any, its certificate must have one.

    @classmethod
    def of_camera(cls, number: int) -> Self:
        if sys.platform == "darwin":
            return cls(f"camera {number}", f"{number}:none", MACOS_CAMERAS)  # With no microphone.
        return cls.of_device(f"/dev/video{number}")

    @classmethod
    def of_microphone(cls, device: str = "default") -> Self:
        if sys.platform == "darwin":
            return cls("the microphone", f"none:{device}", MACOS_CAMERAS)
        return cls("the microphone", device, LINUX_MICROPHONES)

    @classmethod
    def of_device(cls, path: str) -> Self:
        return cls(path, path, LINUX_CAMERAS)

    @classmethod
    def of_url(cls, url: str) -> Self:
        """Parses a URL. Its name is only the host, since a path or query may hold a password."""
        scheme, _, rest = url.strip().partition("://")
        scheme = scheme.lower()
        if scheme not in SCHEMES:
            raise InputError(f"a stream's URL must begin with {', '.join(SCHEMES)} or file")
        rest = _with_password(rest)
        try:
            parts = urlsplit(f"{scheme}://{rest}")
            is_valid = bool(parts.hostname) and parts.port != 0
        except ValueError:  # Its message may quote the password.
            is_valid = False
        if not is_valid:
            raise InputError("the URL is not valid; in a password, write / ? # as %2F %3F %23")
        is_ambiguous = rest.count("@") > parts.netloc.count("@")  # The host may be a password.
        host = "..." if is_ambiguous else parts.netloc.rpartition("@")[2]
        name = f"{scheme}://{host}"
        location = f"{scheme}://{rest}"
        if scheme not in TLS_PORTS:
            return cls(name, location)
        endpoint = HostPort(str(parts.hostname), parts.port or TLS_PORTS[scheme])
        return cls(name, location, tls=endpoint, fingerprints=_fingerprints())

    def without_tls(self, tunnel: HostPort) -> str:
        """Returns the location through a tunnel that adds TLS."""
        parts = urlsplit(self.location)
        login, at, _ = parts.netloc.rpartition("@")
        netloc = f"{login}{at}{tunnel.host}:{tunnel.port}"
        return parts._replace(scheme=parts.scheme.removesuffix("s"), netloc=netloc).geturl()


def _with_password(url: str) -> str:
    if PASSWORD_FIELD not in url:
        return url
    if not (password := os.environ.get(PASSWORD_VARIABLE)):
        raise InputError(f"the URL has {PASSWORD_FIELD}, but {PASSWORD_VARIABLE} is not set")
    return url.replace(PASSWORD_FIELD, quote(os.fsencode(password), safe=""))


def _fingerprints() -> frozenset[str]:
    """Reads the pinned certificates' hashes, with or without the colons that browsers show."""
    listed = os.environ.get(FINGERPRINT_VARIABLE, "").lower().replace(":", "").replace(",", " ")
    fingerprints = frozenset(listed.split())
    if not all(re.fullmatch("[0-9a-f]{64}", each) for each in fingerprints):
        raise InputError(f"{FINGERPRINT_VARIABLE} must list SHA-256 hashes of 64 hex digits each")
    return fingerprints


def without_urls(text: str) -> str:
    """Hides all but the scheme of each URL, and any word that has a password without one."""
    return re.sub(r"(\w+:/+)\S+|\S+:\S+@\S+", lambda found: f"{found[1] or ''}...", text)
