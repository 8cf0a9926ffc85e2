"""Makes an image look as a viewer shows it: upright, in proportion, opaque, 8-bit RGB."""

import contextlib
import io
from dataclasses import dataclass
from typing import TypeAlias

from PIL import Image
from PIL.ImageFile import ImageFile

from glisk.errors import InputError

Colour: TypeAlias = tuple[int, int, int]
Size: TypeAlias = tuple[int, int]

WHITE: Colour = (255, 255, 255)
ORIENTATION = 0x0112
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
MAX_PIXEL_ASPECT = 4  # A pixel's aspect ratio beyond this is taken for a mistake.
MIN_PIXEL_ASPECT = 1.02  # One below this is taken for rounding.


@dataclass(frozen=True)
class DisplayTransform:
    """How stored pixels are shown: stretched to `size`, and then rotated or flipped."""

    size: Size
    transpose: Image.Transpose | None = None

    def apply(self, image: Image.Image) -> Image.Image:
        if image.size != self.size:
            image = image.resize(self.size)
        return image if self.transpose is None else image.transpose(self.transpose)


def as_shown(image: Image.Image, background: Colour) -> Image.Image:
    """Returns the image as a viewer shows it. That may be `image` itself, unchanged."""
    image, transform = load(image)
    return transform.apply(opaque(image, background))


def load(image: Image.Image) -> tuple[Image.Image, DisplayTransform]:
    """Decodes an image. Returns it with at most 8 bits per value, and its display transform."""
    raw_mode = next((tile.args for tile in getattr(image, "tile", ())), None)
    size = shown_size(image)
    image.load()  # This is also when a TIFF turns itself upright, and drops the tag.
    if not image.width or not image.height:
        raise InputError("the image has no pixels")
    transpose = None
    with contextlib.suppress(Exception):  # Viewers ignore damaged metadata.
        transpose = UPRIGHT.get(image.getexif().get(ORIENTATION, 1))
    has_key = "transparency" in image.info and image.mode != "P"
    if has_key or image.mode.startswith(("I", "F")):
        from glisk.media import depth  # It needs NumPy, which would double a worker's size.

        image = depth.eight_bits(image, raw_mode)
    return image, DisplayTransform(size, transpose)


def shown_size(image: Image.Image) -> Size:
    """Returns the size at which the pixels are square. It needs only the file's header."""
    if not isinstance(image, ImageFile):  # It may have been stretched already.
        return image.size
    keys = ("dpi", "jfif_density", "aspect", "resolution")
    try:
        across, down = map(float, next(image.info[key] for key in keys if key in image.info))
    except (StopIteration, TypeError, ValueError):
        return image.size
    if getattr(image, "tag_v2", {}).get(ORIENTATION) in (5, 6, 7, 8):  # A TIFF's size is upright.
        across, down = down, across
    return square_size(image.size, across, down)


def square_size(size: Size, across: float, down: float) -> Size:
    """Stretches the coarser side of an image that has so many pixels to the inch."""
    width, height = size
    if across > 0 and MIN_PIXEL_ASPECT < down / across <= MAX_PIXEL_ASPECT:
        return round(width * down / across), height
    if down > 0 and MIN_PIXEL_ASPECT < across / down <= MAX_PIXEL_ASPECT:
        return width, round(height * across / down)
    return size


def opaque(image: Image.Image, background: Colour) -> Image.Image:
    """Returns an image of up to 8 bits in RGB, with the background behind any transparency."""
    if image.mode == "CMYK":
        image = _from_cmyk(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
    blended = Image.new("RGB", image.size, background)
    blended.paste(rgba, mask=rgba)
    return blended


def _from_cmyk(image: Image.Image) -> Image.Image:
    """Converts inks through their profile. RGB profiles are ignored, as in the references."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            inks = io.BytesIO(profile)
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image
