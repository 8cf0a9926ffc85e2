"""Tells a picture's or a document's format from its first bytes."""

import re

# Not all that Pillow knows: some of its formats run outside programs. The first that fits counts.
SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"(II|MM)([*+]\0|\0[*+])",
    "BMP": rb"BM",
    "AVIF": rb"....ftyp(avi[fs]|m(if|sf)1.{0,48}avif)",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n",
    "PPM": rb"P[0-6fy]",
    "PDF": rb".*%PDF-",  # Readers accept a kilobyte of anything before it.
}
ANIMATED = {"GIF", "WEBP", "PNG", "AVIF"}


def format_of(head: bytes) -> str | None:
    """Returns Pillow's name for the format that a file starts like, or "PDF"."""
    fitting = (name for name, start in SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(fitting, None)
