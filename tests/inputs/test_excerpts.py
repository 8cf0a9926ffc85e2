"""A part of a video or a recording, and a batch with a row for each stretch."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.checkpoints.oracle import greedy
from support.media.audio import saved
from support.media.awkward import clip
from support.media.visual import data_url, movie, picture, user, video
from support.server.serving import ask, serve, website

from glisk import InputError
from glisk.cli import main
from glisk.media import files, urls
from glisk.media.appearance import WHITE
from glisk.media.audio import SAMPLE_RATE
from glisk.media.blob import Blob
from glisk.media.decoders import video as video_decoder
from glisk.media.decoders import video_index
from glisk.media.limits import MediaLimits
from glisk.media.times import TimeRange, parse_time
from glisk.media.video import VideoExcerpt
from glisk.tasks.extraction.extractor import Extraction, Extractor
from glisk.utils.interrupts import never_interrupt

LIMITS = MediaLimits()
WIDE = picture(700, 48)
PAN = [WIDE.crop((2 * i, 0, 2 * i + 64, 48)) for i in range(300)]
TWELVE_SECONDS = clip(movie(64, 64, 12, 1).frames, rate=1)
ASK = "--prompt", "What?", "--max-tokens", "4"


def times_in(llm, token_ids):
    prompt = llm.get_tokenizer().decode(token_ids)
    return [float(time) for time in re.findall(r"<([\d.]+) seconds>", prompt)]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1:30", 90), ("01:30.5", 90.5), ("1:02:03", 3723), ("75:00", 4500), (".5", 0.5)],
)
def test_times_as_people_write_them(text, seconds):
    assert parse_time(text, "it") == seconds


@pytest.mark.parametrize("value", ["", "-1", -1, "1:75", "1:2:3:4", "nan", float("nan"), True, [1]])
def test_what_is_no_time(value):
    with pytest.raises(InputError, match="it must be a time"):
        parse_time(value, "it")


@pytest.mark.parametrize(
    ("fragment", "start", "end"),
    [
        ("#t=10,20", "10", "20"),
        ("#t=10", "10", None),
        ("#t=,20", None, "20"),
        ("#t=npt:0:02:00,121.5", "0:02:00", "121.5"),
        ("#track=a&t=1%3A30&id=b", "1:30", None),
        ("", None, None),
    ],
)
def test_media_fragments(fragment, start, end):
    assert urls.split_times("http://a/b?t=1" + fragment) == ("http://a/b?t=1", start, end)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {"x264-params": "keyint=25:scenecut=0"}),
        ("mp4", "libx264", {"x264-params": "keyint=25:scenecut=0:open-gop=1"}),
        ("mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=10:bframes=0:ref=1"}),
        ("matroska", "libx264", {"x264-params": "keyint=25:scenecut=0:open-gop=1"}),
        ("mpegts", "libx264", {"x264-params": "keyint=25:scenecut=0:open-gop=1"}),
        ("vob", "mpeg2video", {"bf": "2"}),
        ("flv", "libx264", {"g": "25"}),
        ("avi", "libx264", {"g": "25"}),
        ("h264", "libx264", {"g": "25"}),
    ],
)
def test_an_excerpt_has_the_frames_that_playing_gives(container, codec, options):
    blob = Blob(clip(PAN, container, codec, "yuv420p", options=options))
    whole = files.open_video(blob, WHITE, LIMITS, never_interrupt)
    every = list(whole.read(range(len(whole))))
    for during in map(TimeRange, (0, 2.95, 7.45, 9.9, 11, 27.5), (1, 4, 8, 12, 11.01, 99)):
        if during.start < whole.duration:
            part = files.open_excerpt(blob, during, WHITE, LIMITS, never_interrupt)
            expected = VideoExcerpt(whole, during)
            assert (part.times.tolist(), part.duration) == (
                expected.times.tolist(),
                expected.duration,
            )
            first = whole.times.searchsorted(during.start, "right") - 1
            assert list(part.read(range(len(part)))) == every[first : first + len(part)]
    with pytest.raises(InputError, match=f"it ends at {whole.duration:g} s"):
        files.open_excerpt(blob, TimeRange(31), WHITE, LIMITS, never_interrupt)


@pytest.mark.parametrize("container", ["mpegts", "matroska"])
def test_an_excerpt_of_joined_recordings(container):
    halves = [clip(PAN[at : at + 100], container, "libx264", "yuv420p") for at in (0, 100)]
    blob = Blob(b"".join(halves))
    whole = files.open_video(blob, WHITE, LIMITS, never_interrupt)
    for during in (TimeRange(9, 11), TimeRange(whole.duration - 2)):
        part = files.open_excerpt(blob, during, WHITE, LIMITS, never_interrupt)
        expected = VideoExcerpt(whole, during)
        assert list(part.sample([0, 5, 9])) == list(expected.sample([0, 5, 9]))


@pytest.fixture(scope="module")
def hour():
    frames = [Image.new("RGB", (32, 32), (second % 250,) * 3) for second in range(3600)]
    return lambda container: video(frames, 1, container=container, g="10", preset="ultrafast")


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_ten_seconds_of_an_hour_are_all_that_is_decoded(hour, container, monkeypatch):
    blob = Blob(hour(container))
    index = video_index.index(blob, LIMITS, TimeRange(3005, 3015))
    assert len(index.times) < (3100 if container == "mpegts" else 100)
    decoded = []
    decode = video_decoder.VideoDecoder._decoded
    monkeypatch.setattr(
        video_decoder.VideoDecoder,
        "_decoded",
        lambda *args: (decoded.append(1) or frame for frame in decode(*args)),
    )
    first = int(index.times.searchsorted(3005))
    parts = index.decode(blob, range(first, first + 10), WHITE, LIMITS)
    assert [part.seconds for part in parts if not isinstance(part, bytes)] == [*range(3005, 3015)]
    assert len(decoded) == 15


def test_an_excerpts_file_is_not_hashed_and_may_change(load, tmp_path, monkeypatch):
    monkeypatch.setattr(Blob, "digest", property(lambda _: pytest.fail("it was hashed")))
    llm, path = load("qwen3_vl"), tmp_path / "a.mov"
    messages = user({"type": "video", "video": path, "video_start": 1})
    encoded = []
    for seed in (0, 0, 1):
        path.write_bytes(movie(64, 64, 3, 1, seed).content)
        encoded.append(llm.chat(messages, greedy(1))[0].metrics.pieces_encoded)
    assert encoded == [1, 0, 1]


@pytest.mark.parametrize(
    ("container", "codec", "tolerance"),
    [
        ("wav", "pcm_s16le", 0),
        ("flac", "flac", 0),
        ("mp3", "libmp3lame", 0.02),
        ("mp4", "aac", 0.02),
        ("matroska", "flac", 0.02),
        ("ogg", "libopus", 0),
    ],
)
def test_a_part_of_a_recording(container, codec, tolerance):
    times = np.arange(30 * SAMPLE_RATE) / SAMPLE_RATE
    sweep = (0.3 * np.sin(2 * np.pi * (100 + 5 * times) * times)).astype(np.float32)
    blob = Blob(saved(sweep, container, codec))
    whole = files.open_audio(blob, LIMITS).read()
    short = MediaLimits(sound_seconds=6)
    for start, end in ((0.5, 2), (19.5, 21), (25, 40)):
        part = files.audio_during(blob, TimeRange(start, end), short).read()
        np.testing.assert_allclose(
            part, whole[int(start * SAMPLE_RATE) : end * SAMPLE_RATE], atol=tolerance
        )
    assert files.audio_during(blob, TimeRange(31), short) is None


def test_every_way_to_choose_a_part(load, tmp_path):
    path = tmp_path / "a.mov"
    path.write_bytes(TWELVE_SECONDS)
    llm = load("qwen3_vl", allowed_local_media_path=tmp_path, allowed_media_domains=["127.0.0.1"])
    with website({"/a": TWELVE_SECONDS}) as site:
        for part in [
            {"type": "video", "video": path, "video_start": "0:04", "video_end": 8},
            {"type": "video_url", "video_url": {"url": f"{site.url}/a#t=4,8"}},
            {"type": "video", "video": f"{path.as_uri()}#t=0:04,0:08"},
            {"type": "video", "video": data_url(TWELVE_SECONDS) + "#t=4,5", "video_end": 8},
        ]:
            assert times_in(llm, llm.chat(user(part), greedy(1))[0].prompt_token_ids) == [4.5, 6.5]
    with pytest.raises(InputError, match="video_start must be a time"):
        llm.chat(user({"type": "video", "video": f"{path.as_uri()}#t=soon"}))
    still = {"type": "image", "image": data_url(picture(40, 40)) + "#t=soon"}
    assert llm.chat(user(still), greedy(1))[0].metrics.pieces == 1


@pytest.mark.parametrize(
    ("family", "told"),
    [
        ("smolvlm", "Frame from 00:04:"),
        ("qwen2_5_vl", "The video from 4.0 seconds to 8.0 seconds:"),
        ("internvl", "The video from 4.0 seconds to 8.0 seconds:"),
    ],
)
def test_each_family_is_told_the_true_times(load, family, told):
    llm, part = load(family), {"type": "video", "video": TWELVE_SECONDS}
    parts = part | {"video_start": 4, "video_end": 8}, part
    excerpt, whole = llm.chat([user(part) for part in parts], greedy(1))
    prompt = llm.get_tokenizer().decode(excerpt.prompt_token_ids)
    assert told in prompt and prompt.count("The video from") == told.count("The video from")
    assert "The video from" not in whole.prompt


def test_the_server_takes_a_part_and_opens_no_stream(tiny):
    def video_url(url):
        return {"type": "video_url", "video_url": {"url": url}}

    with serve(tiny("qwen3_vl")) as server:
        whole, part = (
            ask(server, video_url(data_url(TWELVE_SECONDS) + fragment)).json()["usage"]
            for fragment in ("", "#t=4,8")
        )
        assert part["prompt_tokens"] < whole["prompt_tokens"] / 2
        for url in (server.url.replace("http", "rtsp"), "/dev/video0!"):
            refusal = ask(server, video_url(url))
            assert refusal.status_code == 400 and "URL" in refusal.text


@pytest.fixture
def glisk(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.mov").write_bytes(TWELVE_SECONDS)
    return lambda *words: main([*words, "--model", str(tiny("qwen3_vl"))])


def json_rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_start_and_end_on_the_command_line(glisk, load, script, capsys):
    assert glisk("ask", "a.mov", "What?", "--start", "0:04", "--end", "8") == 0
    assert times_in(load("qwen3_vl"), script.prompts[-1].token_ids.tolist()) == [4.5, 6.5]
    assert glisk("inspect", "a.mov", "--start", "10") == 0
    assert "2 frames from 10.0 to 11.0 s" in capsys.readouterr().out
    assert glisk("ask", "a.mov", "What?", "--start", "8", "--end", "4") == 1
    assert "must come after the start" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        glisk("ask", "a.mov", "What?", "--start", "soon")
    assert "--start: it must be a time" in capsys.readouterr().err


def test_a_row_for_each_stretch(glisk, load):
    assert glisk("batch", "a.mov", "--every", "5", "-o", "out.jsonl", *ASK) == 0
    rows = json_rows("out.jsonl")
    assert [(row["start"], row["end"]) for row in rows] == [(0, 5), (5, 10), (10, 12)]
    llm = load("qwen3_vl")
    for row in rows:
        part = {"video": "a.mov", "video_start": row["start"], "video_end": row["end"]}
        assert llm.chat(user(part, "What?"), greedy(4))[0].outputs[0].text.strip() == row["answer"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_stretches_resume(glisk, capsys, name):
    command = "batch", "a.mov", "-o", name, "--start", "1", "--end", "9", *ASK, "--every"
    assert glisk(*command, "2.5") == 0
    whole = Path(name).read_bytes()
    Path(name).write_bytes(b"".join(whole.splitlines(keepends=True)[:-1])[:-9])
    assert glisk(*command, "2") == 1
    assert "another every" in capsys.readouterr().err
    assert glisk(*command, "2.5") == 0
    assert "4 rows (2 were there already)" in capsys.readouterr().err
    assert Path(name).read_bytes() == whole


def test_stretches_of_a_folder_with_fields(glisk, monkeypatch):
    Path("in").mkdir()
    Path("a.mov").rename("in/a.mov")
    picture(40, 40).save("in/b.png")
    Path("in/c.mp4").write_text("junk")
    found = Extraction({"cars": 2, "end": True}, {}, {})
    monkeypatch.setattr(Extractor, "extract", lambda *_: found)
    fields = "--fields", "cars:integer,end:boolean"
    assert glisk("batch", "in", "--every", "6", "-o", "out.csv", *fields) == 3
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["file", "start", "end", "cars", "answer.end", "flags", "error"]
    assert [row[:5] for row in rows] == [
        ["a.mov", "0", "6", "2", "true"],
        ["a.mov", "6", "12", "2", "true"],
        ["b.png", "", "", "2", "true"],
        ["c.mp4", "", "", "", ""],
    ]
    assert "known format" in rows[-1][-1]
