"""Standard input, which a command reads only when it is asked to."""

import contextlib
import logging
import os
import select
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from glisk.config.defaults import STDIN
from glisk.errors import InputError, LimitError
from glisk.tasks.output.files import write_errors

log = logging.getLogger(__name__)

NOTICE_SECONDS = 2
BLOCK_BYTES = 1 << 20


def is_piped() -> bool:
    """Returns whether stdin is a pipe, a socket or a file, and not a terminal or /dev/null."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):  # It is closed, or has no descriptor.
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISREG(mode)


@contextlib.contextmanager
def saved_if_named(names: Sequence[str], max_bytes: int) -> Iterator[Path | None]:
    """Yields a private temporary copy of stdin if `names` has "-". Otherwise a pipe is ignored."""
    if STDIN not in names:
        if is_piped():
            log.warning("The piped input is not read; name it as - among the files.")
        yield None
        return
    if names.count(STDIN) > 1:
        raise InputError("stdin can be read only once, but - is given twice")
    if sys.stdin is None:
        raise InputError("stdin is closed")
    with tempfile.TemporaryDirectory(prefix="glisk-") as folder:
        path = Path(folder) / "stdin"
        with write_errors(path), path.open("wb") as file:
            for block in _blocks():
                file.write(block)
                if file.tell() > max_bytes:
                    raise LimitError(f"stdin is over the limit of {max_bytes:,} bytes")
        yield path


@contextlib.contextmanager
def relayed() -> Iterator[Path]:
    """Yields a named pipe through which a worker can read stdin as it comes."""
    if not is_piped():
        raise InputError("nothing is piped to stdin")
    with tempfile.TemporaryDirectory(prefix="glisk-") as folder:
        path = Path(folder) / "stdin"
        os.mkfifo(path)
        threading.Thread(target=_relay, args=[path], daemon=True).start()
        yield path


def _relay(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as pipe:
        while block := os.read(sys.stdin.fileno(), BLOCK_BYTES):
            pipe.write(block)


def _blocks() -> Iterator[bytes]:
    """Yields stdin's bytes. Says once that it is waiting, if the writer is slow."""
    descriptor = sys.stdin.fileno()
    has_told = False
    while True:
        if not (has_told or select.select([descriptor], [], [], NOTICE_SECONDS)[0]):
            log.warning("Waiting for stdin to end. If it has nothing for Glisk, add </dev/null.")
            has_told = True
        if not (block := os.read(descriptor, BLOCK_BYTES)):
            return
        yield block
