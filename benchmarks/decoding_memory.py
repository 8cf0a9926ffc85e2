"""What each format takes while it is decoded, beside what it reserves of the pixel budget; and what
a request's body takes while it is read.

Each case has a new server, whose workers are counted with it. Fails if a format takes more than it
reserves. Needs the `test` extra.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image
from tree_memory import watching

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import tiny
from support.checkpoints.families import FAMILIES
from support.media import awkward
from support.media.visual import data_url, encoded, picture, text_pdf, user, video
from support.server.serving import serve

from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.blob import Blob
from glisk.utils.interrupts import never_interrupt

SIDE = 4000


def floats(image):
    return awkward.tiff(np.asarray(image, np.float32) / 255, compression="zlib")


def clip(image):
    frames = (image.rotate(turn) for turn in range(20))
    return video(frames, preset="ultrafast", refs="16", bf="3")


FORMATS = {
    "JPEG": lambda image: encoded(image, "JPEG"),
    "progressive JPEG": lambda image: encoded(image, "JPEG", progressive=True, subsampling=0),
    "CMYK JPEG": lambda image: encoded(image.convert("CMYK"), "JPEG"),
    "PNG": lambda image: encoded(image, compress_level=1),
    "RGBA PNG": lambda image: encoded(image.convert("RGBA"), compress_level=1),
    "16-bit PNG": lambda image: encoded(image.convert("L").convert("I;16"), compress_level=1),
    "GIF": lambda image: encoded(image.convert("L"), "GIF"),
    "TIFF": lambda image: encoded(image, "TIFF", compression="tiff_lzw"),
    "float TIFF": lambda image: floats(image.convert("L")),
    "float RGB TIFF": floats,
    "WebP": lambda image: encoded(image.convert("RGBA"), "WEBP", method=0),
    "lossless WebP": lambda image: encoded(image, "WEBP", lossless=True, method=0, quality=0),
    "AVIF": lambda image: encoded(image, "AVIF", speed=10, subsampling="4:4:4"),
    "HEIC": lambda image: encoded(image, "HEIF", enc_params={"preset": "ultrafast"}),
    "RGBA JPEG 2000": lambda image: encoded(image.convert("RGBA"), "JPEG2000", quality_layers=[50]),
    "PDF": lambda image: text_pdf(["A page."], [side * 72 / 200 for side in image.size]),
    "H.264": clip,
}


def growth(server, body):
    """Returns the bytes that the server and its workers grow by while they read the request."""
    with watching(server.process.pid) as memory:
        server.http.post("/tokenize", content=body).raise_for_status()
    return memory.peak - memory.before


def body_of(url, **more):
    part = {"type": "file", "file": {"file_data": url}}
    return json.dumps({"messages": user(part)} | more, ensure_ascii=False).encode()


def reserved_bytes(path):
    blob = Blob(path)
    if files.is_still(blob):
        return files.StoredImage(blob, 0, files.DEFAULT_LIMITS, never_interrupt).peak_bytes
    return files.open_video(blob, WHITE, files.DEFAULT_LIMITS, never_interrupt).peak_bytes


def formats(model, folder):
    """Returns the names of those that took more than they reserved."""
    large = picture(500, 500).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    flags = "--allowed-local-media-path", folder, "--max-image-tokens", 16
    over = []
    for name, make in FORMATS.items():
        (folder / "small").write_bytes(make(picture(64, 64)))
        (folder / "large").write_bytes(make(large))
        with serve(model, *flags) as server:
            growth(server, body_of((folder / "small").as_uri()))
            taken = growth(server, body_of((folder / "large").as_uri()))
        reserved = reserved_bytes(folder / "large")
        print(f"{name}: {taken / SIDE**2:.1f} bytes a pixel, of {reserved / SIDE**2:.1f} reserved")
        if taken > reserved:
            over.append(name)
    return over


def bodies(model):
    url = data_url(encoded(picture(64, 64)) + bytes(150_000_000))
    wrapped = "\n".join(url[at : at + 76] for at in range(0, len(url), 76))
    cases = {
        "base64": body_of(url),
        "base64 beside an emoji": body_of(url, user="🙂"),
        "base64 in lines": body_of(wrapped),
        "2 million JSON values": body_of(data_url(picture(8, 8)), metadata=[[[]]] * 660_000),
    }
    for name, body in cases.items():
        with serve(model) as server:
            growth(server, body_of(data_url(picture(9, 9))))
            taken = growth(server, body)
        print(f"A body of {name}: {taken / 1e6:.0f} MB, {taken / len(body):.1f} times its size")


if __name__ == "__main__":
    pillow_heif.register_heif_opener()
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as folder:
        tiny.write(FAMILIES["qwen3_vl"](), Path(model))
        underrated = formats(model, Path(folder))
        bodies(model)
    sys.exit(f"These took more than they reserved: {underrated}" if underrated else 0)
