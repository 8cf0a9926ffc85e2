"""The structure of a JPEG: where it ends, and which of its segments a viewer needs."""

import io
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from glisk.media.blob import Blob

START = b"\xff\xd8"
END = b"\xff\xd9"
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # Not restarts, which are part of a scan.
FRAME_HEADERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
SCAN = 0xDA
METADATA = {*range(0xE0, 0xF0), 0xFE}
COLOUR_METADATA = (b"JFIF\0", b"Adobe", b"ICC_PROFILE\0")
MIN_METADATA_BYTES = 16  # Pillow fails on one of those that is shorter.
# Filler data for a scan. The decoder skips what follows a restart marker whose number is one or two
# too high, so there are two, and it never skips both.
FILLERS = [
    b"".join(b"\x5a" * 64 + bytes([0xFF, 0xD0 + number % 8]) for number in range(first, first + 8))
    for first in (0, 4)
]
FIRST_FRAMES_BYTES = 64 << 20


class JpegSegment(NamedTuple):
    """Bytes [start, stop) of a file. A scan's include its coded data."""

    code: int
    start: int
    stop: int


def _segments(data: bytes, at: int = 0) -> Iterator[JpegSegment]:
    """Yields the segments of the JPEG that starts here, with its end marker if it has one."""
    while marker := MARKER.search(data, at):
        start = marker.start()
        code = data[start + 1]
        if marker[0] == END:
            yield JpegSegment(code, start, marker.end())
            return
        at = marker.end() + int.from_bytes(data[start + 2 : start + 4])
        if code == SCAN:
            following = MARKER.search(data, at)
            at = following.start() if following else len(data)
        yield JpegSegment(code, start, at)


def is_motion_jpeg(blob: Blob) -> bool:
    """Returns whether another frame like the first follows it.

    The depth maps and previews that cameras append have other sizes, or are declared as a
    multi-picture file.
    """
    with blob.open() as file:
        data = file.read(FIRST_FRAMES_BYTES)
    first = list(_segments(data))
    if not first or any(data.startswith(b"MPF\0", segment.start + 4) for segment in first):
        return False
    following = data.find(START + b"\xff", first[-1].stop)
    if following < 0:
        return False
    headers = [
        [data[start:stop] for code, start, stop in segments if code in FRAME_HEADERS]
        for segments in (first, _segments(data, following))
    ]
    return headers[0] == headers[1]


def repaired(data: bytes) -> Iterator[bytes]:
    """Yields the file with little metadata, and with an end marker if only that was missing."""
    segments = list(_segments(data))
    for wanted in ((*COLOUR_METADATA, b"Exif\0\0"), COLOUR_METADATA, (b"Adobe",)):
        kept = [START]
        for code, start, stop in segments:
            is_wanted = data.startswith(wanted, start + 4) and stop - start >= MIN_METADATA_BYTES
            if code not in METADATA or is_wanted:
                kept.append(data[start:stop])
        content = b"".join(kept)
        if kept[-1] == END:
            yield content
        elif _is_whole(content := content.removesuffix(b"\xff")):
            yield content + END


def _is_whole(content: bytes) -> bool:
    """Returns whether no scan data is missing. Only then does more data change no pixel."""
    try:
        return len({_checksum(content + more + END) for more in (b"", *FILLERS)}) == 1
    except Exception:
        return False


def _checksum(content: bytes) -> int:
    return zlib.crc32(Image.open(io.BytesIO(content), formats=["JPEG"]).tobytes())
