"""The model sees what a viewer shows."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.visual import data_url, encoded, image_part, picture, shown, turned, user

from glisk import InputError
from glisk.errors import LimitError
from glisk.inputs import lazy_data
from glisk.media import files, urls
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits

PHOTO = picture(96, 64)


def png(width, height, depth, colour, rows, key=None):
    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    transparent = chunk(b"tRNS", struct.pack(f">{len(key)}H", *key)) if key else b""
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + transparent
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(kind, orientation):
    upright = PHOTO.copy()
    upright.getexif()[0x0112] = orientation
    got = shown(encoded(PHOTO, kind, exif=turned(orientation)))
    assert np.abs(got - ImageOps.exif_transpose(upright)).mean() < 11


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic(orientation):
    file = io.BytesIO()
    pillow_heif.from_pillow(PHOTO).save(file, quality=95, exif=turned(orientation).tobytes())
    assert (
        np.abs(
            shown(file.getvalue()) - PHOTO.rotate(0 if orientation == 1 else -90, expand=True)
        ).mean()
        < 11
    )


def test_without_the_extra_heic_says_what_to_install():
    program = (
        "import sys; sys.modules['pillow_heif'] = None\n"
        "from glisk.media import blob, files\n"
        "files.image_decoder.header(blob.Blob(b'\\0\\0\\0\\x18ftypheic' + bytes(99)), 0)"
    )
    assert (
        "install 'glisk[heic]'"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "TIFF")]
)
@pytest.mark.parametrize("background", [(255, 255, 255), (0, 40, 200)])
def test_alpha_is_blended(mode, kind, background):
    image, alpha = PHOTO.convert(mode), np.tile(np.array([0, 128, 255], np.uint8), (64, 32))
    share, colours = alpha[..., None] / 255, np.asarray(image.convert("RGB"))
    image.putalpha(Image.fromarray(alpha))
    got = shown(encoded(image, kind, lossless=True, exact=True), background)
    assert np.abs(got - (colours * share + np.multiply(background, 1 - share))).max() <= 1


@pytest.mark.parametrize(
    ("depth", "colour", "rows", "key", "visible"),
    [
        (2, 0, b"\0\x60", [1], 170),
        (4, 0, b"\0\x51", [5], 17),
        (8, 0, b"\0\x05\x09", [5], 9),
        (16, 0, b"\0\x12\x34\x12\x35", [0x1234], 0x12),
        (16, 2, b"\0" + b"\x12\x34" * 3 + b"\x40\x00" * 3, [0x1234] * 3, 0x40),
    ],
)
def test_a_transparent_colour_at_any_depth(depth, colour, rows, key, visible):
    assert shown(png(2, 1, depth, colour, rows, key)).tolist() == [[255] * 3, [visible] * 3]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("JPEG", "L"),
        ("JPEG", "CMYK"),
        ("TIFF", "CMYK"),
        ("TIFF", "YCbCr"),
        ("GIF", "P"),
        ("BMP", "RGB"),
        ("PNG", "1"),
        ("PPM", "RGB"),
    ],
)
def test_other_modes_and_formats(kind, mode):
    content = encoded(PHOTO.convert(mode), kind)
    np.testing.assert_array_equal(shown(content), Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("PPM", "<u2", 65535), ("TIFF", "<f4", 1)],
)
def test_deep_greys_are_scaled(kind, dtype, white):
    ramp = (np.arange(256) / 255 * white + 1e-9).astype(dtype)[None]
    assert shown(encoded(Image.fromarray(ramp), kind))[:, 0].tolist() == list(range(256))


def test_an_animation_gives_its_first_frame_and_a_document_every_page():
    pages = [Image.new("RGB", (72, 36), colour) for colour in ("red", "lime", "blue")]
    many = {"save_all": True, "append_images": pages[1:]}
    assert shown(encoded(pages[0], "GIF", **many)).shape == (36, 72, 3)
    for kind, size in (("TIFF", (36, 72)), ("PDF", (100, 200))):
        content = encoded(pages[0], kind, **many)
        assert shown(content).shape == (3, *size, 3)
        assert shown(content)[:, 9, 9].argmax(-1).tolist() == [0, 1, 2]
        with pytest.raises(LimitError, match="3 pages are over the limit of 2"):
            shown(content, pages=2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (np.random.default_rng(0).bytes(100), "known format"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "known format"),
        (encoded(PHOTO, "JPEG")[:-300], "JPEG image is damaged"),
        (encoded(PHOTO)[:-300], "PNG image is damaged"),
        (encoded(PHOTO, "AVIF")[:-100], "AVIF image is damaged"),
        (b"%PDF-1.7 and nothing else", "PDF is damaged"),
        (png(20_000, 13_001, 8, 2, b""), "260,020,000 pixels are over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(content, cause):
    with pytest.raises(InputError, match=cause):
        shown(content)


def test_a_200_megapixel_photo_passes():
    content = png(16_320, 12_240, 1, 0, bytes(2041 * 12_240))
    assert files.open_page(Blob(content), 0, (0, 0, 0), MediaLimits()).size == (16_320, 12_240)


def test_data_url_spellings():
    content = encoded(picture(21, 20))
    data = data_url(content).partition(",")[2]
    assert "+" in data and "/" in data
    for url in [
        f"DATA:IMAGE/PNG;BASE64,{data}",
        f"data:image/jpg;charset=utf-8;base64,{data}",
        f" data:application/octet-stream;base64,{data[:40]}\r\n{data[40:]}\n",
        "data:;base64," + data.replace("+", "-").replace("/", "_").rstrip("="),
        "data:image/png;base64," + data.replace("+", "%2B"),
        "data:image/png," + "".join(f"%{byte:02x}" for byte in content),
        data,
    ]:
        assert urls.resolve(url, None).open().read() == content


def test_file_urls_stay_under_the_allowed_folder(tmp_path):
    allowed, secret = tmp_path / "pictures", tmp_path / "pictures2" / "secret"
    for path in (allowed / "a b", secret):
        path.parent.mkdir()
        path.write_text("x")
    (allowed / "link").symlink_to(secret)
    assert urls.resolve((allowed / "a b").as_uri(), allowed).head == b"x"
    for url in (
        secret.as_uri(),
        (allowed / "link").as_uri(),
        f"{allowed.as_uri()}/%2e%2e/pictures2/secret",
    ):
        with pytest.raises(InputError, match="outside the folder"):
            urls.resolve(url, allowed)
    with pytest.raises(InputError, match="file: URLs are off"):
        urls.resolve(secret.as_uri(), None)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm"])
def test_tiny_and_narrow_images(load, family):
    llm = load(family)
    for size in [(1, 1), (2, 2), (3, 3), (26, 28), (257, 27)]:
        assert llm.chat(user(picture(*size)), greedy(1))[0].metrics.pieces > 0
    for size in [(1093, 5), (1, 10_000)]:
        if "qwen" in family:
            with pytest.raises(InputError, match="200 times"):
                llm.chat(user(picture(*size)), greedy(1))
        else:
            assert llm.chat(user(picture(*size)), greedy(1))[0].metrics.pieces > 0


def test_every_way_to_give_an_image_is_its_twin(load, tmp_path):
    llm, path = load("qwen2_vl"), tmp_path / "photo.dat"
    path.write_bytes(content := encoded(PHOTO.rotate(90, expand=True), exif=turned(6)))
    parts = [
        path,
        content,
        Image.open(path),
        image_part(content),
        {"type": "image", "image": str(path)},
    ]
    parts += [
        {"type": "image_pil", "image_pil": PHOTO},
        {"type": "image_url", "image_url": data_url(content)},
    ]
    twin, *others = llm.chat([user(part) for part in [PHOTO, *parts]], greedy(4))
    assert [other.outputs for other in others] == [twin.outputs] * len(parts)


def test_caches_tell_files_and_options_apart(load):
    logo, changed = PHOTO.convert("RGBA"), PHOTO.copy()
    logo.putalpha(100)
    changed.putpixel((95, 63), (1, 2, 3))
    black = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
    small = {"mm_processor_kwargs": {"max_pixels": 3200}}
    a, b, c = map(encoded, (logo, PHOTO, changed))
    warm, seen = load("qwen2_vl"), []
    for parts, options in [
        ([a], {}),
        ([a], black),
        ([a], small),
        ([b], {}),
        ([c], {}),
        ([a, b], {}),
        ([b, a], {}),
    ]:
        conversation = user(*parts, "Read the page, please.")
        cold = load("qwen2_vl").chat(conversation, greedy(3), **options)[0].outputs
        assert warm.chat(conversation, greedy(3), **options)[0].outputs == cold not in seen
        seen.append(cold)


def test_history_is_not_decoded_again_unless_its_embeddings_are_gone(load, monkeypatch):
    decodes, decode = [], files.StoredImage.decode
    monkeypatch.setattr(files.StoredImage, "decode", lambda *a: decodes.append(1) or decode(*a))
    llm = load("qwen2_vl", encoder_cache_bytes=1, enable_prefix_caching=False)
    first, second = encoded(PHOTO), encoded(picture(50, 50))
    original = llm.chat(user(first, "What?"), greedy(2))[0]
    again = llm.chat(user("Be brief.", first), greedy(2))[0]
    assert (len(decodes), again.metrics.pieces_encoded) == (1, 0)
    llm.chat(user(second), greedy(2))
    assert llm.chat(user(first, "What?"), greedy(2))[0].outputs == original.outputs
    assert len(decodes) == 3


@pytest.mark.parametrize("tiers", [{}, {"kv_offloading_size": 0.01}])
def test_pixels_that_are_decoded_again_stay_within_the_bound(load, monkeypatch, tiers):
    conversations = [user(picture(56, 56, seed), picture(56, 56, seed + 50)) for seed in range(12)]
    expected = [result.outputs for result in load("qwen2_vl").chat(conversations, greedy(2))]
    bound, held, hold = 2 * 56 * 56 * 3, [], lazy_data.LazyData._hold

    def watched(self, data):
        held.append(self._budget.held_bytes + self.size)
        return hold(self, data)

    monkeypatch.setattr(lazy_data, "MAX_HELD_BYTES", bound)
    monkeypatch.setattr(lazy_data.LazyData, "_hold", watched)
    monkeypatch.setattr(lazy_data.LazyData, "offer", lambda *_: None)
    results = load("qwen2_vl", **tiers).chat(conversations, greedy(2))
    assert [result.outputs for result in results] == expected
    assert len(held) >= 24 and max(held) == bound


def test_a_file_that_changes_while_it_waits_is_an_error(load, monkeypatch, tmp_path):
    monkeypatch.setattr(lazy_data.LazyData, "offer", lambda *_: None)
    llm, path = load("qwen2_vl"), tmp_path / "a.png"
    PHOTO.save(path)
    start = runtime_of(llm).start
    monkeypatch.setattr(
        runtime_of(llm), "start", lambda *args: picture(96, 64, 9).save(path) or start(*args)
    )
    with pytest.raises(InputError, match=r"a\.png: the file changed"):
        llm.chat(user(path), greedy(1))
