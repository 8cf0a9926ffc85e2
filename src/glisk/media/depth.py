"""Scales samples of any depth, sign or range to 8 bits, where Pillow would clip them."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PixelSamples: TypeAlias = NDArray[Any]

CHUNK = 1 << 20  # Samples per block of work, and the maximum from which a range is estimated.
NO_DATA = 1e30  # Maps mark their gaps with the largest float.
COMMON_WHITES = (1, 256, 65536)
OVERSHOOT = 0.05
OUTLIERS = 0.1  # Per cent, at each end.
DARK_BITS = 12  # 16-bit samples that use no more would look black.


class Levels(NamedTuple):
    black: float
    white: float


def full_levels(bits: int) -> Levels:
    """Returns the levels of unsigned samples that may use all of their bits."""
    return Levels(0, 2**bits if bits >= 8 else 2**bits - 1)


def find_levels(samples: PixelSamples, bits: int, dark_bits: int = DARK_BITS) -> Levels:
    """Returns the values that stand for black and white. Cameras and scientific programs store
    fewer bits than the file has room for, and floats have no fixed range, so the content decides.
    """
    is_unsigned = samples.dtype.kind in "ub"
    if is_unsigned and bits < 16:
        return full_levels(bits)
    if samples.dtype.kind == "f" or samples.min() < 0:
        return _measured_levels(samples)
    used = max(1, int(samples.max()).bit_length())
    return full_levels(bits if is_unsigned and bits == 16 and used > dark_bits else used)


def _measured_levels(samples: PixelSamples) -> Levels:
    """Returns a common range that the values fill, or else their own."""
    some = samples.flat[:: samples.size // CHUNK | 1].astype(np.float64)
    some = some[abs(some) < NO_DATA]
    if not some.size:
        return Levels(0, 1)
    low, high = np.percentile(some, [OUTLIERS, 100 - OUTLIERS]).tolist()
    if low == high:
        low, high = float(some.min()), float(some.max())
    for white in COMMON_WHITES:
        fits = low >= -OVERSHOOT * white and high <= (1 + OVERSHOOT) * white
        if fits and (high > white / 4 or low == high):
            return Levels(0, white)
    return Levels(low, high if high > low else low + abs(low))


def scaled(samples: PixelSamples, levels: Levels) -> NDArray[np.uint8]:
    """Returns the samples as bytes between the two levels. NaN becomes black."""
    result = np.empty(samples.shape, np.uint8)
    rows = max(1, CHUNK // samples[0].size)
    for top in range(0, len(samples), rows):
        part = samples[top : top + rows].astype(np.float64).clip(*levels)
        part = (part - levels.black) * (256 / (levels.white - levels.black))
        result[top : top + rows] = np.nan_to_num(part).clip(0, 255)
    return result


def eight_bits(image: Image.Image, raw_mode: object) -> Image.Image:
    """Returns an image with deep greys scaled to 8 bits, and a PNG's transparent colour applied.

    That colour is at the file's bit depth, and not at Pillow's.
    """
    is_deep = image.mode.startswith(("I", "F"))
    key = image.info.get("transparency")
    hidden = None
    if isinstance(key, tuple) and raw_mode == "RGB;16B":
        hidden = (np.asarray(image) == [value >> 8 for value in key]).all(-1)
    elif isinstance(key, int) and (is_deep or raw_mode in ("L;2", "L;4")):
        hidden = np.asarray(image) == key * {"L;2": 85, "L;4": 17}.get(str(raw_mode), 1)
    if is_deep:
        samples = np.asarray(image)
        image = Image.fromarray(scaled(samples, find_levels(samples, 8 * samples.itemsize)))
    if hidden is not None:
        image = image.copy()
        image.putalpha(Image.fromarray(~hidden))
    return image
