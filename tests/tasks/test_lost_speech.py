"""Finding a voice, its language, and what a model has skipped."""

import difflib
import json
from itertools import pairwise

import numpy as np
import pytest
from support.media.audio import SAMPLE_RATE, saved
from support.media.voices import SAID, chimes, joined, voice, words

from glisk.cli import main
from glisk.media.audio import Audio
from glisk.media.limits import MediaLimits
from glisk.tasks.speech import coverage
from glisk.tasks.speech.language_id import LanguageTracker
from glisk.tasks.speech.segments import Segment, Word
from glisk.tasks.speech.voice.stretches import StretchFinder
from glisk.tasks.speech.whisper.recogniser import WhisperRecogniser
from glisk.tasks.speech.windows import AudioWindow, Stretch, windows

MODEL = "openai/whisper-tiny"
pytestmark = pytest.mark.xdist_group("whisper")


def span(start, stop):
    return range(round(start * SAMPLE_RATE), round(stop * SAMPLE_RATE))


def stretches(samples, longest=30, step=None):
    finder = StretchFinder(longest * SAMPLE_RATE)
    blocks = np.split(samples, range(step, len(samples), step)) if step else [samples]
    return [each for block in blocks for each in finder.push(block)] + finder.close()


def test_a_voice_is_told_from_music_at_any_level_and_however_it_arrives():
    samples = joined(chimes(6), 0.02 * voice("weather"), 3, "german", 2, noise=0.0002)
    found = stretches(samples)
    assert found == stretches(samples, step=333)
    seconds = [(each.start / SAMPLE_RATE, each.stop / SAMPLE_RATE) for each in found]
    assert seconds[0][0] == pytest.approx(6.3, abs=0.3)
    assert 6 < sum(stop - start for start, stop in seconds) < 8.5
    assert not any(start < 12 and stop > 10.5 for start, stop in seconds)


def test_a_long_stretch_is_cut_with_nothing_left_out():
    (whole,), parts = (stretches(voice("station"), longest) for longest in (30, 1))
    assert max(map(len, parts)) <= SAMPLE_RATE
    assert sum(map(len, parts)) == pytest.approx(len(whole), abs=0.3 * SAMPLE_RATE)


def test_windows_have_one_language_and_no_long_pause():
    given = [(1, 9, "en"), (10, 25, "en"), (26, 35, "en"), (36, 40, "de"), (50, 52, "de")]
    audio = Audio([joined(53, noise=0)], MediaLimits())
    labelled = [Stretch(span(start, stop), language) for start, stop, language in given]
    found = list(windows(audio, labelled, 30 * SAMPLE_RATE, 2 * SAMPLE_RATE))
    assert [(each.time(0), each.time(30), each.language) for each in found] == [
        (0, 25.5, "en"),
        (25.5, 35.5, "en"),
        (35.5, 40.3, "de"),
        (49.7, 53, "de"),
    ]


def test_a_language_stays_until_another_is_evident():
    script = [{"en": 0.99}, {"cy": 0.99}, {"cy": 0.5, "en": 0.4}, {"de": 0.6}, {"de": 0.9}]
    tracker = LanguageTracker(lambda samples, closely: script.pop(0))
    given = [span(0, 3), span(4, 7), span(7.4, 8), span(11, 11.5), span(12, 15)]
    labelled = tracker.label(Audio([joined(16)], MediaLimits()), given)
    assert [each.language for each in labelled] == ["en", "en", "en", "de", "de"] and not script


def skipping(skipped, also_alone):
    """Returns a recogniser with a word for each half second of voice, except in `skipped`."""

    def recognise(window):
        is_alone = window.seconds < len(skipped) / SAMPLE_RATE + 1.5
        starts = [at for each in window.voice for at in each[:: SAMPLE_RATE // 2]]
        kept = [
            at / SAMPLE_RATE for at in starts if at not in skipped or (is_alone and not also_alone)
        ]
        timed = [Word("word", at, at + 0.5) for at in kept]
        text = " word" * len(kept)
        return (
            [Segment(start=kept[0], end=kept[-1], text=text, tokens=[], words=timed)]
            if kept
            else []
        )

    return recognise


@pytest.mark.parametrize("skipped", [span(6, 9), span(13, 17)], ids=["a stretch", "a part of one"])
@pytest.mark.parametrize("also_alone", [False, True])
def test_what_was_skipped_is_heard_by_itself_or_else_reported(skipped, also_alone):
    window = AudioWindow(0, joined(22), (span(1, 5), span(6, 9), span(10, 21)))
    segments, gaps = coverage.hear(window, skipping(skipped, also_alone))
    starts = [word.start for segment in segments for word in segment.words]
    assert all(before < after for before, after in pairwise(starts))
    if also_alone:
        times = [skipped.start / SAMPLE_RATE, skipped.stop / SAMPLE_RATE]
        assert [[gap.start, gap.end] for gap in gaps] == [pytest.approx(times, abs=0.3)]
    else:
        assert len(starts) >= 35 and not gaps


@pytest.mark.parametrize("seed", range(3))
def test_no_six_words_are_lost_in_a_row(load, seed):
    random = np.random.default_rng(seed)
    names = random.choice(["weather", "station"], 10).tolist()
    levels = random.choice([0.05, 0.3, 1], len(names)).tolist()
    parts = [
        part
        for name, level in zip(names, levels, strict=True)
        for part in (level * voice(name), random.uniform(0.3, 8))
    ]
    transcript = load(MODEL).transcribe((joined(*parts, seed=seed), SAMPLE_RATE))
    said = words(" ".join(map(SAID.get, names)))
    edits = difflib.SequenceMatcher(None, said, words(transcript.text), False).get_opcodes()
    assert max(abs((b - a) - (d - c)) for _, a, b, c, d in edits) < 6 and not transcript.gaps


def test_each_stretch_has_its_language_and_music_has_none(load):
    samples = joined(chimes(35), "weather", 0.8, "german", 0.8, "station")
    transcript = load(MODEL).transcribe((samples, SAMPLE_RATE))
    languages = [segment.language for segment in transcript.segments]
    assert transcript.language == languages[0] == languages[-1] == "en" and "de" in languages
    assert {"weather", "mutter", "ticket"} <= set(words(transcript.text))
    assert transcript.words[0].start == pytest.approx(35, abs=0.4)


def test_a_voice_without_text_is_in_the_output_and_the_status(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(WhisperRecogniser, "recognise", lambda *_, **__: [])
    (path := tmp_path / "a.wav").write_bytes(saved(joined(10, "station", 3)))
    assert main(["transcribe", str(path), "-m", MODEL, "--device", "cpu", "--to", "json"]) == 3
    out, err = capsys.readouterr()
    (gap,) = json.loads(out)["gaps"]
    assert (gap["start"], gap["end"]) == pytest.approx((10.3, 13.8), abs=0.5)
    assert "a.wav, 00:00:10" in err and coverage.NO_TEXT in err
