"""Which frames a watch asks about, and what it shows the model."""

import asyncio
import gc
import io
import itertools
import json
import re
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.awkward import clip
from support.media.visual import encoded, picture, user, video
from support.server.serving import until

from glisk import AsyncLLM, InputError, Observation, SamplingParams
from glisk.cli import main
from glisk.media.pacing import paced
from glisk.media.video import Frame
from glisk.tasks.watch.options import WatchSettings
from glisk.tasks.watch.scenes import SampledFrame, SceneDetector

ROOM = picture(320, 240)
SCENES = [picture(64, 64, seed) for seed in range(12)]


def with_visitor(x, size=70):
    frame = ROOM.copy()
    frame.paste("black", (x, 100, x + size, 100 + size))
    return frame


def chosen(pictures, threshold=WatchSettings.threshold, settle=WatchSettings.settle):
    """The seconds that are asked about, of images that come one a second."""
    scenes = SceneDetector(threshold, settle)
    looks = [
        look for timed in enumerate(pictures) for look in scenes.see(SampledFrame(Frame(*timed)))
    ]
    return [look.seconds for look in (*looks, *scenes.end())]


def watched(llm, source, **options):
    return list(llm.watch(source, "What?", greedy(3), **options))


def test_noise_compression_and_exposure_are_no_change():
    rng = np.random.default_rng(0)

    def filmed(number):
        noisy = np.asarray(ROOM) * rng.uniform(0.92, 1.08) + rng.normal(0, 12, (240, 320, 3))
        image = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
        return Image.open(io.BytesIO(encoded(image, "JPEG", quality=20 + 7 * (number % 10))))

    assert chosen(map(filmed, range(30))) == [0]


def slide(*lines):
    image = Image.new("RGB", (1280, 720), "white")
    ImageDraw.Draw(image).text((80, 80), "\n".join(lines), "black", font_size=44, spacing=30)
    return image


@pytest.mark.parametrize(
    ("pictures", "seconds"),
    [
        ([ROOM, ROOM, *[with_visitor(0)] * 5], [0, 2]),
        ([ROOM, with_visitor(0), *[with_visitor(100)] * 3, ROOM, ROOM], [0, 2, 5]),
        ([ROOM, with_visitor(0), ROOM, ROOM], [0, 1, 2]),
        ([ROOM, with_visitor(0, 120), *[with_visitor(200, 55)] * 2], [0, 1, 2]),
        ([ROOM, *(with_visitor(35 * step) for step in range(7))], [0, 3, 6, 7]),
        ([ROOM, *[with_visitor(0, 20)] * 5], [0]),
        ([ROOM, ROOM.point(lambda level: level // 4)], [0, 1]),
        ([ROOM, ROOM.resize((160, 120))], [0, 1]),
        ([Image.new("RGB", (64, 48), colour) for colour in ("#f00", "#080", "#f00")], [0, 1, 2]),
        (
            [
                slide("Why caches matter", "- Keys hash their contents", "- Hits change nothing"),
                slide("The scheduler", "- One budget of tokens a step", "- No phases at all"),
            ],
            [0, 1],
        ),
    ],
    ids="arrives visits passes leaves-a-bag roams small dark resized cuts slides".split(),
)
def test_what_counts_as_a_change(pictures, seconds):
    assert chosen(pictures) == seconds


def test_slow_change_adds_up_and_both_settings_count():
    assert chosen([with_visitor(0, size) for size in range(1, 60)]) == [0, 41, 56]
    assert chosen([ROOM, with_visitor(0, 20), ROOM], threshold=0.002) == [0, 1, 2]
    assert chosen([ROOM, with_visitor(0), with_visitor(100), ROOM], settle=0) == [0, 1, 2, 3]
    assert chosen([ROOM, SCENES[0]], threshold=1) == [0]


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ([n / 10 for n in range(26)], [0, 1, 2, 2.5]),
        ([0, 3, 3.2, 3.4, 60, 60.1], [0, 3, 3.4, 60, 60.1]),
        ([7.5, 7.9, 8.1], [7.5, 8.1]),
    ],
)
def test_pacing_keeps_the_last_frame_and_one_that_is_held(times, kept):
    assert [seconds for seconds, _ in paced(zip(times, times, strict=True), 1)] == kept


def test_a_still_scene_costs_nothing_and_a_change_is_answered_as_a_picture_is(load):
    llm = load("qwen3_vl")
    stats = runtime_of(llm).engine.stats
    seen = watched(llm, ((n / 5, SCENES[n // 100]) for n in range(300)))
    assert [(type(one), one.time, one.skipped) for one in seen] == [
        (Observation, time, 0) for time in (0, 20, 40)
    ]
    assert stats.pieces_encoded == 3
    for one, scene in zip(seen, SCENES, strict=False):
        asked = load("qwen3_vl").chat(user({"image": scene, "detail": "low"}, "What?"), greedy(3))
        assert (one.answer, one.picture) == (asked[0].outputs[0].text.strip(), scene)


def test_frames_are_small_unless_a_size_is_chosen(load):
    def pieces(llm, **options):
        return watched(llm, [(0, ROOM)], **options)[0].metrics.pieces

    assert pieces(load("smolvlm")) == 1
    assert pieces(load("smolvlm"), detail="high") > 1
    assert pieces(load("smolvlm", max_image_tokens=1000)) > 1


def test_frames_of_any_form_and_a_buffer_that_is_used_again(load, tmp_path):
    SCENES[3].save(tmp_path / "a.png")

    def frames():
        buffer = np.array(SCENES[0].convert("L"))
        yield np.float32(0), buffer
        buffer[:] = 0
        yield 1, buffer
        yield 2, encoded(SCENES[2])
        yield 3, tmp_path / "a.png"

    pictures = [one.picture for one in watched(load("qwen3_vl"), frames(), window=5)]
    assert pictures[0] == SCENES[0].convert("L").convert("RGB") and pictures[2:] == SCENES[2:4]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "smolvlm", "gemma3"])
def test_frames_that_stay_in_the_window_are_encoded_once(load, family):
    llm = load(family, enable_prefix_caching=False)
    seen = watched(llm, enumerate(SCENES), window=4)
    assert [one.metrics.pieces for one in seen] == [1, 2, 3, 4, *[5] * 8]
    assert [one.metrics.pieces_encoded for one in seen] == [1] * 12


def test_a_window_has_true_times_and_the_scene_before(load, script):
    frames = [(second, ROOM) for second in range(70)]
    frames += [(70, with_visitor(0)), (71, with_visitor(100)), (72, with_visitor(100))]
    assert [one.time for one in watched(load("smolvlm"), frames, window=5)] == [0, 71]
    assert re.findall(r"Frame from (.....)", script.prompts[-1].text) == ["00:00", "01:10", "01:11"]


def test_fields(load):
    options = {"fields": "people:integer,open:boolean"}
    (seen,) = load("qwen3_vl").watch(enumerate(SCENES[:1]), **options)
    (still,) = load("qwen3_vl").extract(SCENES[0], "open:boolean")
    assert isinstance(seen.answer["open"], bool) and seen.answer["open"] == still.values["open"]
    assert list(seen.answer) == ["people", "open"] and "people" in seen.flags


def test_a_slow_model_skips_to_the_present(load):
    is_waiting, may_go_on = threading.Semaphore(0), threading.Semaphore(0)

    def frames():
        for second in range(91):
            yield second, SCENES[second % 11]
            if second and second % 30 == 0:
                is_waiting.release()
                may_go_on.acquire()
        raise OSError("unplugged")

    watch = load("qwen3_vl").watch(frames(), "What?", greedy(1), live=True)
    assert next(watch).time == 0
    for present in (30, 60, 90):
        is_waiting.acquire()
        one = next(watch)
        assert (one.time, one.skipped) == (present, 29) and one.clock.tzinfo
        may_go_on.release()
    with pytest.raises(OSError, match="unplugged"):
        next(watch)


def test_memory_is_flat_over_an_hour(load, monkeypatch):
    alive = weakref.WeakValueDictionary()
    make = Image.Image.__init__
    monkeypatch.setattr(
        Image.Image, "__init__", lambda image: (make(image), alive.update({id(image): image}))[0]
    )

    def frames():
        for minute in range(60):
            if minute in (10, 59):
                gc.collect()
                held.append((len(alive), tracemalloc.get_traced_memory()[0]))
            scene = picture(64, 64, minute)
            yield from ((60 * minute + second, scene) for second in range(60))

    held = []
    llm = load("qwen3_vl", enable_prefix_caching=False, encoder_cache_bytes=16 << 10)
    tracemalloc.start()
    try:
        count = sum(1 for _ in llm.watch(frames(), "What?", greedy(1), window=100))
    finally:
        tracemalloc.stop()
    pictures, size = np.subtract(held[1], held[0])
    assert count == 60 and pictures < 15
    assert size < 2 << 20  # The cells of every frame would take 9 MB.


def test_a_file_is_read_whole_with_its_own_times(load, tmp_path):
    path = tmp_path / "a.mp4"
    path.write_bytes(video([scene for scene in SCENES[:4] for _ in range(25)], 10, g="10"))
    llm = load("qwen3_vl")
    assert [(one.time, one.clock) for one in watched(llm, path)] == [
        (time, None) for time in (0, 3, 5, 8)
    ]
    assert [one.time for one in watched(llm, path, fps=10)] == [0, 2.5, 5, 7.5]
    assert [one.time for one in watched(llm, path, start="0:04", end=7)] == [4, 5]
    assert [one.time for one in watched(llm, f"{path.as_uri()}#t=4,7")] == [4, 5]


def test_watching_from_asyncio(tiny):
    async def run():
        with AsyncLLM(tiny("qwen3_vl"), device="cpu") as llm:
            times = [one.time async for one in llm.watch(enumerate(SCENES[:3]), "A", greedy(1))]
            watch = llm.watch(itertools.repeat((0, ROOM)), "A", greedy(1))
            await anext(watch)
            waiting = asyncio.ensure_future(anext(watch))
            await asyncio.sleep(0)
            waiting.cancel()
            await asyncio.wait([waiting])
            return times

    assert asyncio.run(run()) == [0, 1, 2]
    until(lambda: not any("glisk-watch" in thread.name for thread in threading.enumerate()))


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ([], {}, "no frames"),
        ([ROOM], {}, "frame 1: it must be a pair"),
        ([(1, ROOM), (0, ROOM)], {}, "frame 2: its time, 0, must be"),
        ([(0, 5)], {}, "frame 1: a int is not"),
        (1.5, {}, "a source is a URL"),
        ("missing.mp4", {}, "missing.mp4: cannot read the file"),
        ("/dev/null", {}, "/dev/null: "),
        ([(0, ROOM)], {"threshold": 5}, "threshold must be a number from 0 to 1"),
        ([(0, ROOM)], {"fps": 0}, "fps must be"),
        ([(0, ROOM)], {"window": 9000}, "may hold 9003 frames, but a prompt has room for"),
        ([(0, ROOM)], {"fields": "a:colour"}, "type must be one of"),
        ([(0, ROOM)], {"treshold": 1}, "no option treshold"),
        ([(0, ROOM)], {"prompt": None}, "nothing to ask"),
        ([(0, ROOM)], {"sampling_params": SamplingParams(n=2)}, "n must be 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(load, source, options, cause):
    with pytest.raises(InputError, match=cause):
        list(
            load("qwen3_vl").watch(
                source, **{"prompt": "A", "sampling_params": greedy(1)} | options
            )
        )


def test_the_command(tiny, tmp_path, script, capsys):
    (tmp_path / "a.mov").write_bytes(clip([SCENES[0]] * 3 + [SCENES[1]] * 3, rate=1))
    script.say("None.", "One.")
    words = "watch", str(tmp_path / "a.mov"), "--prompt", "Cars?", "--window", "0:05"
    assert main([*words, "--model", str(tiny("qwen3_vl"))]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"time": 0, "answer": "None."},
        {"time": 3, "answer": "One."},
    ]
    assert main(["watch", "missing.mp4", "--prompt", "A", "--model", "/no/model"]) == 1
    assert "missing.mp4: cannot read the file" in capsys.readouterr().err
