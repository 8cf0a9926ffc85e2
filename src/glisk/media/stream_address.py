"""Where a stream or a camera is, and how to name it without giving its password away."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from glisk.errors import InputError

SCHEMES = ("rtsp", "rtsps", "http", "https")
URL = re.compile(r"\s*([a-zA-Z][\w+.-]+)://")
CAMERA_FORMAT = "v4l2"


@dataclass(frozen=True)
class StreamAddress:
    name: str  # For messages.
    location: str = field(repr=False)
    device_format: str | None = None  # FFmpeg's name for a camera's driver.

    @classmethod
    def of_camera(cls, path: str) -> Self:
        return cls(path, path, CAMERA_FORMAT)

    @classmethod
    def of_url(cls, url: str) -> Self:
        """Only the host is named, since cameras also take passwords in a path or a query."""
        scheme, _, rest = url.strip().partition("://")
        scheme = scheme.lower()
        if scheme not in SCHEMES:
            raise InputError(f"a stream's URL must begin with {', '.join(SCHEMES)} or file")
        try:
            parts = urlsplit(f"{scheme}://{rest}")
            is_valid = bool(parts.hostname) and parts.port != 0
        except ValueError:  # Its message may quote the password.
            is_valid = False
        if not is_valid:
            raise InputError("the URL is not valid; in a password, write / ? # as %2F %3F %23")
        is_ambiguous = rest.count("@") > parts.netloc.count("@")  # The host may be a password.
        host = "..." if is_ambiguous else parts.netloc.rpartition("@")[2]
        return cls(f"{scheme}://{host}", f"{scheme}://{rest}")


def without_urls(text: str) -> str:
    """Hides all but the scheme of each URL, and any word that has a password without one."""
    return re.sub(r"(\w+:/+)\S+|\S+:\S+@\S+", lambda found: f"{found[1] or ''}...", text)
