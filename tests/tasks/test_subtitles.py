"""Cues that a player can show."""

import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from glisk import InputError, Transcript
from glisk.tasks.speech.segments import Gap, Segment, Word
from glisk.tasks.speech.subtitles import CueLimits, cues_of

SENTENCE = (
    "When the gate was opened in the morning, the keeper counted all the tools in the shed, "
    "and ordered whatever was missing."
)


def spoken(text, start=0.0, pauses=()):
    words = []
    for index, word in enumerate(text.split()):
        start += dict(pauses).get(index, 0)
        words.append(Word(word, start, start + 0.3))
        start += 0.3
    return Segment(start=0, end=start + 9, text=f" {text}", tokens=[], words=words)


def test_cues_break_at_punctuation_and_keep_to_their_words():
    cues = cues_of([spoken(SENTENCE, 8)], CueLimits())
    assert [cue.text for cue in cues] == [
        "When the gate was opened in the morning,",
        "the keeper counted all the tools in the\nshed, and ordered whatever was missing.",
    ]
    assert [time for cue in cues for time in cue[:2]] == pytest.approx([8, 10.4, 10.4, 14.9])


def test_no_cue_stays_through_a_pause():
    first, second = cues_of([spoken("We wait and go on", pauses={2: 4})], CueLimits())
    assert (first.text, first.end, second.start) == ("We wait", 1, pytest.approx(4.6))


@pytest.mark.parametrize(
    "text", ["今日は天気がとても良いので、市場へ行きます。" * 4, "วันนี้อากาศดีมาก" * 12]
)
def test_scripts_without_spaces_wrap(text):
    cues = cues_of([Segment(start=0, end=20, text=text, tokens=[])], CueLimits())
    lines = [line for cue in cues for line in cue.text.splitlines()]
    assert "".join(lines) == text and max(map(cell_len, lines)) <= 42
    assert all(line[0].isalpha() for line in lines)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.text("ab,.語", min_size=1, max_size=50), st.floats(0, 3)), min_size=1),
    st.integers(2, 60),
    st.integers(1, 3),
)
def test_every_cue_is_within_its_limits_and_no_text_is_lost(words, width, count):
    text = " ".join(word for word, _ in words)
    segment = spoken(text, pauses={at: pause for at, (_, pause) in enumerate(words)})
    cues = cues_of([segment], CueLimits(width, count))
    assert "".join("".join(cue.text for cue in cues).split()) == text.replace(" ", "")
    for cue in cues:
        lines = cue.text.splitlines()
        assert 0 < cue.end - cue.start <= 7.001
        assert len(lines) <= count and max(map(cell_len, lines)) <= width
    assert all(before.end <= after.start for before, after in pairwise(cues))


def test_the_limits_can_be_changed_and_a_gap_is_shown():
    transcript = Transcript(30, "en", [spoken(SENTENCE)], [Gap(20, 23.5, "lost")])
    lines = transcript.to("srt", max_line_width=200, max_line_count=1).splitlines()
    assert lines[2] == SENTENCE and lines[6] == "[00:00:20.0 to 00:00:23.5: lost]"
    assert (
        re.search(r"missing.\n\[00:00:20", transcript.to("txt")) and "lost" not in transcript.text
    )
    with pytest.raises(InputError, match="max_line_count"):
        transcript.to("vtt", max_line_count=0)
