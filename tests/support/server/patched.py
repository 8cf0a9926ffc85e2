"""Runs `glisk` after a pickled function on stdin: python -m support.server.patched ARGUMENT ..."""

import os
import pickle
import sys

from glisk.cli import main

if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # A patch imports NumPy before `main` does.
    patch = pickle.load(sys.stdin.buffer)
    patch()
    sys.exit(main())
