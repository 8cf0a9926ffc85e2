"""Whisper in Glisk: its errors beside transformers, its speed beside faster-whisper, its memory.

    python benchmarks/speech.py accuracy CLIPS MODEL
    python benchmarks/speech.py race CLIPS MODEL PEER_PYTHON CONVERTED [--rounds N] [--threads N]
    python benchmarks/speech.py memory CLIPS MODEL

CLIPS is a folder with recordings and a transcripts.tsv of names and texts. PEER_PYTHON has
faster-whisper, and CONVERTED is MODEL after `ct2-transformers-converter --quantization int8`.
Both sides are given files, detect the language, and decode greedily. Every round has new files.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import av
import numpy as np
from tree_memory import watching

from glisk import LLM
from glisk.media import files
from glisk.media.audio import SAMPLE_RATE
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits

ORDERS = 6  # In one order, a few words are spelled this way or that by where the windows fall.
PEER = """
import json, sys
from faster_whisper import BatchedInferencePipeline, WhisperModel
model = WhisperModel(sys.argv[1], "cpu", compute_type="int8", cpu_threads=int(sys.argv[2]))
for line in sys.stdin:
    path, batched = json.loads(line)
    runner = BatchedInferencePipeline(model) if batched else model
    segments, _ = runner.transcribe(path, beam_size=1)
    print(json.dumps("".join(segment.text for segment in segments)), flush=True)
"""


def read_clips(folder):
    rows = (line.split("\t") for line in (folder / "transcripts.tsv").read_text().splitlines())
    return [(files.open_audio(Blob(folder / n), MediaLimits()).read(), text) for n, text in rows]


def words(text):
    return re.findall(r"[\w']+", text.lower())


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


def accuracy(args, clips):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(args.model)
    model = WhisperForConditionalGeneration.from_pretrained(args.model, dtype="float32")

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
    engines = {dtype: LLM(args.model, device="cpu", dtype=dtype) for dtype in ("float32", "auto")}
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
    command = [args.peer_python, "-c", PEER, args.converted, str(args.threads)]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    llm = LLM(args.model, device="cpu", threads=args.threads)

    def ask_peer(path, batched):
        print(json.dumps([path, batched]), file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    engines = {"glisk": lambda path, _: llm.transcribe(path).text, "faster-whisper": ask_peer}
    random = np.random.default_rng(0)
    for transcribe in engines.values():
        for batched in (False, True):
            transcribe(save(folder / "warm.flac", [clips[0][0]], random), batched)
    seconds, errors, totals = defaultdict(list), defaultdict(int), defaultdict(int)
    for number in range(args.rounds):
        parts, text = lecture(clips, 10, random)
        singles = [(save(folder / f"{i}.flac", [s], random), t) for i, (s, t) in enumerate(clips)]
        long = [(save(folder / "long.flac", parts, random), text)]
        for case, recordings in {"clips one by one": singles, "ten minutes": long}.items():
            totals[case] += sum(len(words(said)) for _, said in recordings)
            for name in sorted(engines, reverse=number % 2):
                began = time.perf_counter()
                heard = [engines[name](path, recordings is long) for path, _ in recordings]
                seconds[case, name].append(time.perf_counter() - began)
                errors[case, name] += sum(map(word_errors, heard, (t for _, t in recordings)))
    peer.communicate()
    for case, total in totals.items():
        medians = {name: statistics.median(seconds[case, name]) for name in engines}
        print(f"{case}: {medians['faster-whisper'] / medians['glisk']:.2f}x")
        for name, median in medians.items():
            print(f"  {name}: {median:.2f} s, {errors[case, name]} errors in {total} words")


def memory(args, clips, folder):
    random = np.random.default_rng(0)
    for minutes in (6, 60):
        path = save(folder / "long.flac", lecture(clips, minutes, random)[0], random)
        command = [sys.executable, "-m", "glisk", "transcribe", path, "-m", args.model]
        process = subprocess.Popen([*command, "-o", folder / "out.srt"], stderr=subprocess.DEVNULL)
        began = time.perf_counter()
        with watching(process.pid) as seen:
            status = process.wait()
        elapsed = time.perf_counter() - began
        print(f"{minutes} minutes: {seen.peak / 1e6:.0f} MB, {elapsed:.1f} s, status {status}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["accuracy", "race", "memory"])
    parser.add_argument("clips", type=Path)
    parser.add_argument("model")
    parser.add_argument("peer_python", nargs="?")
    parser.add_argument("converted", nargs="?")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.what == "accuracy":
        accuracy(arguments, read_clips(arguments.clips))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            measure = race if arguments.what == "race" else memory
            measure(arguments, read_clips(arguments.clips), Path(temporary))
