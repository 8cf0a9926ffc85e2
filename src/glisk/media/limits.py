"""Limits on media. Each default is well above what people really send."""

import math
from dataclasses import dataclass

from glisk.errors import LimitError


@dataclass(frozen=True)
class MediaLimits:
    """The fields of --media-limits."""

    pixels: int = 260_000_000  # Of an image. Phones reach 200 million.
    frame_pixels: int = 40_000_000  # Of a video frame. 8K is 33 million.
    frames: int = 768  # Sampled from one video.
    source_frames: int = 2_000_000  # In one video: nine hours at 60 a second.
    pages: int = 256  # Of a PDF or a TIFF.
    sound_seconds: float = 6 * 3600  # Of a recording. An hour takes 230 MB of temporary file.
    fetch_bytes: int = 2 << 30
    fetch_seconds: float = 120
    stream_seconds: float = 10  # How long a watched stream may send nothing.
    decode_seconds: float = 900  # For a video, and at most for anything else.
    page_seconds: float = 30  # For a PDF's page, or for each 16 million pixels of an image.
    decoder_bytes: int = 1 << 30  # What a decoder may use beyond the pixels that a file declares.
    pixel_bytes: int = 2 << 30  # For the decoded pixels of all requests together.

    def check_frame(self, size: tuple[int, int]) -> None:
        require_at_most(math.prod(size), self.frame_pixels, "pixels a frame")


def require_at_most(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise LimitError(f"{value:,} {what} are over the limit of {limit:,}")
