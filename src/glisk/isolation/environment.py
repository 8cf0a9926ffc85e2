"""The environment of the Python processes that Glisk starts."""

import os
import sys


def child_environment() -> dict[str, str]:
    """Returns an environment in which a child finds the same modules as this process."""
    folders = [entry for entry in sys.path if isinstance(entry, str)]  # Imports skip the others.
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
