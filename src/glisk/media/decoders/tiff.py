"""A TIFF's pages, and the pixels of those that Pillow cannot read or would clip."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from glisk.errors import InputError
from glisk.media.appearance import ORIENTATION, UPRIGHT, DisplayTransform, Size, square_size
from glisk.media.bands import ImageHeader
from glisk.media.blob import Blob
from glisk.media.depth import Levels, PixelSamples, find_levels, full_levels, scaled
from glisk.media.limits import require_at_most

CAMERA_BITS = 14  # The most that a camera stores in 16 bits without scaling it up.
MODES = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "RGB",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
    PHOTOMETRIC.ICCLAB: "LAB",
}
ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def pages(blob: Blob, limit: int) -> list[int]:
    """Returns the indices of a TIFF's pages, less its thumbnails and masks."""
    indices = []
    with blob.open() as file, tifffile.TiffFile(file) as tiff:
        for index, entry in enumerate(tiff.pages):
            page = entry.aspage()
            if index == 0 or not (page.is_reduced or page.is_mask):
                indices.append(index)
            require_at_most(len(indices), limit, "pages")
        file.seek(tiff.pages.next_page_offset or 0)
        if not indices or any(file.read(tiff.tiff.offsetsize)):
            raise InputError(f"the TIFF image is damaged: page {len(indices) + 1} is missing")
    return indices


def header(blob: Blob, index: int) -> ImageHeader:
    with _page(blob, index) as page:
        size = page.imagewidth, page.imagelength
        # As they are stored and decompressed, and then as bytes.
        sample_bytes = 2 * -(-_bits(page) // 8) + 2
        return ImageHeader(size, _shown_size(page), sample_bytes * page.samplesperpixel + 4)


def load(blob: Blob, index: int) -> tuple[Image.Image, DisplayTransform]:
    with _page(blob, index) as page:
        if page.photometric not in MODES:
            name = getattr(page.photometric, "name", page.photometric)
            raise InputError(f"a TIFF whose photometric interpretation is {name} is not supported")
        if page.imagedepth > 1:
            raise InputError("a TIFF whose page is a volume is not supported")
        samples, bits = _samples(blob, index, page)
        image = _colours(samples, bits, page)
        image.info["icc_profile"] = page.iccprofile
        if page.extrasamples and page.extrasamples[0] in ALPHAS:
            image = _with_alpha(image, samples[..., -len(page.extrasamples)], bits, page)
        transpose = UPRIGHT.get(page.tags.valueof(ORIENTATION))
        return image, DisplayTransform(_shown_size(page), transpose)


@contextlib.contextmanager
def _page(blob: Blob, index: int) -> Iterator[TiffPage]:
    with blob.open() as file, tifffile.TiffFile(file) as tiff:
        yield tiff.pages[index].aspage()


def _bits(page: TiffPage) -> int:
    return int(np.max(page.bitspersample))


def _shown_size(page: TiffPage) -> Size:
    size = page.imagewidth, page.imagelength
    with contextlib.suppress(Exception):  # Viewers ignore damaged metadata.
        size = square_size(size, *page.resolution)
    return size


def _samples(blob: Blob, index: int, page: TiffPage) -> tuple[PixelSamples, int]:
    """Returns [rows, columns, samples] and their bit depth.

    tifffile knows every type of sample, and OpenImageIO every compression. tifffile's own codecs
    would add 80 MB to an install.
    """
    ends = np.add(page.dataoffsets, page.databytecounts)
    if ends.max() > page.parent.filehandle.size:
        raise InputError("the TIFF image is damaged: it is cut off")
    try:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    except (ImportError, NotImplementedError, ValueError):
        samples = _decompressed(blob, index)
        return samples, 8 * samples.itemsize
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    return abs(samples) if samples.dtype.kind == "c" else samples, _bits(page)


def _decompressed(blob: Blob, index: int) -> PixelSamples:
    import OpenImageIO

    library: Any = OpenImageIO
    library.attribute("threads", 1)
    as_stored = library.ImageSpec()
    as_stored["oiio:RawColor"] = 1
    as_stored["oiio:UnassociatedAlpha"] = 1
    with tempfile.TemporaryFile() as copy, blob.open() as file:  # It reads only files.
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        reader = library.ImageInput.create("tiff")
        reader = reader.open(f"/dev/fd/{copy.fileno()}", as_stored)
        if reader is None:
            raise InputError(f"the TIFF image cannot be read: {library.geterror():.200}")
        channels = reader.spec(index).nchannels
        samples: PixelSamples | None = reader.read_image(index, 0, 0, channels, library.UNKNOWN)
        if samples is None:
            raise InputError(f"the TIFF image cannot be read: {reader.geterror():.200}")
    return samples


def _colours(samples: PixelSamples, bits: int, page: TiffPage) -> Image.Image:
    mode = MODES[PHOTOMETRIC(page.photometric)]
    values = samples[..., : Image.getmodebands(mode)]
    if page.photometric == PHOTOMETRIC.PALETTE:
        if samples.shape[-1] < 3:  # OpenImageIO looks the colours up itself.
            values = np.asarray(page.colormap).T[samples[..., 0]]
        values = scaled(values, full_levels(8 * values.itemsize))
    elif mode == "LAB":
        values = _lab(values, bits, is_signed=page.photometric == PHOTOMETRIC.CIELAB)
    elif mode in ("L", "RGB"):
        values = scaled(values, find_levels(values, bits, CAMERA_BITS))
    else:
        values = scaled(values, _fixed_levels(values, bits))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        values = ~values
    return Image.frombytes(mode, (page.imagewidth, page.imagelength), values)


def _fixed_levels(samples: PixelSamples, bits: int) -> Levels:
    """Returns the levels of inks or of alpha, which must not be stretched."""
    if samples.dtype.kind == "f":
        return Levels(0, next((top for top in (1, 100) if not np.nanmax(samples) > top), 255))
    return full_levels(bits - (samples.dtype.kind == "i"))


def _lab(samples: PixelSamples, bits: int, *, is_signed: bool) -> PixelSamples:
    """Returns bytes as Pillow reads them, with a and b in two's complement."""
    if samples.dtype.kind == "f":
        lightness = scaled(samples[..., :1], Levels(0, 100))
        values = np.dstack([lightness, scaled(samples[..., 1:], Levels(-128, 128))])
        is_signed = False
    else:
        values = scaled(samples.view(f"u{samples.itemsize}"), full_levels(bits))
    if not is_signed:
        values[..., 1:] ^= 128
    return values


def _with_alpha(
    image: Image.Image, samples: PixelSamples, bits: int, page: TiffPage
) -> Image.Image:
    alpha = Image.fromarray(scaled(samples, _fixed_levels(samples, bits)))
    mode = "RGBa" if page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA else "RGBA"
    return Image.merge(mode, [*image.convert("RGB").split(), alpha])
