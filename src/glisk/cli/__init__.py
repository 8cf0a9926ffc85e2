"""The `glisk` command. Each subcommand imports what it needs only when it runs."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from glisk.cli.arguments import parse
from glisk.errors import GliskError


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
        command = importlib.import_module(f"glisk.cli.{arguments.command}")
        status: int | None = command.run(arguments)
    except GliskError as error:
        print(f"glisk: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `glisk ask ... | head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status or 0
