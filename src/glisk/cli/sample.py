"""glisk sample"""

import argparse
import io
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from glisk.errors import InputError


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
    try:
        if path.exists() and path.read_bytes() != content.getvalue():
            raise InputError(f"{path} exists and is something else; give another name")
        path.write_bytes(content.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    print(path)
