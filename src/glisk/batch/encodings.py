"""Tells the encoding of a text file."""

import functools
import io
import logging

import chardet

from glisk.errors import InputError

log = logging.getLogger(__name__)

# What spreadsheets commonly write. Given every encoding, the detector misreads short cp1252 files.
ENCODINGS = "ascii utf-8 utf-8-sig utf-16 cp1252 cp1251 gb18030 cp932".split()
ADVICE = "save it as UTF-8, or name its --encoding"


def detect_encoding(data: bytes) -> str:
    """Returns the likeliest encoding."""
    detected = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)
    return detected["encoding"] or "utf-8"


def guess_encoding(name: str, data: bytes) -> str:
    """A code page is only a guess, so the user is told of it."""
    encoding = detect_encoding(data)
    if not encoding.lower().startswith(("ascii", "utf")):
        _warn_of_code_page(name, encoding)
    return encoding


def read_text(name: str, data: bytes, encoding: str | None) -> str:
    """Returns it with plain line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding or guess_encoding(name, data)).read()
    except UnicodeError as error:
        raise InputError(f"it is not readable text; {ADVICE}") from error


@functools.cache  # A batch reads its manifest several times.
def _warn_of_code_page(name: str, encoding: str) -> None:
    log.warning("%s is read as %s; if that is wrong, name its --encoding", name, encoding)
