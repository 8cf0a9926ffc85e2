"""Speech in Glisk: its time and word errors beside the peers', what it loses, and its memory.

    python benchmarks/speech.py race CLIPS PEER_PYTHON CONVERTED [NAME=COMMAND ...] [--rounds N]
    python benchmarks/speech.py joined CLIPS MODEL [--rounds N]
    python benchmarks/speech.py accuracy CLIPS WHISPER
    python benchmarks/speech.py memory CLIPS MODEL
    python benchmarks/speech.py live CLIPS MODEL

CLIPS is a folder with recordings and a transcripts.tsv of names and texts. MODEL may be auto.

`race` times whole processes, which take turns on files that are new in each round. They find the
language, and decode greedily. PEER_PYTHON has faster-whisper, and CONVERTED is whisper-small for
it. A COMMAND, such as another release's `glisk transcribe`, gets the files and `--output FOLDER/`.
`joined` makes one recording of all clips, with random order, pauses, levels and noise.
`live` pipes the first twelve clips in at their own pace, with pauses.
Words are compared after Whisper's English normaliser.
"""

import argparse
import difflib
import functools
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import av
import numpy as np
from tree_memory import watching

from glisk import LLM
from glisk.config.defaults import SPEECH_MODEL
from glisk.media import files
from glisk.media.audio import SAMPLE_RATE
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits

ORDERS = 6  # In one order, a few words are spelled this way or that by where the windows fall.
PEER = """
import os, pathlib, sys
*paths, _, folder = map(pathlib.Path, sys.argv[2:])
{}
for path in paths:
    (folder / path.with_suffix(".txt").name).write_text(transcribe(str(path)))
"""
FASTER_WHISPER = """
from faster_whisper import WhisperModel
model = WhisperModel(sys.argv[1], "cpu", compute_type="int8", cpu_threads=os.cpu_count())
transcribe = lambda path: "".join(each.text for each in model.transcribe(path, beam_size=1)[0])
"""
TRANSFORMERS = """
import av, numpy, transformers
processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])
model = transformers.ParakeetForTDT.from_pretrained(sys.argv[1])
def transcribe(path):
    samples = numpy.concatenate([each.to_ndarray()[0] for each in av.open(path).decode()]) / 2**15
    output = model.generate(**processor(samples, sampling_rate=16000), max_new_tokens=1000)
    return processor.batch_decode(output.sequences, skip_special_tokens=True)[0]
"""
GLISK = [sys.executable, "-m", "glisk", "transcribe"]


def read_clips(folder):
    rows = (line.split("\t") for line in (folder / "transcripts.tsv").read_text().splitlines())
    return [(files.open_audio(Blob(folder / n), MediaLimits()).read(), text) for n, text in rows]


@functools.cache
def tokenizer():
    from transformers import WhisperTokenizer

    return WhisperTokenizer.from_pretrained("openai/whisper-small")


def words(text):
    return tokenizer().normalize(text).split()


def word_errors(heard, said):
    """The edit distance in words."""
    said = np.array(words(said))
    steps = np.arange(len(said) + 1)
    row = steps
    for word in words(heard):
        best = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (said != word))])
        row = np.minimum.accumulate(best - steps) + steps
    return int(row[-1])


def save(path, parts, random):
    """Writes FLAC, with a little noise so that no cache has seen it."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("flac", rate=SAMPLE_RATE, layout="mono")
        for samples in parts:
            noisy = (samples * 32000 + random.normal(0, 1, len(samples))).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(noisy[None], format="s16", layout="mono")
            frame.rate = SAMPLE_RATE
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return str(path)


def lecture(clips, minutes, random):
    """Returns clips in shuffled order, with short pauses, and all that they say."""
    parts, texts = [], []
    while sum(map(len, parts)) < minutes * 60 * SAMPLE_RATE:
        for index in random.permutation(len(clips)):
            if sum(map(len, parts)) < minutes * 60 * SAMPLE_RATE:
                parts += [
                    clips[index][0],
                    np.zeros(int(random.uniform(0.1, 0.6) * SAMPLE_RATE), "f4"),
                ]
                texts.append(clips[index][1])
    return parts, " ".join(texts)


def accuracy(args, clips, folder):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    (whisper,) = args.words
    processor = WhisperProcessor.from_pretrained(whisper)
    model = WhisperForConditionalGeneration.from_pretrained(whisper, dtype="float32")

    def reference(samples, timed):
        long = (
            {"truncation": False, "padding": "longest"} if len(samples) > 30 * SAMPLE_RATE else {}
        )
        inputs = processor(
            samples,
            sampling_rate=SAMPLE_RATE,
            return_tensors="pt",
            return_attention_mask=True,
            **long,
        )
        return model.generate(**inputs, return_timestamps=timed)[0].tolist()

    def report(name, texts, said):
        errors = sum(map(word_errors, texts, said))
        total = sum(len(words(text)) for text in said)
        print(f"  {name}: {errors} errors in {total} words ({errors / total:.2%})")

    said = [text for _, text in clips]
    random = np.random.default_rng(0)
    orders = [range(len(clips)), *(random.permutation(len(clips)) for _ in range(ORDERS))]
    silence = np.zeros(40 * SAMPLE_RATE, np.float32)
    joined = [np.concatenate([silence, *(clips[i][0] for i in order)]) for order in orders]
    wholes = [" ".join(said[i] for i in order) for order in orders]
    cases = {
        "clips": ([samples for samples, _ in clips], said, None),
        "clips, timed": ([samples for samples, _ in clips], said, "segment"),
        "joined after 40 s of silence": (joined[:1], wholes[:1], "segment"),
        f"the same in {ORDERS} other orders": (joined[1:], wholes[1:], "segment"),
    }
    engines = {dtype: LLM(whisper, device="cpu", dtype=dtype) for dtype in ("float32", "auto")}
    for case, (audios, texts, timestamps) in cases.items():
        print(case)
        expected = [reference(samples, timestamps is not None) for samples in audios]
        report("transformers", processor.batch_decode(expected, skip_special_tokens=True), texts)
        for dtype, llm in engines.items():
            results = [
                llm.transcribe((each, SAMPLE_RATE), timestamps=timestamps) for each in audios
            ]
            tokens = [[t for part in each.segments for t in part.tokens] for each in results]
            same = sum(ours == theirs for ours, theirs in zip(tokens, expected, strict=True))
            report(f"{dtype}, {same} with equal tokens", [each.text for each in results], texts)


def race(args, clips, folder):
    peer_python, converted, *others = args.words
    commands = {
        "glisk": GLISK,
        "glisk, float32": [*GLISK, "--dtype", "float32"],
        "glisk, whisper-small": [*GLISK, "--model", "openai/whisper-small"],
        "faster-whisper": [peer_python, "-c", PEER.format(FASTER_WHISPER), converted],
        "transformers": [sys.executable, "-c", PEER.format(TRANSFORMERS), SPEECH_MODEL],
    }
    commands |= {name: shlex.split(line) for name, line in (each.split("=", 1) for each in others)}
    random = np.random.default_rng(0)
    seconds, errors = defaultdict(list), defaultdict(int)
    for number in range(args.rounds):
        paths = [
            save(folder / f"{i}.flac", [samples], random) for i, (samples, _) in enumerate(clips)
        ]
        for name, command in commands.items():
            (output := folder / f"{name} {number}").mkdir()
            began = time.perf_counter()
            subprocess.run([*command, *paths, "--output", f"{output}/"], capture_output=True)
            seconds[name].append(time.perf_counter() - began)
            for index, (_, said) in enumerate(clips):
                errors[name] += word_errors((output / f"{index}.txt").read_text(), said)
            print(name, f"{seconds[name][-1]:.1f} s", errors[name], file=sys.stderr)
    total = args.rounds * sum(len(words(said)) for _, said in clips)
    for name in commands:
        print(f"| {name} | {statistics.median(seconds[name]):.1f} s | {errors[name] / total:.2%} |")


def longest_loss(heard, said):
    """Returns the most words that are missing in one place, beyond those written instead."""
    edits = difflib.SequenceMatcher(None, words(said), words(heard), autojunk=False).get_opcodes()
    return max((stop - start) - (end - begin) for _, start, stop, begin, end in edits)


def joined(args, clips, folder):
    for seed in range(args.rounds):
        random = np.random.default_rng(seed)
        order = random.permutation(len(clips))
        parts = []
        for index in order:
            pause = np.zeros(int(random.uniform(0.3, 8) * SAMPLE_RATE))
            parts += [random.choice([0.1, 0.3, 0.95]) * clips[index][0], pause]
        noisy = [part + random.normal(0, 0.0005, len(part)) for part in parts]
        command = [*GLISK, save(folder / "joined.flac", noisy, random), "-m", *args.words]
        done = subprocess.run([*command, "--to", "json"], capture_output=True)
        heard, said = json.loads(done.stdout), " ".join(clips[index][1] for index in order)
        languages = Counter(segment["language"] for segment in heard["segments"])
        print(
            f"seed {seed}: at most {longest_loss(heard['text'], said)} words lost in a row, "
            f"{word_errors(heard['text'], said) / len(words(said)):.1%} errors, "
            f"segments in {dict(languages)}, gaps {heard['gaps']}"
        )


def memory(args, clips, folder):
    random = np.random.default_rng(0)
    for minutes in (1, 60):
        path = save(folder / "long.flac", lecture(clips, minutes, random)[0], random)
        command = [*GLISK, path, "-m", *args.words]
        process = subprocess.Popen([*command, "-o", folder / "out.srt"], stderr=subprocess.DEVNULL)
        began = time.perf_counter()
        with watching(process.pid) as seen:
            status = process.wait()
        elapsed = time.perf_counter() - began
        print(f"{minutes} minutes: {seen.peak / 1e6:.0f} MB, {elapsed:.1f} s, status {status}")


def live(args, clips, _):
    command = [*GLISK, "--live", "-", "--to", "json", "-m", *args.words]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    pause = np.zeros(2 * SAMPLE_RATE)
    parts = [np.zeros(10 * SAMPLE_RATE)]  # The models load meanwhile.
    parts += [each for samples, _ in clips[:12] for each in (samples, pause)]
    samples = (np.concatenate(parts) * 32000).astype(">i2")
    began = time.perf_counter()

    def play():
        with process.stdin as pipe:  # Sun's header, for 16 bits and an unknown length.
            pipe.write(b".snd" + np.array([24, -1, 3, SAMPLE_RATE, 1], ">i4").tobytes())
            for at in range(0, len(samples), 320):
                time.sleep(max(0, began + (at + 320) / SAMPLE_RATE - time.perf_counter()))
                pipe.write(samples[at : at + 320].tobytes())
                pipe.flush()

    threading.Thread(target=play).start()
    delays = [
        time.perf_counter() - began - json.loads(line)["segments"][-1]["end"]
        for line in process.stdout
    ]
    print(f"Seconds from an utterance's last word to its line: {np.round(sorted(delays), 2)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    measures = {each.__name__: each for each in (race, joined, accuracy, memory, live)}
    parser.add_argument("what", choices=measures)
    parser.add_argument("clips", type=Path)
    parser.add_argument("words", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        measures[arguments.what](arguments, read_clips(arguments.clips), Path(temporary))
