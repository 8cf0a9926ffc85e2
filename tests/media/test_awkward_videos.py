"""Videos as cameras, editors and recorders save them are read as a player shows them."""

import io

import av
import numpy as np
import pytest
from PIL import Image, ImageOps
from support.checkpoints.oracle import greedy
from support.media.awkward import LOSSLESS_H264, add_track, clip, encode
from support.media.visual import encoded, image_part, picture, user, video_part

from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.utils.interrupts import never_interrupt

PHOTO = picture(96, 64)
RAMP = [Image.new("RGB", (64, 48), (level,) * 3) for level in range(0, 240, 6)]


def opened(content, background=(255, 255, 255)):
    return files.open_video(Blob(content), background, MediaLimits(), never_interrupt)


def played(content, **options):
    whole = opened(content, **options)
    return list(whole.sample(range(len(whole))))


def ramp_indices(frames):
    return [round(np.mean(frame.image) / 6) for frame in frames]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("vflip", [False, True])
def test_turns_and_flips(degrees, hflip, vflip):
    content = clip([PHOTO], prepare=lambda s: s.set_display_rotation(degrees, hflip, vflip))
    expected = PHOTO.rotate(degrees, expand=True)
    expected = ImageOps.mirror(expected) if hflip else expected
    expected = ImageOps.flip(expected) if vflip else expected
    np.testing.assert_array_equal(played(content)[0].image, expected)


@pytest.mark.parametrize("second_start", [1000, 1015, 990, 0, 5000, 500_000])
@pytest.mark.parametrize(
    ("container", "how"),
    [
        ("mpegts", LOSSLESS_H264),
        ("mpegts", {"codec": "libx264", "pixels": "yuv420p", "options": {"bf": "2", "crf": "5"}}),
        ("vob", {"codec": "mpeg2video", "pixels": "yuv420p", "options": {"qmax": "2"}}),
    ],
)
def test_a_clock_that_jumps_either_way(container, how, second_start):
    parts = (1000, RAMP[:20]), (second_start, RAMP[20:])
    content = b"".join(clip(f, container, ticks=range(at, at + 20), **how) for at, f in parts)
    frames = played(content)
    assert ramp_indices(frames) == list(range(40))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(40) / 10, abs=0.001)


@pytest.mark.parametrize("container", ["avi", "mov", "matroska", "mpegts", "flv"])
def test_a_gap_keeps_its_length(container):
    ticks = [*range(10), *range(40, 50)]
    content = clip(RAMP[:20], container, ticks=ticks, **LOSSLESS_H264)
    assert [frame.seconds for frame in played(content)] == pytest.approx(np.divide(ticks, 10))
    assert ramp_indices(opened(content).sample([0, 8, 12, 19])) == [0, 9, 9, 18]


def test_a_time_lapse_is_no_jump():
    content = clip(RAMP[:5], "matroska", ticks=range(0, 3000, 600), **LOSSLESS_H264)
    assert [frame.seconds for frame in played(content)] == [0, 60, 120, 180, 240]


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"x264-params": "intra-refresh=1:keyint=10:bframes=0:ref=1:scenecut=0"}),
        ("libx264", {"x264-params": "open-gop=1:keyint=10:scenecut=0"}),
        ("libx265", {"x265-params": "intra-refresh=1:keyint=10:log-level=none:pools=none"}),
        ("libx265", {"x265-params": "keyint=10:log-level=none:pools=none"}),
    ],
)
def test_seeking_gives_the_frames_that_playing_does(container, codec, options):
    wide = picture(400, 96)
    frames = [wide.crop((4 * i, 0, 4 * i + 128, 96)) for i in range(60)]
    content = clip(frames, container, codec, "yuv420p", options=options)
    every = [f.to_ndarray(format="rgb24") for f in av.open(io.BytesIO(content)).decode(video=0)]
    for indices in ([0, 11, 21, 33, 59], [30], [19, 20, 40]):
        sampled = [frame.image for frame in opened(content).sample(indices)]
        np.testing.assert_array_equal(sampled, [every[index] for index in indices])


@pytest.mark.parametrize(
    ("container", "codec", "pixels", "options"),
    [
        ("mov", "png", "rgba", {}),
        ("mov", "qtrle", "argb", {}),
        ("mov", "prores_ks", "yuva444p10le", {"profile": "4444"}),
        ("matroska", "ffv1", "yuva420p", {}),
        ("webm", "libvpx-vp9", "yuva420p", {"lossless": "1", "g": "2"}),
        ("webm", "libvpx", "yuva420p", {"auto-alt-ref": "0", "g": "2"}),
    ],
)
def test_transparency_in_any_codec(container, codec, pixels, options):
    frame = Image.new("RGBA", (64, 48))
    frame.paste((0, 0, 0, 255), (0, 0, 32, 48))
    content = clip([frame] * 6, container, codec, pixels, options=options)
    for shown in opened(content, (0, 200, 0)).sample([0, 5]):
        assert shown.image.getpixel((8, 8)) == pytest.approx((0, 0, 0), abs=4)
        assert shown.image.getpixel((56, 8)) == pytest.approx((0, 200, 0), abs=4)


# Signals of 0, 26, 203 and 1,000 nits, from ITU-R BT.2408: black, mid grey, paper and a highlight.
@pytest.mark.parametrize(("transfer", "signals"), [(16, [0, 38, 58, 75]), (18, [0, 38, 75, 100])])
def test_hdr_is_tone_mapped(transfer, signals):
    frames = []
    for percent in signals:
        frames.append(av.VideoFrame(64, 48, "yuv420p10le"))
        for plane, code in zip(frames[-1].planes, (64 + 8.76 * percent, 512, 512), strict=True):
            np.frombuffer(plane, "<u2")[:] = round(code)

    def label(stream):
        context = stream.codec_context
        context.color_primaries, context.colorspace, context.color_trc = 9, 9, transfer

    options = {"x265-params": "lossless=1:log-level=none:pools=none"}
    content = clip(frames, "mp4", "libx265", "yuv420p10le", options=options, prepare=label)
    levels = [np.mean(frame.image) for frame in played(content)]
    assert levels == pytest.approx([0, 108, 232, 251], abs=5)


@pytest.mark.parametrize(("first", "default"), [([PHOTO], 1), ([PHOTO], 0), ([PHOTO] * 20, 1)])
def test_the_default_track_is_played_unless_it_is_a_still(first, default):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as out:
        streams = [add_track(out, frames[0], "ffv1", "bgr0") for frames in (first, RAMP)]
        streams[default].disposition = av.stream.Disposition.default
        encode(out, streams[0], first)
        encode(out, streams[1], RAMP)
    assert ramp_indices(played(file.getvalue())) == list(range(40))


@pytest.mark.parametrize(
    "between", [b"", b"\0\0", b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n"]
)
def test_raw_motion_jpeg(between):
    content = between.join(encoded(frame, "JPEG") for frame in RAMP)
    assert ramp_indices(played(content)) == list(range(40))
    assert opened(content).duration == 1.6


@pytest.mark.parametrize(
    ("container", "codec", "pixels"),
    [
        ("mxf", "mpeg2video", "yuv420p"),
        ("nut", "ffv1", "yuv420p"),
        ("asf", "wmv2", "yuv420p"),
        ("rm", "rv20", "yuv420p"),
        ("3gp", "mpeg4", "yuv420p"),
        ("m4v", "mpeg4", "yuv420p"),
        ("mpeg2video", "mpeg2video", "yuv420p"),
        ("mjpeg", "mjpeg", "yuvj420p"),
        ("mpjpeg", "mjpeg", "yuvj420p"),
    ],
)
def test_any_container_through_any_kind_of_part(load, container, codec, pixels):
    content = clip(RAMP, container, codec, pixels, rate=25, options={"qmax": "2"})
    assert ramp_indices(played(content)) == list(range(40))
    url = video_part(content)["video_url"]["url"]
    parts = video_part(content), image_part(content), {"type": "file", "file": {"file_data": url}}
    first, *others = load("qwen3_vl").chat([user(part) for part in parts], greedy(2))
    assert [other.outputs for other in others] == [first.outputs] * 2


@pytest.mark.parametrize("kind", ["PDF", "TIFF", "BMP"])
def test_a_still_in_a_video_part_is_an_image(load, kind):
    content = encoded(PHOTO, kind)
    given, twin = load("qwen3_vl").chat([user(video_part(content)), user(content)], greedy(2))
    assert given.outputs == twin.outputs
