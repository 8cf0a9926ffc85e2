"""One plain `glisk serve` with its five default models: all at once, cold, and under a budget.

    python benchmarks/household.py RECORDING SCAN [--requests N]

RECORDING has some seconds of speech, and SCAN is a small picture with lettering.
"""

import argparse
import io
import random
import statistics
import sys
import time
import wave
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from tree_memory import resident_bytes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.server.serving import PATH, serve, until

from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits

LONG_SECONDS = 300


def wav(samples):
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((samples * 32000).astype(np.int16).tobytes())
    return content.getvalue()


def jobs_of(server, samples, scan):
    """Returns a function for each job, which takes a number that varies its input."""

    def post(path, read, **options):
        response = server.http.post(path, timeout=600, **options)
        response.raise_for_status()
        return read(response.json())

    def chat(number):
        body = {
            "messages": [{"role": "user", "content": f"Count from {number}."}],
            "max_tokens": 16,
        }
        return post(PATH, lambda reply: reply["choices"][0]["message"]["content"], json=body)

    def speech(number):
        upload = {"file": wav(samples[number * 160 :])}
        return post("/v1/audio/transcriptions", lambda reply: reply["text"], files=upload)

    def documents(_):
        upload = {"files": ("scan.png", scan)}
        return post("/v1/convert/file", lambda reply: reply["document"]["md_content"], files=upload)

    def embedding(number):
        body = {"input": f"Note {number}"}
        return post("/v1/embeddings", lambda reply: reply["data"][0]["embedding"][:3], json=body)

    def reranking(number):
        body = {"query": "When is it due?", "documents": ["It is blue.", f"In {number + 2} days."]}
        return post("/v1/rerank", lambda reply: reply["results"], json=body)

    return [chat, speech, documents, embedding, reranking]


def token_times(server, prompt, count):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": count}
    body |= {"stream": True, "ignore_eos": True, "temperature": 1}
    times = [time.perf_counter()]
    with server.http.stream("POST", PATH, json=body) as response:
        times += [time.perf_counter() for line in response.iter_lines() if '"content"' in line]
    return times


def running(server):
    return server.http.get("/api/ps").json()["models"]


def unload_all(server):
    for model in running(server):
        server.http.post("/api/generate", json={"model": model["name"], "keep_alive": 0})
    until(lambda: not psutil.Process(server.process.pid).children())


def megabytes(server):
    return resident_bytes(psutil.Process(server.process.pid)) / 1e6


def first_tokens(server):
    seconds = {"unloaded": [], "loaded": []}
    for number in range(5):
        unload_all(server)
        for state, own in seconds.items():
            began, first, *_ = token_times(server, f"{number} {state}: say something.", 2)
            own.append(first - began)
    for state, own in seconds.items():
        print(f"First token, {state}: {statistics.median(own):.2f} s, at most {max(own):.2f}")


def pauses(server, samples):
    long = np.resize(samples, LONG_SECONDS * 16000)
    long += np.random.default_rng(0).normal(0, 1e-4, len(long)).astype(np.float32)
    alone = np.diff(token_times(server, "Tell a story.", 200)[1:])
    beside = []
    with ThreadPoolExecutor() as pool:
        post = partial(server.http.post, "/v1/audio/transcriptions", timeout=600)
        transcribing = pool.submit(post, files={"file": wav(long)})
        while not transcribing.done():
            times = token_times(server, f"Tell story {len(beside)}.", 200)
            beside += [later - earlier for earlier, later in pairwise(times[1:])]
    transcribing.result().raise_for_status()
    for name, gaps in ("alone", alone), ("beside a transcription", beside):
        print(f"Between tokens, {name}: mean {np.mean(gaps):.3f} s, at most {max(gaps):.3f}")


def soak(server, jobs, expected, count):
    draw = random.Random(0)
    plan = [(draw.randrange(len(jobs)), draw.randrange(2)) for _ in range(count)]
    outcomes = Counter()
    most = 0

    def ask(job, number):
        is_equal = jobs[job](number) == expected[job, number]
        return "equal" if is_equal else "changed", len(running(server))

    for start in range(0, count, count // 4):
        with ThreadPoolExecutor(6) as pool:
            for outcome, loaded in pool.map(
                lambda each: ask(*each), plan[start : start + count // 4]
            ):
                outcomes[outcome] += 1
                most = max(most, loaded)
        unload_all(server)
        print(f"Soak: {dict(outcomes)}, at most {most} loaded, then {megabytes(server):.0f} MB")


def main(arguments):
    samples = files.open_audio(Blob(arguments.recording), MediaLimits()).read()
    scan = arguments.scan.read_bytes()
    flags = ["--device=cpu", "--no-speculation"]
    with serve(*flags) as server, ThreadPoolExecutor(5) as pool:
        jobs = jobs_of(server, samples, scan)
        for job, result in zip(jobs, pool.map(lambda job: job(0), jobs), strict=True):
            print(f"{job.__name__}: {result!r:.150}")
        sizes = {model["name"]: model["size"] for model in running(server)}
        print(f"All loaded: {megabytes(server):.0f} MB; reserved: {sizes}")
        expected = {(at, n): job(n) for at, job in enumerate(jobs) for n in range(2)}
        pauses(server, samples)
        first_tokens(server)
        unload_all(server)
        print(f"None loaded: {megabytes(server):.0f} MB")
    budget = sum(sorted(sizes.values())[-2:])
    with serve(*flags, "--max-memory", arguments.max_memory or budget) as server:
        soak(server, jobs_of(server, samples, scan), expected, arguments.requests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", type=Path)
    parser.add_argument("scan", type=Path)
    parser.add_argument("--requests", type=int, default=120, help="in the soak")
    parser.add_argument("--max-memory", help="in the soak (default: the two largest models')")
    main(parser.parse_args())
