"""Draws PDFs with text layers. A page is a list of marks, placed in points from its top left."""

import io
from typing import NamedTuple

import pypdfium2
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 612, 792
FONTS = {
    "roman": "Helvetica",
    "bold": "Helvetica-Bold",
    "italic": "Helvetica-Oblique",
    "mono": "Courier",
    "symbol": "Symbol",
    "garbled": "Times-Roman/ToUnicode 3 0 R",
}
SHIFTED_LETTERS = b"begincmap 1 beginbfrange <61> <79> <0062> endbfrange endcmap"
PROSE = [
    "The garden lies behind the library and is open to all who live in the",
    "streets nearby, from eight in the morning until the light has gone, and",
    "the keeper locks its gate.",
]


class Annotation(NamedTuple):
    keys: str


class Picture(NamedTuple):
    image: Image.Image
    x: float
    y: float
    width: float


def text(x, y, words, size=11, font="roman"):
    escaped = words.replace("(", r"\(").replace(")", r"\)")
    return f"BT /{font} {size} Tf {x} {HEIGHT - y} Td ({escaped}) Tj ET\n"


def lines(x, y, rows, size=11, font="roman"):
    return "".join(text(x, y + 1.25 * size * at, row, size, font) for at, row in enumerate(rows))


def table(y, rows, x=72, width=120, is_ruled=True):
    marks = ""
    for down, row in enumerate(rows):
        for across, cell in enumerate(row):
            left, bottom = x + width * across, y + 20 * (down + 1)
            marks += f"{left} {HEIGHT - bottom} {width} 20 re S\n" * is_ruled
            marks += text(left + 6, bottom - 6, cell)
    return marks


def link(x, y, width, address):
    area = f"/Rect[{x} {HEIGHT - y - 3} {x + width} {HEIGHT - y + 10}]"
    return Annotation(f"/Subtype/Link{area}/Border[0 0 0]/A<</S/URI/URI({address})>>")


def field(x, y, value):
    area = f"/Rect[{x} {HEIGHT - y - 5} {x + 150} {HEIGHT - y + 13}]"
    return Annotation(f"/Subtype/Widget/FT/Tx/T(a)/F 4{area}/DA(/Helv 11 Tf 0 g)/V({value})")


def sign(*rows, size=40):
    """Returns a picture of these lines of text."""
    image = Image.new("RGB", (800, 80 + 60 * len(rows)), "ivory")
    ImageDraw.Draw(image).text((40, 40), "\n".join(rows), "black", ImageFont.load_default(size))
    return image


def _stream(content, keys=""):
    return f"<<{keys}/Length {len(content)}>>stream\n".encode() + content + b"\nendstream"


def pdf(*pages, keys=""):
    """Returns the file. Its pages inherit their size, and each has the further `keys`."""
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"", _stream(SHIFTED_LETTERS)]
    fonts = "".join(f"/{key}<</Subtype/Type1/BaseFont/{name}>>" for key, name in FONTS.items())
    fonts = fonts.replace("<<", "<</Type/Font")
    kids = []
    for marks in pages:
        content, images, annotations = "", "", ""
        for mark in marks:
            if isinstance(mark, Annotation):
                objects.append(f"<</Type/Annot{mark.keys}>>".encode())
                annotations += f"{len(objects)} 0 R "
            elif isinstance(mark, Picture):
                image, x, y, width = mark
                shape = f"/Width {image.width}/Height {image.height}/BitsPerComponent 8"
                objects.append(
                    _stream(image.tobytes(), f"/Subtype/Image{shape}/ColorSpace/DeviceRGB")
                )
                images += f"/i{len(objects)} {len(objects)} 0 R"
                height = width * image.height / image.width
                content += (
                    f"q {width} 0 0 {height} {x} {HEIGHT - y - height} cm /i{len(objects)} Do Q\n"
                )
            else:
                content += mark
        objects.append(_stream(content.encode("latin-1")))
        resources = f"/Resources<</Font<<{fonts}>>/XObject<<{images}>>>>/Annots[{annotations}]"
        page = f"<</Type/Page/Parent 2 0 R{resources}/Contents {len(objects)} 0 R{keys}>>"
        objects.append(page.encode())
        kids.append(f"{len(objects)} 0 R")
    tree = f"/Kids[{' '.join(kids)}]/Count {len(kids)}/MediaBox[0 0 {WIDTH} {HEIGHT}]"
    objects[1] = f"<</Type/Pages{tree}>>".encode()
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF"


def scan(content, degrees=0, page=0):
    """Returns a page as a grey picture at 150 dots an inch, turned anticlockwise."""
    image = pypdfium2.PdfDocument(io.BytesIO(content))[page].render(150 / 72).to_pil().convert("L")
    return image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
