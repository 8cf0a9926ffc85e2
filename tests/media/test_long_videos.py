"""The intervals of a file together cost a few passes over it, and equal the whole to the bit."""

import itertools

import numpy as np
import pytest
from support.media.audio import saved
from support.media.awkward import clip
from support.media.visual import picture

from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.audio import SAMPLE_RATE
from glisk.media.blob import Blob
from glisk.media.decoders import container
from glisk.media.decoders.sound_track import TrackReader
from glisk.media.limits import MediaLimits
from glisk.media.times import TimeRange
from glisk.utils.interrupts import never_interrupt
from glisk.utils.workers.pool import WorkerPool

LIMITS = MediaLimits()
WIDE = picture(1232, 32)
PAN = [WIDE.crop((i, 0, i + 32, 32)) for i in range(1200)]  # Two minutes.
STRETCHES = [TimeRange(*bounds) for bounds in itertools.pairwise(range(0, 121, 6))]
OPEN_GOP = {"x264-params": "keyint=20:scenecut=0:open-gop=1"}


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    """Runs the workers' jobs here, where their work can be counted."""
    monkeypatch.setattr(WorkerPool, "_run", lambda _, job_limits, job, arguments: job(*arguments))


def counted(monkeypatch, module, name):
    """Returns a list that grows with each item that a generator function yields."""
    seen, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a: (seen.append(1) or each for each in function(*a)))
    return seen


@pytest.fixture
def packets_read(monkeypatch):
    seen, correct = [], container.TimestampCorrector.correct
    monkeypatch.setattr(
        container.TimestampCorrector, "correct", lambda *a: seen.append(1) or correct(*a)
    )
    return seen


def frames_of(path, during):
    part = files.open_excerpt(Blob(path), during, WHITE, LIMITS, never_interrupt)
    return list(part.read(range(len(part))))


@pytest.mark.parametrize(
    ("format", "codec", "options", "recordings"),
    [
        ("mpegts", "libx264", OPEN_GOP, 1),
        ("mpegts", "libx264", OPEN_GOP, 2),
        ("flv", "libx264", {"g": "20"}, 1),
        ("asf", "wmv2", {}, 1),
        ("avi", "libx264", OPEN_GOP, 1),
        ("avi", "mpeg4", {"bf": "2"}, 1),
        ("avi", "mjpeg", {"strict": "-2"}, 1),
        ("h264", "libx264", OPEN_GOP, 1),
    ],
)
def test_every_interval_of_a_video(tmp_path, packets_read, format, codec, options, recordings):
    """Reading from the start for each of the twenty would take twenty passes or more."""
    content = clip(PAN[: len(PAN) // recordings], format, codec, "yuv420p", options=options)
    content *= recordings
    whole = files.open_video(Blob(content), WHITE, LIMITS, never_interrupt)
    every = list(whole.read(range(len(whole))))
    path = tmp_path / "footage"
    path.write_bytes(content)
    packets_read.clear()
    for during in STRETCHES:
        if during.start < whole.duration:
            frames = frames_of(path, during)
            first = whole.times.searchsorted(during.start, "right") - 1
            assert frames == every[first : whole.times.searchsorted(during.end)]
    assert len(packets_read) < 6 * len(PAN)


def test_a_changed_file_is_indexed_again(tmp_path):
    path = tmp_path / "growing.ts"
    for count in (50, 100):
        path.write_bytes(clip(PAN[:count], "mpegts", "libx264", "yuv420p"))
        assert files.open_video(Blob(path), WHITE, LIMITS, never_interrupt).duration == count / 10


def test_a_damaged_frame_shifts_no_stretch_against_the_whole(tmp_path):
    undamaged = clip(PAN[:400], "avi", "mjpeg", "yuv420p", options={"strict": "-2"})
    content = bytearray(undamaged)
    start = content.index(b"\xff\xd8", len(content) // 10)
    stop = content.index(b"\xff\xd9", start)
    content[start:stop] = bytes(stop - start)
    path = tmp_path / "damaged.avi"
    path.write_bytes(content)
    whole = files.open_video(Blob(path), WHITE, LIMITS, never_interrupt)
    frames = frames_of(path, TimeRange(30, 31))
    assert frames == list(whole.read(range(len(whole))))[300:310]
    path.write_bytes(undamaged)
    assert frames == frames_of(path, TimeRange(30, 31))


@pytest.mark.parametrize(("format", "codec"), [("mpegts", "mp2"), ("avi", "pcm_s16le")])
def test_every_interval_of_an_audio_track(monkeypatch, format, codec):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, SAMPLE_RATE).astype(np.float32)
    blob = Blob(saved(noise, format, codec, starts=range(120)))
    frames = counted(monkeypatch, TrackReader, "_frames")
    whole = files.open_audio(blob, LIMITS).read()
    for_the_whole = len(frames)
    for during in STRETCHES:
        part = files.audio_during(blob, during, LIMITS).read()
        assert np.array_equal(part, whole[during.start * SAMPLE_RATE : during.end * SAMPLE_RATE])
    assert len(frames) < 2.2 * for_the_whole
