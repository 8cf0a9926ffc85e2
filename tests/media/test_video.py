"""Videos are sampled by presentation time, upright, and from whatever decodes."""

import io

import av
import numpy as np
import pytest
from PIL import Image
from support.checkpoints.oracle import greedy
from support.media.visual import VideoCase, encoded, movie, picture, user, video, write_video

from glisk import InputError
from glisk.errors import LimitError
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits

RED, BLUE = (Image.new("RGB", (64, 48), colour) for colour in ("red", "blue"))
RAMP = [Image.new("RGB", (64, 48), (level,) * 3) for level in range(0, 240, 4)]


def clip_of(content, interrupt=lambda: None, **limits):
    return files.open_video(Blob(content), (255, 255, 255), MediaLimits(**limits), interrupt)


def ramp_index(frame):
    return round(np.mean(frame.image) / 4)


@pytest.fixture(scope="module")
def fast_start(tmp_path_factory):
    """The index comes first, so a file that is cut off still opens."""
    path = tmp_path_factory.mktemp("video") / "clip.mp4"
    write_video(str(path), [picture(64, 48, i) for i in range(60)], 30, flags="+faststart", g="10")
    return path.read_bytes()


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("matroska", "libx264"),
        ("mpegts", "libx264"),
        ("avi", "libx264"),
        ("webm", "libvpx-vp9"),
        ("h264", "libx264"),
        ("flv", "libx264"),
    ],
)
def test_the_frame_at_each_tick(container, codec):
    content = video(RAMP, 30, container=container, codec=codec, g="12", crf="5")
    clip, sample_indices = clip_of(content), [0, 1, 11, 12, 13, 40, 59]
    assert files.kind_of(Blob(content)) == "video"
    assert (len(clip), clip.duration) == (60, pytest.approx(2, abs=0.002))
    frames = list(clip.sample(sample_indices))
    assert [ramp_index(frame) for frame in frames] == sample_indices
    assert [frame.seconds for frame in frames] == pytest.approx(
        np.divide(sample_indices, 30), abs=0.001
    )


def test_the_index_may_be_at_either_end(fast_start):
    """The packets are copied, because x264 need not encode the same frames alike twice."""
    file = io.BytesIO()
    with av.open(io.BytesIO(fast_start)) as source, av.open(file, "w", format="mp4") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    late = file.getvalue()
    assert late.index(b"moov") > late.index(b"mdat") and fast_start.index(
        b"moov"
    ) < fast_start.index(b"mdat")
    first, second = (
        [frame.image for frame in clip_of(c).sample([3, 50])] for c in (late, fast_start)
    )
    assert first == second


def test_a_variable_rate_is_sampled_by_time():
    times = [i / 30 for i in range(30)] + list(range(1, 10))
    clip = clip_of(video([RED] * 30 + [BLUE] * 9, 30, times=times))
    frames = list(clip.sample([i * len(clip) // 20 for i in range(20)]))
    assert clip.duration == pytest.approx(10)
    assert sum(frame.image.getpixel((0, 0))[2] > 200 for frame in frames) in (17, 18)
    assert frames[-1].seconds == 9


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation(degrees):
    photo = picture(96, 64)
    (frame,) = clip_of(video([photo], codec="png", container="mov", rotation=degrees)).sample([0])
    np.testing.assert_array_equal(frame.image, photo.rotate(degrees, expand=True))


def one_frame(container, frame, tags=None):
    """Returns a video of this one frame, which is stored without loss."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as out:
        stream = out.add_stream("libx264", rate=1, options={"qp": "0"})
        context = stream.codec_context
        context.width, context.height = frame.width, frame.height
        context.pix_fmt = frame.format.name
        context.colorspace = frame.colorspace
        out.metadata.update(tags or {})
        stream.metadata.update(tags or {})
        out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


def flat_frame(yuv, colorspace):
    planes = np.broadcast_to(np.array(yuv, np.uint8)[:, None, None], (3, 48, 64))
    frame = av.VideoFrame.from_ndarray(planes.copy(), format="yuv444p")
    frame.colorspace = colorspace
    return frame


BT_709, BT_601 = 1, 6  # The numbers by which a stream names its colour matrix.


@pytest.mark.parametrize(
    ("colorspace", "yuv", "rgb"),
    [
        (BT_709, (63, 102, 240), (255, 0, 0)),
        (BT_709, (173, 42, 26), (0, 255, 0)),
        (BT_601, (81, 90, 240), (255, 0, 0)),
    ],
)
def test_colours_follow_the_videos_own_matrix(colorspace, yuv, rgb):
    (frame,) = clip_of(one_frame("mp4", flat_frame(yuv, colorspace))).sample([0])
    assert frame.image.getpixel((8, 8)) == pytest.approx(rgb, abs=2)


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_tags_need_not_be_utf8(container):
    content = one_frame(container, flat_frame((81, 90, 240), BT_601), {"title": "Cafe noir"})
    assert b"Cafe noir" in content
    (frame,) = clip_of(content.replace(b"Cafe noir", "Café noir".encode("cp1252"))).sample([0])
    assert frame.image.getpixel((8, 8)) == pytest.approx((255, 0, 0), abs=2)


def test_a_file_that_was_cut_off_uses_the_frames_that_exist(fast_start):
    clip = clip_of(fast_start[: len(fast_start) * 2 // 3])
    frames = list(clip.sample(range(len(clip))))
    assert 30 < len(frames) < 50 and frames[-1].seconds < 1.6


def test_a_zeroed_packet_costs_only_its_frame(fast_start):
    with av.open(io.BytesIO(fast_start)) as container:
        packet = list(container.demux(video=0))[25]
    damaged = fast_start[: packet.pos] + bytes(packet.size) + fast_start[packet.pos + packet.size :]
    seconds = [frame.seconds for frame in clip_of(damaged).sample(range(60))]
    assert len(seconds) == 60 and seconds == sorted(seconds) and len(set(seconds)) >= 55


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_is_a_video(kind):
    clip = clip_of(
        encoded(
            RED,
            kind,
            save_all=True,
            append_images=[BLUE, RED],
            duration=[500, 1000, 500],
            lossless=True,
        )
    )
    frames = list(clip.sample(range(3)))
    assert (clip.duration, [frame.seconds for frame in frames]) == (2, [0, 0.5, 1.5])
    assert [frame.image.tobytes() for frame in frames] == [i.tobytes() for i in (RED, BLUE, RED)]


def test_what_is_not_a_video_is_refused(fast_start, tmp_path):
    (tmp_path / "a.mp4").write_bytes(fast_start)
    playlist = f"ffconcat version 1.0\nfile '{tmp_path}/a.mp4'\n".encode()
    for content in (b"", bytes(range(200)), playlist, fast_start[: fast_start.index(b"mdat") + 4]):
        with pytest.raises(InputError, match="video"):
            list(clip_of(content).sample([0]))


def test_limits_and_interruption(fast_start):
    with pytest.raises(LimitError, match="3,072 pixels a frame"):
        clip_of(fast_start, frame_pixels=3071)
    with pytest.raises(LimitError, match="60 frames are over the limit of 59"):
        clip_of(fast_start, source_frames=59)
    with pytest.raises(LimitError, match="reading the video"):
        clip_of(fast_start, decode_seconds=1e-9)
    with pytest.raises(ZeroDivisionError):
        clip_of(fast_start, lambda: 1 / 0)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm"])
@pytest.mark.parametrize("count", [1, 3, 9])
def test_fewer_frames_than_asked_for(load, family, count):
    clip, asked = movie(64, 64, count, 5), {"video": {"num_frames": 16}}
    output = load(family).chat(user(clip), greedy(2), media_io_kwargs=asked)[0]
    assert output.metrics.pieces == (count if family == "smolvlm" else (count + 1) // 2)


def test_an_odd_video_repeats_its_last_frame(load):
    frames, llm = movie(64, 64, 3, 5).frames, load("qwen2_vl")
    clips = [user(VideoCase(frames, 5)), user(VideoCase([*frames, frames[-1]], 5))]
    odd, even = llm.chat(clips, greedy(3), media_io_kwargs={"video": {"num_frames": 16}})
    assert odd.outputs == even.outputs


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_an_hour_fits_the_context(load, family):
    hour = video([RED, BLUE] * 1800, 1, preset="ultrafast")
    assert load(family).chat(user(hour), greedy(1))[0].metrics.pieces >= 8


def test_audio_is_refused_by_name_and_gemma_takes_no_video(load):
    clip = user(movie(64, 64, 2, 2))
    with pytest.raises(InputError, match="use_audio_in_video is not supported"):
        load("qwen2_vl").chat(clip, mm_processor_kwargs={"use_audio_in_video": True})
    with pytest.raises(InputError, match="takes no videos"):
        load("gemma3").chat(clip)
