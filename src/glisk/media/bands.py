"""What a worker sends of an image: a header, and bands of rows, so that no side needs a copy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from PIL import Image

from glisk.media.appearance import Colour, DisplayTransform, Size, opaque

BAND_PIXELS = 1 << 20
# glibc returns only blocks of over 32 MiB to the system for certain. With Pillow's own 16 MiB, each
# thread would keep the memory of the largest image that it has decoded.
PILLOW_BLOCK_BYTES = 64 << 20

Image.core.set_block_size(PILLOW_BLOCK_BYTES)  # type: ignore[attr-defined]

RGB_BYTES = 4  # Per pixel, as Pillow stores it.
BAND_BYTES = 32  # For each pixel of a band, in its copies on the way between the processes.
SIDE_BYTES = 64  # Resizing has weights for each row and column, which count in a thin image.


@dataclass(frozen=True)
class ImageHeader:
    size: Size
    shown_size: Size  # With square pixels.
    decoder_bytes_per_pixel: int  # At the worker's peak.

    @property
    def pixels(self) -> int:
        return math.prod(self.size)

    @property
    def peak_bytes(self) -> int:
        """The most memory that decoding takes, in the worker and its parent together."""
        decoding = self.decoder_bytes_per_pixel * self.pixels
        two_copies = 2 * RGB_BYTES * math.prod(self.shown_size)
        in_flight = BAND_BYTES * min(self.pixels, BAND_PIXELS)
        return max(decoding, two_copies) + in_flight + SIDE_BYTES * sum(self.shown_size)


@dataclass(frozen=True)
class BandHeader:
    """Comes before an image's bands, which are bytes of RGB."""

    size: Size
    transform: DisplayTransform
    seconds: float = 0  # Of a video's frame.


Parts: TypeAlias = Iterator[BandHeader | bytes]


def split(
    image: Image.Image, transform: DisplayTransform, background: Colour, seconds: float = 0
) -> Parts:
    """Yields an image as a header and then its bands."""
    yield BandHeader(image.size, transform, seconds)
    rows = max(1, BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        yield opaque(band, background).tobytes()


def join(parts: Parts) -> Iterator[tuple[BandHeader, Image.Image]]:
    """Yields each image with its header, whose display transform has yet to be applied."""
    for header in parts:
        assert isinstance(header, BandHeader)
        image = Image.new("RGB", header.size, None)
        top = 0
        while top < image.height:
            data = next(parts)
            assert isinstance(data, bytes)
            rows = len(data) // (3 * image.width)
            image.paste(Image.frombytes("RGB", (image.width, rows), data), (0, top))
            top += rows
        yield header, image
