"""What a URL in a message may refer to: inline data, a permitted file, or something to fetch."""

import binascii
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from glisk.errors import InputError
from glisk.media.blob import Blob
from glisk.media.limits import require_at_most

URL_SAFE = bytes.maketrans(b"-_", b"+/")
FRAMES_HEADER = re.compile(r"\s*data:video/jpeg;base64,", re.IGNORECASE)
FRAGMENT_CHARACTERS = 200  # Only a URL's end is searched, since its data may be gigabytes.
TIME_FRAGMENT = re.compile(r"#(?:[^#]*&)?t=(?:npt:)?([^#&,]*)(?:,([^#&]*))?(?:&[^#]*)?\Z")
OUTSIDE_FOLDER = "the file is outside the folder given as --allowed-local-media-path"
CHUNK_SIZE = 1 << 20  # Decoding holds the GIL, so it is done a millisecond's worth at a time.


@dataclass(frozen=True)
class RemoteUrl:
    """An http(s) URL that has yet to be fetched."""

    url: str


def resolve(url: str, local_folder: Path | None) -> Blob | RemoteUrl:
    """Reads a URL. The type that a data URL claims is ignored: files are told by their content."""
    scheme = re.match(r"\s*([a-zA-Z][\w+.-]{0,20}):", url)
    name = scheme[1].lower() if scheme else ""
    if name in ("http", "https"):
        return RemoteUrl(url.strip())
    if name == "file":
        return Blob(_permitted_path(url.strip(), local_folder))
    if name == "data":
        start = url.find(",") + 1
        if not start:
            raise InputError("the data URL has no comma before its data")
        if "base64" not in url[:start].lower():
            return Blob(b"".join(_unquoted(url.rstrip(), start)))
        return Blob(_base64(url, start, "the data URL is not valid base64"))
    if name:
        raise InputError(f"{name}: URLs are not supported; use data:, http:, https: or file:")
    return Blob(_base64(url, 0, "this is neither a URL (data:, http:, https:, file:) nor base64"))


def split_times(url: str) -> tuple[str, str | None, str | None]:
    """Returns a URL without any media fragment like #t=10,20, and that start and end as written."""
    found = TIME_FRAGMENT.search(url, max(0, len(url) - FRAGMENT_CHARACTERS))
    if not found:
        return url, None, None
    start, end = (unquote(time).strip() if time else None for time in found.groups())
    return url[: found.start()], start, end


def inline_frames(url: str, limit: int) -> list[Blob] | None:
    """Reads vLLM's URL of a video, which is JPEGs with commas between them."""
    header = FRAMES_HEADER.match(url)
    count = url.count(",") if header else 0
    if count < 2:  # It is an ordinary file.
        return None
    require_at_most(count, limit, "frames")
    return [Blob(_base64(frame, 0, "a frame is not valid base64")) for frame in url.split(",")[1:]]


def _unquoted(text: str, start: int) -> Iterator[bytes]:
    """Yields the text from `start` on, in parts, with its percent escapes undone."""
    while start < len(text):
        stop = start + CHUNK_SIZE
        if stop < len(text) and (escape := text.find("%", stop - 2, stop)) >= 0:
            stop = escape
        yield unquote_to_bytes(text[start:stop].encode(errors="replace"))
        start = stop


def _base64(text: str, start: int, message: str) -> bytes:
    """Decodes base64, allowing line breaks, percent escapes, URL-safe letters and no padding."""
    content = io.BytesIO()
    left = b""
    try:
        for part in _unquoted(text, start):
            letters = left + part.translate(URL_SAFE, b" \t\r\n")
            whole = max(0, len(letters) - 4) // 4 * 4  # The last four may be padding.
            content.write(binascii.a2b_base64(letters[:whole], strict_mode=True))
            left = letters[whole:]
        left = left.rstrip(b"=")
        content.write(binascii.a2b_base64(left + b"=" * (-len(left) % 4), strict_mode=True))
    except ValueError as error:
        raise InputError(message) from error
    return content.getvalue()


def _permitted_path(url: str, folder: Path | None) -> Path:
    if folder is None:
        raise InputError("file: URLs are off; --allowed-local-media-path names a folder for them")
    try:
        parts = urlsplit(url)
        path = Path(unquote(parts.path))
    except (OSError, ValueError) as error:
        raise InputError("the file: URL is not a valid path") from error
    if parts.netloc not in ("", "localhost"):
        raise InputError(OUTSIDE_FOLDER)
    return require_within(path, folder)


def require_within(path: Path, folder: Path) -> Path:
    """Returns a path with its symlinks resolved. Raises unless that is within the folder."""
    try:
        resolved = path.resolve()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError("the file's path is not valid") from error
    if not resolved.is_relative_to(folder.resolve()):
        raise InputError(OUTSIDE_FOLDER)
    return resolved
