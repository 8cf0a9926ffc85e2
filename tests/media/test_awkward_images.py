"""Images and PDFs as odd programs save them are read as a viewer shows them."""

import io
import struct
import zlib

import numpy as np
import pypdfium2
import pytest
import tifffile
from PIL import Image, ImageOps
from support.media.awkward import (
    HELVETICA,
    jpeg_segment,
    lzw,
    packed,
    pdf,
    png_chunk,
    tiff,
    tiff_of_strip,
)
from support.media.visual import encoded, picture, shown, turned

from glisk import InputError
from glisk.media import files
from glisk.media.appearance import WHITE, as_shown
from glisk.media.blob import Blob

PHOTO = picture(96, 64)
COLOURS = np.asarray(ImageOps.autocontrast(PHOTO)).copy()
COLOURS[:4], COLOURS[-4:] = 0, 255
GREYS = COLOURS[..., 1]


def assert_looks_like(content, expected, within=1):
    expected = np.asarray(Image.fromarray(np.asarray(expected)).convert("RGB"))
    got = shown(content)
    assert got.shape == expected.shape and abs(got - expected).max() <= within


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG", "BMP"])
@pytest.mark.parametrize(
    ("dpi", "size"),
    [((200, 100), (96, 128)), ((100, 150), (144, 64)), ((300, 301), (96, 64)), ((1, 72), (96, 64))],
)
def test_pixels_are_made_square(kind, dpi, size):
    content = encoded(PHOTO, kind, dpi=dpi)
    assert shown(content).shape[1::-1] == size
    assert as_shown(Image.open(io.BytesIO(content)), WHITE).size == size


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG"])
def test_pixels_are_made_square_before_the_image_is_turned(kind):
    assert shown(encoded(PHOTO, kind, dpi=(200, 100), exif=turned(6))).shape == (96, 128, 3)


def test_an_image_that_the_caller_has_stretched_is_not_stretched_again():
    fax = Image.open(io.BytesIO(encoded(PHOTO, dpi=(200, 100))))
    assert as_shown(fax.resize((96, 128)), WHITE).size == (96, 128)


@pytest.mark.parametrize(
    ("kind", "options", "missing"),
    [
        ("JPEG", {}, 2),
        ("JPEG", {}, 1),
        ("JPEG", {"progressive": True}, 2),
        ("JPEG", {"restart_marker_blocks": 2, "exif": turned(6)}, 2),
        ("PNG", {}, 12),
        ("PNG", {}, 5),
        ("GIF", {}, 1),
        ("JPEG2000", {"no_jp2": True}, 2),
    ],
)
def test_a_missing_end_marker(kind, options, missing):
    whole = encoded(PHOTO, kind, **options)
    np.testing.assert_array_equal(shown(whole[:-missing]), shown(whole))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("JPEG", {}), ("JPEG", {"restart_marker_blocks": 1}), ("JPEG2000", {"no_jp2": True})],
)
def test_a_jpeg_that_lacks_pixels_is_never_filled_with_grey(kind, options):
    whole = encoded(PHOTO, kind, **options)
    for stop in range(len(whole) - 600, len(whole) - 40):
        with pytest.raises(InputError, match="damaged"):
            shown(whole[:stop])


@pytest.mark.parametrize("at", [33, -12])
@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"zTXt", b"history\0\0" + zlib.compress(bytes(80 << 20))),
        png_chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(3 << 20))),
        png_chunk(b"iCCP", b"odd\0\x07"),
        png_chunk(b"tEXt", b"a\0b", checksum=0),
        png_chunk(b"pHYs", b"\0"),
        png_chunk(b"gAMA", b""),
        png_chunk(b"sRGB", b""),
    ],
    ids=lambda chunk: chunk[4:8].decode(),
)
def test_a_pngs_bad_metadata_is_ignored_and_its_good_is_not(chunk, at):
    whole = encoded(PHOTO, exif=turned(6))
    assert_looks_like(whole[:at] + chunk + whole[at:], PHOTO.rotate(-90, expand=True), 0)


@pytest.mark.parametrize(
    "segment",
    [
        jpeg_segment(0xE1, b"Exif\0\0MM\0*\xff\xff\xff\xff"),
        jpeg_segment(0xE1, b"Exif\0\0nonsense that is long enough"),
        jpeg_segment(0xE0, b"JFIF\0"),
        jpeg_segment(0xE2, b"ICC_PROFILE\0"),
        jpeg_segment(0xE2, b"MPF\0II*\0\x08\0\0\0\xff\xff"),
        jpeg_segment(0xED, b"Photoshop 3.0\08BIM\x03\xed"),
        jpeg_segment(0xEE, b"Adobe"),
        jpeg_segment(0xFE, bytes(60_000)) * 300,
    ],
    ids=lambda segment: ascii(segment[4:14]),
)
def test_a_jpegs_bad_metadata_is_ignored(segment):
    whole = encoded(PHOTO, "JPEG")
    np.testing.assert_array_equal(shown(whole[:2] + segment + whole[2:]), shown(whole))


def test_a_webp_that_is_cut_off_in_its_metadata():
    assert_looks_like(encoded(PHOTO, "WEBP", lossless=True, xmp=bytes(500))[:-100], PHOTO, 0)


@pytest.mark.parametrize("tag", ["ImageDescription", "XResolution", "Software"])
def test_a_tiff_tag_that_points_nowhere(tag):
    content = bytearray(tiff(COLOURS, description="a long enough description"))
    at = tifffile.TiffFile(io.BytesIO(content)).pages[0].tags[tag].offset
    content[at + 8 : at + 12] = struct.pack("<I", 10**9)
    assert_looks_like(bytes(content), COLOURS, 0)


RANGES = [
    *[("u2", 0, top) for top in (255, 1023, 4095, 16383, 65535)],
    *[("u4", 0, 65535), ("u4", 0, 2**32 - 1), ("u8", 0, 255), ("i8", 0, 255)],
    *[("i1", -128, 127), ("i2", -32768, 32767), ("i2", 0, 32767), ("i2", -1000, 3000)],
    *[("i4", -(2**31), 2**31 - 1), ("f2", 0, 1), ("f4", 0, 1), ("f4", 0, 255), ("f4", -1, 1)],
    *[("f4", 290, 310), ("f8", 0, 1e-6), ("f8", 0, 65535), (">f4", 0, 1), (">u2", 0, 65535)],
]


@pytest.mark.parametrize(("dtype", "black", "white"), RANGES)
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
def test_a_tiff_of_any_type_and_range(dtype, black, white, photometric):
    source = COLOURS if photometric == "rgb" else GREYS
    values = (black + source / 255 * (white - black)).astype(dtype)
    expected = ~source if photometric == "miniswhite" else source
    assert_looks_like(tiff(values, photometric=photometric), expected)


@pytest.mark.parametrize("bits", [6, 10, 12, 14, 24])
@pytest.mark.parametrize("source", [GREYS, COLOURS], ids=["grey", "rgb"])
def test_a_tiff_of_any_depth(bits, source):
    strip = packed(np.round(source / 255 * (2**bits - 1)), bits)
    content = tiff_of_strip(source.shape, bits, strip, photometric=source.ndim - 1)
    assert_looks_like(content, source, 3 if bits < 8 else 1)


@pytest.mark.parametrize(("dtype", "kind", "white"), [("<f4", 3, 1), ("<u2", 1, 65535)])
def test_a_deep_tiff_in_lzw(dtype, kind, white):
    values = (COLOURS / 255 * white).astype(dtype)
    strip = lzw(values.tobytes())
    assert_looks_like(tiff_of_strip(values.shape, 8 * values.itemsize, strip, kind, 2, 5), COLOURS)


def deep(values):
    return np.asarray(values).astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("mode", "photometric"), [("CMYK", "separated"), ("YCbCr", "ycbcr"), ("LAB", "cielab")]
)
def test_a_deep_tiff_in_any_colour_space(mode, photometric):
    image = PHOTO.convert(mode)
    samples = np.frombuffer(image.tobytes(), np.uint8).reshape(64, 96, -1)
    options = {"subsampling": (1, 1)} if mode == "YCbCr" else {}
    assert_looks_like(tiff(deep(samples), photometric=photometric, **options), image.convert("RGB"))


def test_deep_tiffs_with_planes_tiles_palettes_alpha_and_a_turn():
    planes = np.moveaxis(deep(COLOURS), 2, 0)
    layout = {"planarconfig": "separate", "tile": (16, 16), "compression": "zlib"}
    assert_looks_like(tiff(planes, photometric="rgb", **layout), COLOURS)
    palette = np.tile(np.arange(65536, dtype=np.uint16)[::-1], (3, 1))
    assert_looks_like(tiff(deep(GREYS), photometric="palette", colormap=palette), ~GREYS)
    ink = deep(np.dstack([0 * GREYS, GREYS]))
    assert_looks_like(tiff(ink, photometric="minisblack", extrasamples=["unassalpha"]), ~GREYS)
    assert_looks_like(tiff(deep(GREYS), extratags=[(274, "H", 1, 6)]), np.rot90(GREYS, -1))


def test_a_float_tiffs_gaps_and_hot_pixels_do_not_darken_it():
    values = (GREYS / 255).astype(np.float32)
    values[0, :3] = np.nan, -3.4e38, -np.inf
    values[-1, :2] = 5000, np.inf
    assert_looks_like(tiff(values), GREYS)


def test_a_16_bit_png_is_stretched_only_if_it_would_be_black():
    assert_looks_like(encoded(Image.fromarray(deep(GREYS) >> 4)), GREYS)
    assert_looks_like(encoded(Image.fromarray(deep(GREYS // 5))), GREYS // 5)


def test_no_page_of_a_tiff_is_lost_in_silence():
    content = tiff((np.stack([GREYS] * 5) / 255).astype("f8"), photometric="minisblack")
    assert shown(content).shape == (5, 64, 96, 3)
    with pytest.raises(InputError, match="TIFF image is damaged"):
        shown(content[: len(content) // 2])


def test_a_photo_with_more_images_appended_is_no_video():
    photo = encoded(PHOTO, "JPEG")
    stereo = encoded(PHOTO, "MPO", save_all=True, append_images=[PHOTO])
    for content in (stereo, photo + encoded(PHOTO.reduce(2), "JPEG")):
        assert files.kind_of(Blob(content)) == "image"
    assert files.kind_of(Blob(photo * 2), "image") == "video"


def form(value):
    widget = (
        "<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/F 4/P 3 0 R/Rect[10 20 230 70]"
        f"/DA(/F 32 Tf 0 g)/V({value})>>"
    )
    fields = "/AcroForm<</Fields[6 0 R]/NeedAppearances true/DR<</Font<</F 5 0 R>>>>>>"
    return pdf("", HELVETICA, widget, page="/Annots[6 0 R]", catalog=fields)


def test_a_filled_form_shows_its_values_also_after_its_pages_were_copied():
    file, copy = io.BytesIO(), pypdfium2.PdfDocument.new()
    copy.import_pages(pypdfium2.PdfDocument(form("4217")))
    copy.save(file)
    assert shown(form("")).min() > 200 and shown(form("4217")).min() < 50
    np.testing.assert_array_equal(shown(file.getvalue()), shown(form("4217")))


def unembedded(text, encoding, ordering, mode=0):
    descriptor = "<</Type/FontDescriptor/FontName/Absent/Flags 6/FontBBox[0 -200 1000 900]>>"
    font = (
        f"<</Type/Font/Subtype/Type0/BaseFont/Absent/Encoding/{encoding}/DescendantFonts["
        f"<</Type/Font/Subtype/CIDFontType2/BaseFont/Absent/FontDescriptor {descriptor}"
        f"/CIDSystemInfo<</Registry(Adobe)/Ordering({ordering})/Supplement 2>>>>]>>"
    )
    return pdf(f"BT {mode} Tr /F 40 Tf 20 45 Td <{text.encode('utf-16-be').hex()}> Tj ET", font)


@pytest.mark.parametrize(
    "font",
    [
        ("发票", "UniGB-UCS2-H", "GB1"),
        ("請求書", "UniJIS-UCS2-H", "Japan1"),
        ("영수증", "UniKS-UCS2-H", "Korea1"),
    ],
)
def test_text_in_a_missing_font_is_drawn_or_refused(font):
    try:
        assert shown(unembedded(*font)).min() < 50  # This machine has a font for it.
    except InputError as error:
        assert "does not embed its font Absent" in str(error)
    assert shown(unembedded(*font, mode=3)).min() == 255  # It is hidden, as over a scan.


def test_bare_glyph_numbers_are_refused_and_a_stand_in_draws_latin():
    with pytest.raises(InputError, match="does not embed its font Absent"):
        shown(unembedded("$%&", "Identity-H", "Identity"))
    font = "<</Type/Font/Subtype/TrueType/BaseFont/Absent/Encoding/WinAnsiEncoding>>"
    assert shown(pdf("BT /F 40 Tf 20 45 Td (Caf\xe9 42) Tj ET", font)).min() < 50


def test_a_page_is_white_only_if_it_is_blank():
    assert shown(pdf("")).min() == 255
    broken = (
        "<</Subtype/Image/Width 9/Height 9/BitsPerComponent 8/ColorSpace/DeviceRGB"
        "/Filter/JPXDecode/Length 8>>\nstream\nnonsense\nendstream"
    )
    with pytest.raises(InputError, match="picture cannot be decoded"):
        shown(pdf("240 0 0 120 0 0 cm /I Do", broken))
    dynamic = "/AcroForm<</Fields[]/XFA 4 0 R>>/NeedsRendering true"
    with pytest.raises(InputError, match="dynamic XFA form"):
        shown(pdf("", catalog=dynamic))
    whole = pdf("0 0 99 99 re f")
    with pytest.raises(InputError, match="cut off"):
        shown(b"%PDF-1.7\ntrailer<</Root 1 0 R>>" + whole[8 : whole.index(b"4 0 obj")])
