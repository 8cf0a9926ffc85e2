"""What a URL in a message may refer to: inline data, a permitted file, or something to fetch."""

import binascii
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from glisk.errors import InputError
from glisk.media.blob import Blob

URL_SAFE = bytes.maketrans(b"-_", b"+/")
PART = 1 << 20  # Decoding holds the GIL, so it is done a millisecond's worth at a time.


@dataclass(frozen=True)
class Link:
    """An http(s) URL that has yet to be fetched."""

    url: str


def resolve(url: str, local_folder: Path | None) -> Blob | Link:
    """Reads a URL. The type that a data URL claims is ignored: files are told by their content."""
    url = url.strip()
    scheme = re.match(r"([a-zA-Z][\w+.-]{0,20}):", url)
    name = scheme[1].lower() if scheme else ""
    if name in ("http", "https"):
        return Link(url)
    if name == "file":
        return Blob(_permitted_path(url, local_folder))
    if name == "data":
        header, comma, data = url.partition(",")
        if not comma:
            raise InputError("the data URL has no comma before its data")
        if "base64" not in header.lower():
            return Blob(unquote_to_bytes(data.encode(errors="replace")))
        return Blob(_base64(data, "the data URL is not valid base64"))
    if name:
        raise InputError(f"{name}: URLs are not supported; use data:, http:, https: or file:")
    return Blob(_base64(url, "this is neither a URL (data:, http:, https:, file:) nor base64"))


def _base64(text: str, complaint: str) -> bytes:
    try:
        parts = (text[at : at + PART] for at in range(0, len(text), PART))
        return b"".join(binascii.a2b_base64(part, strict_mode=True) for part in parts)
    except ValueError:
        pass
    try:  # Line breaks, percent escapes, the URL-safe letters, missing padding.
        data = unquote_to_bytes(text).translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except ValueError as error:
        raise InputError(complaint) from error


def _permitted_path(url: str, folder: Path | None) -> Path:
    if folder is None:
        raise InputError("file: URLs are off; --allowed-local-media-path names a folder for them")
    try:
        parts = urlsplit(url)
        path = Path(url2pathname(parts.path)).resolve()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError("the file: URL is not a valid path") from error
    if parts.netloc not in ("", "localhost") or not path.is_relative_to(folder.resolve()):
        raise InputError("the file is outside the folder given as --allowed-local-media-path")
    return path
