"""Says how to add one of Glisk's extras to this very installation."""

import shlex
import sys
from importlib.util import find_spec


def install_command(extra: str) -> str:
    """Returns a command that works from any shell, whether pip, pipx or uv installed Glisk.

    Both installers keep the Glisk that is there, wherever it came from, and add what it lacks.
    """
    python = shlex.quote(sys.executable)
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install -p {python}"
    return f"{installer} 'glisk[{extra}]'"
