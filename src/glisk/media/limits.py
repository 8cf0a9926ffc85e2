"""Bounds on one file. Each is well above what people really bring."""

from dataclasses import dataclass

from glisk.errors import LimitError


@dataclass(frozen=True)
class MediaLimits:
    pixels: int = 260_000_000  # Of an image. Phones reach 200 million.
    frame_pixels: int = 40_000_000  # Of a video frame. 8K is 33 million.
    frames: int = 768  # Sampled from one clip.
    source_frames: int = 2_000_000  # In one clip: nine hours at 60 a second.
    pages: int = 256  # Of a PDF or a TIFF.
    fetch_bytes: int = 2 << 30
    fetch_seconds: float = 120
    decode_seconds: float = 900


def require_at_most(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise LimitError(f"{value:,} {what} are over the limit of {limit:,}")
