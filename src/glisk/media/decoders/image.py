"""Decodes an image. If Pillow cannot, it tries without the metadata, or with another library."""

import contextlib
import functools
import io
import itertools
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

from PIL import Image

from glisk.errors import GliskError, TransientError
from glisk.media import appearance, bands
from glisk.media.appearance import Colour, DisplayTransform
from glisk.media.bands import ImageHeader
from glisk.media.blob import Blob
from glisk.media.decoders import jpeg
from glisk.media.formats import format_of
from glisk.utils.extras import install_command

Result = TypeVar("Result")

# Measured by benchmarks/decoding_memory.py. Other formats take only their two RGB copies.
PEAK_BYTES_PER_PIXEL = {"WEBP": 18, "AVIF": 18, "HEIF": 14, "JPEG2000": 26}
HIGH_DEPTH_BYTES_PER_PIXEL = 14
BITS_PER_SAMPLE = 258
SAMPLE_FORMAT = 339
PNG_SIGNATURE_BYTES = 8
PNG_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT"}
PNG_DISPLAY_CHUNKS = ((b"eXIf", b"pHYs"), (b"eXIf",), (b"pHYs",), ())
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
RIFF_HEADER_BYTES = 12
WEBP_PIXELS = {b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"}


def _repaired_png(data: bytes) -> Iterator[bytes]:
    """Yields a PNG rebuilt from the chunks that a viewer needs, with less metadata each time."""
    for wanted in PNG_DISPLAY_CHUNKS:
        kept = [data[:PNG_SIGNATURE_BYTES]]
        at = PNG_SIGNATURE_BYTES
        while at + 8 <= len(data):
            size, kind = struct.unpack_from(">I4s", data, at)
            chunk = data[at : at + size + 12]
            is_intact = zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
            if kind in PNG_PIXELS or (kind in wanted and is_intact):
                kept.append(chunk)
            at += len(chunk)
        yield b"".join([*kept, PNG_END])


def _repaired_webp(data: bytes) -> Iterator[bytes]:
    kept = [b"WEBP"]
    at = RIFF_HEADER_BYTES
    while at + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, at)
        chunk = data[at : at + 8 + size]
        if kind in WEBP_PIXELS or (kind == b"EXIF" and len(chunk) == 8 + size):
            kept.append(chunk + bytes(size % 2))
        at += len(chunk) + size % 2
    yield b"".join([b"RIFF", struct.pack("<I", sum(map(len, kept))), *kept])


# Each yields versions of a file with less metadata, or with a missing end marker added.
REPAIRERS: dict[str | None, Callable[[bytes], Iterator[bytes]]] = {
    "JPEG": jpeg.repaired,
    "JPEG2000": lambda data: iter([data.removesuffix(b"\xff") + jpeg.END]),
    "PNG": _repaired_png,
    "WEBP": _repaired_webp,
}


def header(blob: Blob, page: int) -> ImageHeader:
    if format_of(blob.head) == "TIFF" and not _is_plain_tiff(blob, page):
        from glisk.media.decoders import tiff

        return tiff.header(blob, page)
    return with_image(blob, page, _header)


def decode(
    blob: Blob, page: int, background: Colour, enough_side: int | None = None
) -> bands.Parts:
    yield from bands.split(*_load(blob, page, enough_side), background)


def with_image(blob: Blob, page: int, use: Callable[[Image.Image], Result]) -> Result:
    """Calls `use` on the opened image. If that fails, it tries repaired versions of the file."""
    name = format_of(blob.head)
    errors = []
    for file in itertools.chain([blob.open()], _repaired(blob)):
        try:
            image = _open(name, file)
            image.seek(page)
            return use(image)
        except (GliskError, MemoryError):
            raise
        except Exception as error:
            errors.append(error.with_traceback(None))
    raise errors.pop(0)


def _repaired(blob: Blob) -> Iterator[BinaryIO]:
    if repair := REPAIRERS.get(format_of(blob.head)):
        yield from map(io.BytesIO, repair(blob.read()))


def _open(name: str | None, file: BinaryIO) -> Image.Image:
    _prepare_pillow(name)
    return Image.OPEN[str(name)][0](file, "")


@functools.cache
def _prepare_pillow(name: str | None) -> None:
    Image.MAX_IMAGE_PIXELS = None  # It would refuse large phone photos. We have our own limits.
    Image.preinit()
    if name == "HEIF":
        try:
            import pillow_heif
        except ImportError as error:
            raise TransientError(f"HEIC needs an extra: {install_command('heic')}") from error
        pillow_heif.register_heif_opener()
    elif name not in Image.OPEN:
        Image.init()


def _header(image: Image.Image) -> ImageHeader:
    peak = PEAK_BYTES_PER_PIXEL.get(str(image.format), 0)
    if image.info.get("progressive"):
        peak = 4 + 2 * len(image.getbands())  # The decoder holds every coefficient.
    if image.mode.startswith(("I", "F")) or "transparency" in image.info:
        peak = max(peak, HIGH_DEPTH_BYTES_PER_PIXEL)
    return ImageHeader(image.size, appearance.shown_size(image), peak)


def _load_reduced(side: int, image: Image.Image) -> tuple[Image.Image, DisplayTransform]:
    image.draft(None, (side, side))
    return appearance.load(image)


def _load(blob: Blob, page: int, enough_side: int | None) -> tuple[Image.Image, DisplayTransform]:
    if enough_side and format_of(blob.head) == "JPEG":
        return with_image(blob, page, functools.partial(_load_reduced, enough_side))
    if format_of(blob.head) != "TIFF":
        return with_image(blob, page, appearance.load)
    if _is_plain_tiff(blob, page):
        with contextlib.suppress(OSError, ValueError):  # Pillow lacks some layouts of planes.
            return with_image(blob, page, appearance.load)
    from glisk.media.decoders import tiff

    return tiff.load(blob, page)


def _is_plain_tiff(blob: Blob, page: int) -> bool:
    """Returns whether Pillow opens it, and its samples are unsigned bytes or less."""
    try:
        tags = with_image(blob, page, lambda image: getattr(image, "tag_v2", {}))
        return max(tags.get(BITS_PER_SAMPLE, [1])) <= 8 and 2 not in tags.get(SAMPLE_FORMAT, [1])
    except Exception:
        return False
