"""Tells an image's or a document's format from its first bytes."""

import re

_GAP = rb"(\s|#[^\r\n]*[\r\n])+"  # Between the numbers of a PPM's header.
_PPM_SIZE = rb"%b\d+%b\d+" % (_GAP, _GAP)
_PPM_MAGIC = rb"(P[2356f]|P0CMYK|Py(P|RGBA|CMYK))"
# Each goes far enough to rule out a text that starts with "BMW" or "Python", or speaks of PDFs.
# Pillow knows more formats, but some of those run outside programs. The first match decides.
SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a(?![\t\n\r -~]{7})",
    "TIFF": rb"(II|MM)([*+]\0|\0[*+])",
    "BMP": rb"BM.{12}.\0\0\0",  # The size of its second header.
    "AVIF": rb"....ftyp(avi[fs]|m(if|sf)1.{0,48}avif)",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n",
    "PPM": b"|".join(
        [
            rb"P1%b%b[01]" % (_PPM_SIZE, _GAP),
            rb"P4%b\s" % _PPM_SIZE,
            rb"%b%b%b[-+]?\d" % (_PPM_MAGIC, _PPM_SIZE, _GAP),
            rb"(?=.{1000})P[1-6f]%b#[^\r\n]*\s*\Z" % _GAP,  # Its comments outlast the head.
        ]
    ),
    # Readers accept a kilobyte of anything before it.
    "PDF": rb"(\xef\xbb\xbf)?\s*%PDF-|.*%PDF-\d\.\d\s*(%|\d+\s+\d+\s+obj)|.{1000,}%PDF-",
}
# Microsoft's formats, new and old, OpenDocument, and RTF.
OFFICE = re.compile(
    rb"PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|word/|xl/|ppt/|mimetypeapplication/vnd\.oasis)"
    rb"|\xd0\xcf\x11\xe0|\{\\rtf",
    re.DOTALL,
)
ANIMATED = {"GIF", "WEBP", "PNG", "AVIF"}


def format_of(head: bytes) -> str | None:
    """Returns Pillow's name for the format that a file starts like, or "PDF"."""
    fitting = (name for name, start in SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(fitting, None)
