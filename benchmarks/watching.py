"""Processor time for a minute of footage: `watch`, against asking about one frame a second.

    python benchmarks/watching.py CLIP ... [--model MODEL]
    python benchmarks/watching.py CLIP --hour

Both ways get the same question, frames of the same size and a newly loaded model, so no cache has
seen a frame. The target is 5 times less on the clip with the least motion.

--hour repeats an MP4 file for an hour, and needs the `test` extra. It times the reading of ten
seconds of that, and measures the memory of `glisk watch` along it, with a tiny model.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import av
import psutil
from PIL import Image
from tree_memory import resident_bytes

from glisk import LLM, SamplingParams
from glisk.config.defaults import DEFAULT_MODEL
from glisk.media.pacing import paced
from glisk.media.video import Frame
from glisk.tasks.watch.scenes import SampledFrame, change

PARAMS = SamplingParams(temperature=0, max_tokens=24)
DESCRIBE = "Describe the picture in one sentence."
PERSON = r"\b(person|man|woman|people|individual|girl|boy)\b"
CAR = r"\b(cars?|vehicles?|suv|van)\b"
ONE, TWO, THREE = r"\b(one|1|single) ", r"\b(two|2) ", r"\b(three|3) "
# For Intel IoT DevKit's sample videos: a question, and each event's seconds with the words that
# name it. The events are model-labelled, from one or two frames a second.
EVENTS = {
    "one-by-one-person-detection.mp4": (
        DESCRIBE,
        [
            (start, end, PERSON)
            for start, end in [(7, 19), (23, 44), (51, 69), (75, 86), (93, 119), (124, 135)]
        ],
    ),
    "car-detection.mp4": (DESCRIBE, [(5, 8, CAR), (15, 18.5, CAR), (25.5, 27.5, CAR)]),
    "bottle-detection.mp4": (
        "How many bottles are there?",
        [
            *[(8, 11, TWO), (13, 16, THREE), (18, 21, ONE), (23, 27, TWO)],
            *[(28, 31, THREE), (33, 34, TWO), (36, 39, THREE)],
        ],
    ),
}
MARGIN_SECONDS = 0.1  # A second's first frame comes a little after it.


def processor_seconds():
    """Of this process and its workers, ended or not."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children()))


def each_second(clip):
    with av.open(clip) as container:
        timed = ((frame.time, frame) for frame in container.decode(video=0))
        for seconds, frame in paced(timed, 1):
            yield Frame(seconds, frame.to_image())


def ask(llm, picture, question):
    messages = [{"role": "user", "content": [{"image": picture, "detail": "low"}, question]}]
    return llm.chat(messages, PARAMS)[0].outputs[0].text


def every_second(llm, clip, question):
    return [(frame.seconds, ask(llm, frame.image, question)) for frame in each_second(clip)]


def watch(llm, clip, question):
    return [(seen.time, seen.answer) for seen in llm.watch(clip, question, PARAMS)]


def measure(way, model, clip, question):
    with LLM(model) as llm:
        ask(llm, Image.new("RGB", (64, 64)), "Ready?")
        before = processor_seconds()
        answers = way(llm, clip, question)
        return answers, processor_seconds() - before


def caught(events, answers):
    """Says how many events were asked about, how many an answer named, and which were not."""
    unasked, unnamed = [], []
    for start, end, words in events:
        during = [text for at, text in answers if start <= at <= end + MARGIN_SECONDS]
        if not during:
            unasked.append(start)
        if not any(re.search(words, text, re.IGNORECASE) for text in during):
            unnamed.append(start)
    return (
        f"of {len(events)} events, asked about {len(events) - len(unasked)} (not at {unasked}), "
        f"named {len(events) - len(unnamed)} (not at {unnamed})"
    )


def compare(model, clip):
    question, events = EVENTS.get(clip.name, (DESCRIBE, []))
    looks = list(map(SampledFrame, each_second(clip)))
    motion = mean(itertools.starmap(change, itertools.pairwise(looks)))
    minutes = looks[-1].seconds / 60
    print(f"{clip.name}: {60 * minutes:.0f} s, {motion:.1%} of the picture changes in a second")
    costs = []
    for way in (every_second, watch):
        answers, seconds = measure(way, model, clip, question)
        costs.append(seconds)
        line = f"  {way.__name__}: {len(answers)} questions, {seconds / minutes:.1f} s a minute"
        print(line, caught(events, answers) if events else "", sep="; ", flush=True)
    print(f"  {costs[0] / costs[1]:.1f} times less", flush=True)


def repeat(clip, target, seconds):
    """Copies a clip's packets again and again, until they last so long."""
    with av.open(target, "w") as out:
        offset = 0
        while True:
            with av.open(clip) as source:
                track = source.streams.video[0]
                stream = out.streams[0] if offset else out.add_stream_from_template(track)
                for packet in source.demux(track):
                    if not packet.size:
                        continue
                    if (packet.dts + offset) * track.time_base >= seconds:
                        return
                    packet.pts += offset
                    packet.dts += offset
                    packet.stream = stream
                    out.mux(packet)
                offset += track.duration


def reading_seconds(model, part):
    with LLM(model) as llm:
        messages = [{"role": "user", "content": [part, "What?"]}]
        return llm.chat(messages, SamplingParams(max_tokens=1))[0].metrics.media_seconds


def an_hour(clip, folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.checkpoints import tiny
    from support.checkpoints.families import FAMILIES

    model, short, hour = folder / "model", folder / "short.mp4", folder / "hour.mp4"
    tiny.write(FAMILIES["smolvlm"](), model)
    repeat(clip, short, 10)
    repeat(clip, hour, 3600)
    for name, part in {
        "a file of ten seconds": {"video": short},
        "ten seconds of an hour": {"video": hour, "video_start": 3000, "video_end": 3010},
    }.items():
        print(f"Reading {name}: {median(reading_seconds(model, part) for _ in range(5)):.2f} s")
    began = time.monotonic()
    words = "watch", hour, "--prompt", "What?", "--max-tokens", "2", "--model", model
    with subprocess.Popen([sys.executable, "-m", "glisk", *words], stdout=subprocess.PIPE) as run:
        minute = 10
        for line in run.stdout:
            if json.loads(line)["time"] >= 60 * minute - 30:
                size = resident_bytes(psutil.Process(run.pid))
                print(f"Watching, by minute {minute}: {size / 1e6:.1f} MB", flush=True)
                minute += 10
    print(f"The hour took {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--hour", action="store_true")
    args = parser.parse_args()
    for clip in args.clips:
        if args.hour:
            with tempfile.TemporaryDirectory() as name:
                an_hour(clip, Path(name))
        else:
            compare(args.model, clip)
