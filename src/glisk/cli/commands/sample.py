"""glisk sample"""

import argparse
import io
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from glisk.tasks.output.files import is_stream
from glisk.tasks.output.guard import GuardedOutput


def draw_ticket(number: int) -> Image.Image:
    picture = Image.new("RGB", (800, 400), "#1d3557")
    draw = ImageDraw.Draw(picture)
    draw.rounded_rectangle((40, 40, 760, 360), 28, "#fdf6e3")
    draw.text((400, 110), "TICKET NUMBER", "#1d3557", ImageFont.load_default(48), "mm")
    draw.text((400, 245), str(number), "#c1121f", ImageFont.load_default(160), "mm")
    return picture


def run(arguments: argparse.Namespace) -> None:
    path = Path(arguments.output)
    content = io.BytesIO()
    draw_ticket(4217).save(content, "PNG")
    # It is the same every time, so it needs no record.
    output = GuardedOutput(path, arguments.overwrite, is_text=False)
    output.write(content.getvalue(), is_recorded=False)
    if not is_stream(path):
        print(path)
