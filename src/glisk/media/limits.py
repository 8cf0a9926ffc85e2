"""Bounds on media. Each is well above what people really bring."""

from dataclasses import dataclass

from glisk.errors import LimitError


@dataclass(frozen=True)
class MediaLimits:
    pixels: int = 260_000_000  # Of an image. Phones reach 200 million.
    frame_pixels: int = 40_000_000  # Of a video frame. 8K is 33 million.
    frames: int = 768  # Sampled from one clip.
    source_frames: int = 2_000_000  # In one clip: nine hours at 60 a second.
    pages: int = 256  # Of a PDF or a TIFF.
    sound_seconds: float = 6 * 3600  # Of a recording. An hour takes 230 MB of temporary file.
    fetch_bytes: int = 2 << 30
    fetch_seconds: float = 120
    stream_seconds: float = 10  # For which a watched stream may be silent.
    decode_seconds: float = 900  # For a clip, and at most for anything else.
    page_seconds: float = 30  # For a PDF's page, or for each 16 million pixels of a picture.
    decoder_bytes: int = 1 << 30  # What a decoder may use beyond the pixels that a file declares.
    pixel_bytes: int = 2 << 30  # For the decoded pixels of all requests together.


def require_at_most(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise LimitError(f"{value:,} {what} are over the limit of {limit:,}")
