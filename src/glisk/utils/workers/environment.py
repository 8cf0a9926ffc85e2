"""The environment of the Python processes that Glisk starts."""

import os
import sys

# No child needs these.
SECRETS = {"GLISK_CAMERA_PASSWORD", "GLISK_PDF_PASSWORD", "GLISK_API_KEY", "VLLM_API_KEY"}


def child_environment() -> dict[str, str]:
    """Returns an environment in which a child finds the same modules as this process."""
    folders = [entry for entry in sys.path if isinstance(entry, str)]  # Imports skip the others.
    inherited = {name: value for name, value in os.environ.items() if name not in SECRETS}
    return inherited | {"PYTHONPATH": os.pathsep.join(folders)}
