"""Recordings are heard as a player plays them, and long ones are cut at their pauses."""

import io

import av
import numpy as np
import pytest
from support.media.audio import SAMPLE_RATE, heard, saved, silence, tone
from support.media.visual import movie

from glisk import InputError
from glisk.media.arrays import audio_from_array
from glisk.media.audio import Audio
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.media.stored_audio import StoredAudio
from glisk.media.times import ALL_TIME
from glisk.tasks.speech.levels import is_quiet
from glisk.tasks.speech.windows import windows
from glisk.utils.interrupts import never_interrupt


def loudness(samples):
    """The amplitude of a sine that is as loud."""
    return np.sqrt(2 * np.mean(np.square(samples)))


def assert_is_tone(samples, seconds, level=0.3):
    assert len(samples) / SAMPLE_RATE == pytest.approx(seconds, abs=0.15)
    middle = samples[SAMPLE_RATE // 4 : 3 * SAMPLE_RATE // 4]
    assert abs(np.fft.rfft(middle)).argmax() * 2 == 440
    assert loudness(middle) == pytest.approx(level, rel=0.07)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "channels", "options"),
    [
        ("wav", "pcm_u8", 8000, 1, {}),
        ("wav", "pcm_mulaw", 8000, 1, {}),
        ("wav", "pcm_s24le", 96_000, 2, {}),
        ("wav", "pcm_f32le", 44_100, 6, {}),
        ("mp3", "libmp3lame", 44_100, 2, {}),
        ("flac", "flac", 22_050, 2, {}),
        ("ogg", "libopus", 48_000, 1, {}),
        ("ipod", "aac", 44_100, 2, {}),
        ("adts", "aac", 32_000, 1, {}),
        ("webm", "libopus", 48_000, 2, {"live": "1"}),  # As browsers record: it has no duration.
    ],
)
def test_every_format_rate_and_layout(container, codec, rate, channels, options):
    samples = np.tile(tone(1, rate=rate), (channels, 1))
    assert_is_tone(heard(saved(samples, container, codec, rate, **options)), 1)


def test_channels_that_cancel_are_not_mixed():
    assert_is_tone(heard(saved(np.stack([tone(1), -tone(1)]))), 1)
    assert_is_tone(heard(saved(np.stack([tone(1), silence(1)]))), 1, level=0.15)


def test_joined_files_are_heard_whole_though_their_rates_differ():
    first = saved(tone(1, rate=44_100), "mp3", "libmp3lame", 44_100)
    second = saved(np.tile(tone(1, rate=22_050), (2, 1)), "mp3", "libmp3lame", 22_050)
    samples = heard(first + second)
    assert_is_tone(samples, 2.05)
    assert_is_tone(samples[-SAMPLE_RATE:], 1)


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), ("mp3", "libmp3lame")])
def test_a_file_that_was_cut_off_is_heard_as_far_as_it_goes(container, codec):
    content = saved(tone(4), container, codec)
    assert_is_tone(heard(content[: len(content) // 2]), 1.95)


def test_a_pause_in_the_recording_keeps_later_times():
    samples = heard(saved(tone(1), "matroska", starts=(0, 3)))
    assert_is_tone(samples, 4)
    assert not samples[SAMPLE_RATE + 100 : 3 * SAMPLE_RATE - 100].any()


def test_errors_name_their_cause():
    m4a = saved(tone(1), "ipod", "aac")
    for content, cause in [
        (b"", "empty"),
        (saved(tone(1))[:78], "empty"),
        (m4a[: len(m4a) // 2], "sound or a video"),
        (movie(32, 32, 2, 2).content, "no sound"),
        (saved(tone(1) * np.nan, codec="pcm_f32le"), "not numbers"),
    ]:
        with pytest.raises(InputError, match=cause):
            heard(content)
    with pytest.raises(InputError, match=r"limit of 20 s \(--media-limits.sound_seconds\)"):
        heard(saved(silence(60), "flac", "flac"), sound_seconds=20)


def test_arrays_of_any_rate_type_and_order():
    stereo = np.tile(tone(1, rate=48_000), (2, 1))
    for array in [stereo, stereo.T, (stereo[0] * 32767).astype(np.int16)]:
        assert_is_tone(audio_from_array(array, 48_000, MediaLimits()).read(), 1)
    with pytest.raises(InputError, match="floats, int16 or int32"):
        audio_from_array(np.ones(9, np.uint8), SAMPLE_RATE, MediaLimits())


def noise(seconds, slope=0):
    """Its power falls as frequency to the `slope`: white at 0, pink at 1, and brown at 2."""
    spectrum = np.fft.rfft(np.random.default_rng(slope).normal(size=seconds * SAMPLE_RATE))
    samples = np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** (slope / 2))
    return (samples / samples.std()).astype(np.float32)


def syllables(seconds):
    times = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    return tone(seconds) * (times % 0.5 < 0.3)


@pytest.mark.parametrize("level", [0.0003, 0.1])
def test_silence_hiss_and_hum_are_quiet_but_soft_audio_is_not(level):
    for steady in [silence(30), tone(30, 50), tone(30, 1000), *(noise(30, n) for n in range(3))]:
        assert is_quiet(level * steady)
    assert not is_quiet(level * (30 * syllables(30) + noise(30)))


def test_windows_without_a_voice_end_in_pauses_and_leave_out_only_silence():
    parts = [silence(40), syllables(27), silence(1), syllables(20), silence(65), syllables(3)]
    samples = np.concatenate(parts)
    found = list(windows(Audio([samples], MediaLimits()), [], 30 * SAMPLE_RATE, 0))
    covered = np.zeros(len(samples), int)
    for window in found:
        assert window.seconds <= 30 and np.array_equal(
            window.samples, samples[window.start : window.stop]
        )
        covered[window.start : window.stop] += 1
    assert (covered[samples != 0] == 1).all()
    assert len(found) == 3 and 39.3 < found[0].time(0) < 40
    assert not samples[found[0].stop - 400 : found[0].stop + 400].any()


def decoded(content, track=None):
    return StoredAudio(Blob(content), ALL_TIME, MediaLimits(), never_interrupt, track).decode()


@pytest.mark.parametrize("wild", [1e30, np.inf, np.nan])
def test_a_wild_sample_spoils_only_its_moment(wild):
    samples = tone(3, rate=44100)
    samples[66150] = wild
    audio = decoded(saved(samples, codec="pcm_f32le", rate=44100))
    assert abs(audio.read()).max() < 3 and not audio.damaged
    assert loudness(audio.read(25000)) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("junk", ["zeros", "noise"])
@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("adts", "aac"), ("mp4", "aac"), ("flac", "flac")],
)
def test_sound_that_cannot_be_decoded_is_noted_with_its_time(container, codec, junk):
    whole = saved(0.1 * noise(20).clip(-9, 9).astype(np.float32), container, codec)
    assert not decoded(whole).damaged
    start, size = len(whole) // 2, len(whole) // 5
    patch = bytes(size) if junk == "zeros" else np.random.default_rng(0).bytes(size)
    damaged = decoded(whole[:start] + patch + whole[start + size :]).damaged
    assert damaged[0].start == pytest.approx(10, abs=1) and damaged[-1].end < 16
    assert sum(each.end - each.start for each in damaged) > 2


def test_a_track_is_chosen_by_its_number_or_language():
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as out:
        streams = [out.add_stream("flac", rate=SAMPLE_RATE, layout="mono") for _ in range(3)]
        for stream, language in zip(streams[1:], ("ger", "jpn"), strict=True):
            stream.metadata["language"] = language
        for seconds, stream in enumerate(streams, 1):
            frame = av.AudioFrame.from_ndarray(tone(seconds)[None], format="flt", layout="mono")
            frame.rate, frame.pts = SAMPLE_RATE, 0
            out.mux([*stream.encode(frame), *stream.encode()])
    found = [decoded(file.getvalue(), track) for track in (None, 2, "de", "deu", "ja")]
    assert [round(each.seconds) for each in found] == [1, 2, 2, 2, 3]
    assert list(map(str, found[1].tracks)) == ["2 (ger)", "1", "3 (jpn)"]
    for track in (4, "fr", "?"):
        with pytest.raises(InputError, match=r"it has 1, 2 \(ger\), 3"):
            decoded(file.getvalue(), track)
