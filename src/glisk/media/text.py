"""Reads text files, in whatever encoding they were saved."""

import functools
import io
import logging
from pathlib import Path

from glisk.errors import InputError
from glisk.media.blob import Blob
from glisk.media.limits import require_at_most

log = logging.getLogger(__name__)

# What spreadsheets commonly write. Given every encoding, the detector misreads short cp1252 files.
ENCODINGS = "ascii utf-8 utf-8-sig utf-16 cp1252 cp1251 gb18030 cp932".split()
SUFFIXES = (".txt", ".md", ".markdown", ".rst")
MAX_TEXT_BYTES = 64 << 20  # Far more than any model's context.
SAMPLE_BYTES = 1 << 20
ADVICE = "save it as UTF-8, or name its --encoding"


def has_text_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def encoding_sample(path: Path) -> bytes:
    """Returns the first block of a file's lines that is not all ASCII, or else the last block."""
    block = b""
    with path.open("rb") as file:
        while block.isascii() and (lines := file.readlines(SAMPLE_BYTES)):
            block = b"".join(lines)
    return block


def detect_encoding(data: bytes) -> str | None:
    """Returns the likeliest encoding, or None if the bytes are not text."""
    import chardet

    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"]


def guess_encoding(name: str, data: bytes) -> str:
    """Returns the likeliest encoding. A code page is only a guess, so the user is told of it."""
    encoding = detect_encoding(data) or "utf-8"
    if not encoding.lower().startswith(("ascii", "utf")):
        _warn_of_code_page(name, encoding)
    return encoding


def read_text(name: str, blob: Blob, encoding: str | None) -> str:
    """Returns a file's text, with plain line ends."""
    with blob.open() as file:
        require_at_most(file.seek(0, io.SEEK_END), MAX_TEXT_BYTES, "bytes of text")
    data = blob.read()
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding or guess_encoding(name, data)).read()
    except UnicodeError as error:
        raise InputError(f"it is not readable text; {ADVICE}") from error


@functools.cache  # A batch reads its manifest several times.
def _warn_of_code_page(name: str, encoding: str) -> None:
    log.warning("%s is read as %s; if that is wrong, name its --encoding", name, encoding)
