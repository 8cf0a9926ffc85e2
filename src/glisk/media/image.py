"""Decodes a picture to what a viewer shows: upright, opaque, 8-bit RGB."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

import numpy as np
from PIL import Image

from glisk.errors import GliskError, InputError, LimitError, one_line
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits, require_at_most

Colour: TypeAlias = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)

# Not all that Pillow knows: some of its formats run outside programs.
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "HEIF", "AVIF", "JPEG2000", "PPM"]
HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
ORIENTATION = 0x0112
SUBFILE_TYPE = 254
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@functools.cache
def _register(heic: bool) -> None:
    Image.init()
    if heic:
        with contextlib.suppress(ImportError):
            import pillow_heif

            pillow_heif.register_heif_opener()


def _is_heic(head: bytes) -> bool:
    return head[4:8] == b"ftyp" and head[8:12] in HEIC_BRANDS and b"avif" not in head[:64]


def format_of(head: bytes) -> str | None:
    """Returns the image format that a file starts like."""
    _register(_is_heic(head))
    if _is_heic(head):
        return "HEIF"
    for name in FORMATS:
        accepts = Image.OPEN[name][1] if name in Image.OPEN and name != "HEIF" else None
        if accepts and accepts(head[:16]) is True:
            return name
    return None


@contextlib.contextmanager
def opened(blob: Blob) -> Iterator[Image.Image]:
    """Yields the picture with only its header read. Errors within the block become `InputError`."""
    name = format_of(blob.head)
    if name is None:
        cause = "it is not an image in a known format" if blob.head else "the file is empty"
        raise InputError(f"{cause} (JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC or PDF is needed)")
    if name not in Image.OPEN:
        raise InputError("HEIC needs an extra: install glisk[heic], or the package pillow-heif")
    with blob.open() as file:
        try:
            yield _open(name, file)
        except GliskError:
            raise
        except Image.DecompressionBombError as error:
            raise LimitError(one_line(error)) from error
        except Exception as error:  # Damaged files make decoders raise all kinds.
            raise InputError(f"the {name} image is damaged: {one_line(error)}") from error


def _open(name: str, file: BinaryIO) -> Image.Image:
    # Not Image.open, which refuses large phone photos by a limit that is global to the process.
    return Image.OPEN[name][0](file, "")


def pages_of(blob: Blob, limits: MediaLimits) -> list[int]:
    """Returns a TIFF's frames, less its thumbnails. Of any other format, only the first."""
    if format_of(blob.head) != "TIFF":
        return [0]
    pages = [0]
    with opened(blob) as image, contextlib.suppress(EOFError):
        for frame in range(1, 2 * limits.pages + 2):
            image.seek(frame)
            if not image.getexif().get(SUBFILE_TYPE, 0) & 1:
                pages.append(frame)
        require_at_most(frame, limits.pages, "pages")
    require_at_most(len(pages), limits.pages, "pages")
    return pages


def decode(blob: Blob, page: int, background: Colour, limits: MediaLimits) -> Image.Image:
    with opened(blob) as image:
        if page:
            image.seek(page)
        require_at_most(image.width * image.height, limits.pixels, "pixels")
        return as_shown(image, background)


def as_shown(image: Image.Image, background: Colour) -> Image.Image:
    """Returns the picture upright, opaque and in RGB. It may be `image` itself, unchanged."""
    raw_mode = next((tile.args for tile in getattr(image, "tile", ())), None)
    image.load()  # This is also when a TIFF turns itself upright, and drops the tag.
    if not image.width or not image.height:
        raise InputError("the image has no pixels")
    turn = None
    with contextlib.suppress(Exception):  # Viewers ignore damaged metadata.
        turn = UPRIGHT.get(image.getexif().get(ORIENTATION, 1))
    image = _eight_bits(_with_key_as_alpha(image, raw_mode))
    if image.mode == "CMYK":
        image = _from_cmyk(image)
    if image.has_transparency_data:
        rgba = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = Image.new("RGB", image.size, background)
        image.paste(rgba, mask=rgba)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _with_key_as_alpha(image: Image.Image, raw_mode: object) -> Image.Image:
    """Applies a PNG's transparent colour, which is at the file's bit depth, not at Pillow's."""
    key = image.info.get("transparency")
    if isinstance(key, tuple) and raw_mode == "RGB;16B":
        hidden = (np.asarray(image) == [value >> 8 for value in key]).all(-1)
    elif isinstance(key, int) and (image.mode.startswith("I") or raw_mode in ("L;2", "L;4")):
        hidden = np.asarray(image) == key * {"L;2": 85, "L;4": 17}.get(str(raw_mode), 1)
    else:
        return image
    colours = np.asarray(_eight_bits(image).convert("RGB"))
    return Image.fromarray(np.dstack([colours, np.where(hidden, 0, 255).astype(np.uint8)]))


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey values to 8 bits, where Pillow would clip them."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        return Image.fromarray((values >> 8).astype(np.uint8))
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low = min(0.0, float(values.min()))
    high = float(values.max())
    # These modes have no fixed white: take the usual range that the values fit in.
    usual = [1, 256, 65536] if image.mode == "F" else [256, 65536]
    white = next((white for white in usual if high - low <= white), high - low)
    return Image.fromarray(((values - low) * (256 / white)).clip(0, 255).astype(np.uint8))


def _from_cmyk(image: Image.Image) -> Image.Image:
    """Converts inks through their profile. RGB profiles are ignored, as in the references."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            inks = io.BytesIO(profile)
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image
