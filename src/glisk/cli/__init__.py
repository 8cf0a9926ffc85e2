"""The `glisk` command. Each subcommand imports what it needs only when it runs."""

import errno
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from glisk.cli.arguments import parse
from glisk.errors import GliskError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    # NumPy multiplies no matrices here, but its BLAS would start a spinning thread per core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may not have every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("glisk")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        command = _import_command(arguments.command, owns_process=argv is None)
        status: int | None = command.run(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except GliskError as error:
        print(f"glisk: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `glisk ask ... | head`.
        _discard_stdout()
        return 141
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        name = error.filename or "the output"
        print(f"glisk: cannot write {name}: {error.strerror}", file=sys.stderr)
        _discard_stdout()
        return 1
    return status or 0


def _import_command(name: str, *, owns_process: bool) -> ModuleType:
    """Imports a command with the garbage collector paused, which saves a fifth of that time."""
    gc.disable()
    try:
        return importlib.import_module(f"glisk.cli.commands.{name}")
    finally:
        if owns_process:  # Later collections, and the one at exit, need not walk the modules.
            gc.freeze()
        gc.enable()


def _discard_stdout() -> None:
    """Drops what stdout could not take, of which Python would complain again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
