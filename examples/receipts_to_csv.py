"""Draws some receipts, then turns the folder into a table with `glisk batch`.

    python examples/receipts_to_csv.py FOLDER [--count 20] [flags for glisk batch]

With receipts of your own, only the command that this prints is needed.
"""

import argparse
import datetime
import random
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SHOPS = ["Harbour Bakery", "Corner Grocer", "North Hardware", "Green Cafe", "City Books"]
GOODS = ["Bread", "Coffee", "Notebook", "Apples", "Batteries", "Soap", "Tea"]


def draw_receipt(seed):
    """The picture, and what is on it."""
    rng = random.Random(seed)
    shop = rng.choice(SHOPS)
    date = datetime.date(2026, rng.randint(1, 12), rng.randint(1, 28))
    cents = {name: rng.randint(80, 1999) for name in rng.sample(GOODS, 3)}
    receipt = Image.new("RGB", (512, 512), "#fffdf7")
    draw, large, small = (
        ImageDraw.Draw(receipt),
        ImageFont.load_default(44),
        ImageFont.load_default(30),
    )
    draw.text((256, 60), shop, "black", large, "mm")
    draw.text((256, 120), f"Date: {date:%d/%m/%Y}", "black", small, "mm")
    for row, (name, price) in enumerate([*cents.items(), ("TOTAL", sum(cents.values()))]):
        y, font = (400, large) if name == "TOTAL" else (190 + 50 * row, small)
        draw.text((50, y), name, "black", font)
        draw.text((462, y), f"{price / 100:.2f}", "black", font, "ra")
    draw.line((50, 370, 462, 370), "black", 2)
    return receipt, {"shop": shop, "date": date.isoformat(), "total": sum(cents.values()) / 100}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=20)
    args, flags = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for number in range(args.count):
        draw_receipt(number)[0].save(args.folder / f"receipt-{number:02}.png")
    command = ["glisk", "batch", str(args.folder), "--output", str(args.folder / "receipts.csv")]
    command += ["--fields", "shop,date:date,total:number", "--date-order", "DMY", "--confidence"]
    command += ["--max-image-tokens", "64", *flags]  # These receipts are small: one tile will do.
    print(shlex.join(command), flush=True)
    sys.exit(subprocess.call([sys.executable, "-m", *command]))
