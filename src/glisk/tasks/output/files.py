"""The files that a command writes for its user: where they may go, and how they get there."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from glisk.errors import InputError
from glisk.utils.atomic import PARTIAL, atomic_file

LOCK = ".lock"
MAX_NAME_BYTES = 230  # File systems allow 255, and a hidden file beside an output adds a suffix.


class OutputRefusedError(InputError):
    """An output was left as it is. A command with other outputs can go on."""


@contextlib.contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turns an OSError into a one-line error that names the output."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def is_folder(name: str) -> bool:
    """Returns whether an output is a folder, ends in a slash, or is new and has no suffix."""
    path = Path(name).expanduser()
    with write_errors(path):
        return name.endswith(os.sep) or path.is_dir() or not (path.suffix or path.exists())


def make_folder(path: Path) -> None:
    with write_errors(path):
        path.mkdir(parents=True, exist_ok=True)


def is_stream(path: Path) -> bool:
    """Returns whether the path is a device, a FIFO or an open descriptor, as /dev/stdout is."""
    try:
        status = path.stat()
    except OSError:
        return False
    if not stat.S_ISREG(status.st_mode):
        return not stat.S_ISDIR(status.st_mode)
    return path.is_symlink() and any(
        str(name).startswith(("/dev/std", "/dev/fd/", "/proc/")) for name in (path, path.readlink())
    )


def require_not_input(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuses an output that is one of the inputs, under any name or link."""
    existing = {key: path for path in outputs if (key := _identity(path))}
    if not existing:
        return
    for source in inputs:
        if (key := _identity(source)) and (path := existing.get(key)):
            other_name = "" if path == source else f", {source}"
            raise InputError(f"the output {path} is an input{other_name}")


def _identity(path: Path) -> tuple[int, int] | None:
    """Returns a regular file's device and inode."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def real_path(path: Path) -> Path:
    """Returns the path with its links followed. Unlike `Path.resolve`, it never raises."""
    return Path(os.path.realpath(path))


def hidden_beside(path: Path, suffix: str) -> Path:
    """Returns the path of .NAME.SUFFIX, beside the file that `path` leads to."""
    real = real_path(path)
    name = os.fsencode(real.name)[:MAX_NAME_BYTES].decode(errors="ignore")
    return real.with_name(f".{name}{suffix}")


@contextlib.contextmanager
def output_lock(path: Path) -> Iterator[None]:
    """Keeps other writers from an output, which need not exist. Refuses if one has it.

    The lock is on a hidden file that lasts as long as the block, since the output's own inode
    changes when it is replaced.
    """
    if is_stream(path):
        yield
        return
    lock = hidden_beside(path, LOCK)
    with write_errors(path):
        try:
            file = _open_locked(lock)
        except BlockingIOError as error:
            raise OutputRefusedError(f"another command is writing {path}") from error
    with file:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def _open_locked(lock: Path) -> BinaryIO:
    while True:
        with contextlib.ExitStack() as stack:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            file = stack.enter_context(os.fdopen(descriptor, "r+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(descriptor)
            # Its last holder may have deleted it between the two calls.
            if _identity(lock) == (status.st_dev, status.st_ino):
                stack.pop_all()
                return file


@contextlib.contextmanager
def atomic_output(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the output's place once it is whole. Call it within `output_lock`.

    If the block raises, the output stays as it was. A symbolic link stays, and its target is
    replaced. A stream is written to directly.
    """
    with write_errors(path):
        if is_stream(path):
            with path.open("ab") as stream:
                yield stream
            return
        require_writable(path)
        partial = hidden_beside(path, PARTIAL)
        partial.unlink(missing_ok=True)  # A killed writer's.
        with atomic_file(partial, real_path(path)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            _copy_permissions(path, file.fileno())


def require_writable(path: Path) -> None:
    """Refuses a folder or a read-only file, over which a rename would fail late or not at all."""
    with write_errors(path):
        if path.is_dir():
            raise OutputRefusedError(f"cannot write {path}: {os.strerror(errno.EISDIR)}")
        if path.exists() and not os.access(path, os.W_OK):
            raise OutputRefusedError(f"cannot write {path}: {os.strerror(errno.EACCES)}")


def _copy_permissions(path: Path, descriptor: int) -> None:
    """Gives a file the output's mode and group, or else those that a new file would get."""
    if path.exists():
        status = path.stat()
    else:  # The umask cannot be read without setting it, for every thread.
        probe = hidden_beside(path, f".new{PARTIAL}")
        probe.touch()
        status = probe.stat()
        probe.unlink()
    with contextlib.suppress(OSError):  # The user may not be in that group.
        os.fchown(descriptor, -1, status.st_gid)
    with contextlib.suppress(OSError):  # FAT and some network shares have no modes.
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
