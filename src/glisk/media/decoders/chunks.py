"""Rebuilds PNG and WebP files from the chunks that a viewer needs."""

import struct
import zlib
from collections.abc import Iterator

PNG_SIGNATURE_BYTES = 8
PNG_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT"}
PNG_POSES = ((b"eXIf", b"pHYs"), (b"eXIf",), (b"pHYs",), ())
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
RIFF_HEADER_BYTES = 12
WEBP_PIXELS = {b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"}


def repaired_png(data: bytes) -> Iterator[bytes]:
    for pose in PNG_POSES:
        kept = [data[:PNG_SIGNATURE_BYTES]]
        at = PNG_SIGNATURE_BYTES
        while at + 8 <= len(data):
            size, kind = struct.unpack_from(">I4s", data, at)
            chunk = data[at : at + size + 12]
            is_intact = zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
            if kind in PNG_PIXELS or (kind in pose and is_intact):
                kept.append(chunk)
            at += len(chunk)
        yield b"".join([*kept, PNG_END])


def repaired_webp(data: bytes) -> Iterator[bytes]:
    kept = [b"WEBP"]
    at = RIFF_HEADER_BYTES
    while at + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, at)
        chunk = data[at : at + 8 + size]
        if kind in WEBP_PIXELS or (kind == b"EXIF" and len(chunk) == 8 + size):
            kept.append(chunk + bytes(size % 2))
        at += len(chunk) + size % 2
    yield b"".join([b"RIFF", struct.pack("<I", sum(map(len, kept))), *kept])
