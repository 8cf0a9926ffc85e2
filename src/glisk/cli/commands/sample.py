"""`glisk sample`, which draws an image to try."""

import argparse
import io
from pathlib import Path

from glisk.debug.sample import draw_ticket
from glisk.tasks.output.files import is_stream
from glisk.tasks.output.guard import GuardedOutput


def run(arguments: argparse.Namespace) -> None:
    path = Path(arguments.output)
    content = io.BytesIO()
    draw_ticket().save(content, "PNG")
    # It is the same every time, so it needs no record.
    output = GuardedOutput(path, arguments.overwrite, is_text=False)
    output.write(content.getvalue(), is_recorded=False)
    if not is_stream(path):
        print(path)
