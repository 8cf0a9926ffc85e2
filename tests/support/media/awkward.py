"""Files as odd programs save them, and inputs that are made to hurt."""

import io
import struct
import zlib

import av
import numpy as np
import tifffile
from PIL import Image

HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
LOSSLESS_H264 = {"codec": "libx264", "pixels": "yuv420p", "options": {"qp": "0", "bf": "0"}}


def png_chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def jpeg_segment(code, content):
    return bytes([0xFF, code]) + struct.pack(">H", len(content) + 2) + content


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def tiff_of_strip(shape, bits, strip, kind=1, photometric=1, compression=1):
    """For the depths and compressions that tifffile cannot write. `kind` is the sample format."""
    height, width, samples = (*shape, 1)[:3]
    tags = {256: width, 257: height, 258: bits, 259: compression, 262: photometric, 273: 8}
    tags |= {277: samples, 278: height, 279: len(strip), 339: kind}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    strip += bytes(len(strip) % 2)
    head = b"II*\0" + struct.pack("<I", 8 + len(strip))
    return head + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


def packed(values, bits):
    each = np.unpackbits(values.astype(">u4").view(np.uint8)).reshape(-1, 32)[:, 32 - bits :]
    return np.packbits(each.reshape(len(values), -1), axis=1).tobytes()


def lzw(data):
    file = io.BytesIO()
    Image.frombytes("L", (len(data), 1), data).save(file, "TIFF", compression="tiff_lzw")
    tags = Image.open(file).tag_v2
    return file.getvalue()[tags[273][0] :][: tags[279][0]]


def pdf(content, *more, page="", catalog="", size=(240, 120)):
    """One page. `more` are the objects from number 5 on, which is the font /F or the image /I."""
    stream = zlib.compress(content.encode("latin-1")).decode("latin-1")
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {size[0]} {size[1]}]/Contents 4 0 R{page}"
        "/Resources<</Font<</F 5 0 R>>/XObject<</I 5 0 R>>/ExtGState<</G<</ca 0.5/BM/Hue>>>>>>>>",
        f"<</Length {len(stream)}/Filter/FlateDecode>>\nstream\n{stream}\nendstream",
        *more,
    ]
    body = "".join(f"{number} 0 obj\n{item}\nendobj\n" for number, item in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>\n%%EOF\n".encode("latin-1")


def slow_pdf(shapes=50_000):
    """Some kilobytes that would take many minutes to draw."""
    return pdf("/G gs " + "0 0 m 1400 9 l 700 1400 l f\n" * shapes, size=(1400, 1400))


def greedy_pdf(strokes=1_500_000):
    """Some kilobytes that take 300 bytes for each stroke."""
    return pdf("0 0 m 1 1 l S\n" * strokes)


def slow_jpeg(side=4000, scans=100_000):
    """A progressive JPEG whose decoder passes over the whole image for every few bytes."""
    file = io.BytesIO()
    Image.new("L", (side, side)).save(file, "JPEG", progressive=True)
    whole = file.getvalue()
    return whole[:-2] + whole[whole.rindex(b"\xff\xda") : -2] * scans + whole[-2:]


def chained_schema(links):
    definitions = {
        f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(links)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{links}": {"type": "integer"}}}


def chained_grammar(links, name="r"):
    rules = "".join(f'{name}{n}: "a" {name}{n + 1}\n' for n in range(links))
    return f'start: {name}0\n{rules}{name}{links}: "b"\n'


def clip(frames, container="mov", codec="png", pixels="rgb24", *, ticks=None, **more):
    """Ten frames a second, lossless by default. `prepare` is given the stream before any frame."""
    file = io.BytesIO()
    with av.open(file, "w", container) as out:
        stream = add_track(out, frames[0], codec, pixels, more.get("rate", 10), more.get("options"))
        more.get("prepare", id)(stream)
        encode(out, stream, frames, ticks)
    return file.getvalue()


def add_track(out, first, codec, pixels, rate=10, options=None):
    stream = out.add_stream(codec, rate, options=dict(options or {}))
    stream.width, stream.height, stream.pix_fmt = first.width, first.height, pixels
    stream.codec_context.thread_count = 1
    return stream


def encode(out, stream, frames, ticks=None):
    unit = 1 / stream.codec_context.framerate
    for tick, frame in zip(ticks or range(len(frames)), frames, strict=True):
        if isinstance(frame, Image.Image):
            layout = "rgba" if frame.mode == "RGBA" else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.asarray(frame), layout)
        frame.pts, frame.time_base = tick, unit
        out.mux(stream.encode(frame))
    out.mux(stream.encode())
