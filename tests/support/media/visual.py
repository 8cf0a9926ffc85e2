"""Images and videos, made on the spot."""

import base64
import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from glisk.debug.verification import VideoCase
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits


def picture(width, height, seed=0):
    """Smooth colours with grain, so that both resizing and position matter."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), int)
    return Image.fromarray(
        (smooth + rng.integers(-20, 21, smooth.shape)).clip(0, 255).astype(np.uint8)
    )


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(content, mime="image/png"):
    content = encoded(content) if isinstance(content, Image.Image) else content
    return f"data:{mime};base64,{base64.b64encode(content).decode()}"


def image_part(content, **more):
    return {"type": "image_url", "image_url": {"url": data_url(content), **more}}


def video_part(content):
    return {"type": "video_url", "video_url": {"url": data_url(content, "video/mp4")}}


def write_video(
    target,
    frames,
    fps=10,
    *,
    codec="libx264",
    container="mp4",
    times=None,
    rotation=0,
    flags=None,
    **options,
):
    """`times` are presentation times in seconds. The codec "png" is lossless."""
    with av.open(
        target, "w", format=container, options={"movflags": flags} if flags else {}
    ) as out:
        stream = out.add_stream(codec, rate=Fraction(fps).limit_denominator(1001), options=options)
        stream.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 30_000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(frames):
            if index == 0:
                stream.width, stream.height = image.size
            frame = av.VideoFrame.from_image(image)
            if times:
                frame.pts, frame.time_base = round(times[index] * 30_000), Fraction(1, 30_000)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())


def video(frames, fps=10, **options):
    file = io.BytesIO()
    write_video(file, frames, fps, **options)
    return file.getvalue()


def movie(width, height, count, fps, seed=0):
    """A square moves over a still background."""
    frames = []
    for index in range(count):
        frame = picture(width, height, seed)
        frame.paste(picture(24, 24, seed + index + 1), (index * 11 % width, index * 7 % height))
        frames.append(frame)
    return VideoCase(frames, fps)


def user(*parts):
    """A one-turn conversation for the library."""
    return [
        {"role": "user", "content": [p.content if isinstance(p, VideoCase) else p for p in parts]}
    ]


def text_pdf(pages, size=(200, 100)):
    """A PDF with a text layer. Each page is a string of lines, in Helvetica."""
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    kids = []
    for text in pages:
        lines = " ".join(f"({line}) '" for line in text.split("\n"))
        stream = f"BT /F 12 Tf 16 TL 30 {size[1] - 20} Td {lines} ET"
        objects.append(f"<</Length {len(stream)}>>stream\n{stream}\nendstream")
        objects.append(
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {size[0]} {size[1]}]"
            f"/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects)} 0 R>>"
        )
        kids.append(f"{len(objects)} 0 R")
    objects[1] = f"<</Type/Pages/Kids[{' '.join(kids)}]/Count {len(kids)}>>"
    body = "".join(f"{number} 0 obj\n{item}\nendobj\n" for number, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


def shown(content, background=(255, 255, 255), **limits):
    """The pixels of a file's pages."""
    blob, limits = Blob(content), MediaLimits(**limits)
    pages = [
        files.open_page(blob, page, background, limits) for page in files.pages_of(blob, limits)
    ]
    assert all(page.mode == "RGB" for page in pages)
    return np.squeeze(pages).astype(int)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif
