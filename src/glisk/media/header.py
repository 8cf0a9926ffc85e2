"""What is known of an image or a page before it is decoded."""

import math
from dataclasses import dataclass

from glisk.media.appearance import Size
from glisk.media.bands import BAND_PIXELS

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
