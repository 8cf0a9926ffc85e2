"""32 clients send 30,000 mixed requests to a tiny model whose KV pool is small enough to preempt.

A fifth are malformed or hostile, and a fifth hang up. Some of the rest have files as odd programs
save them. There must be no 5xx and no hang, every good answer must equal its cold answer, and
resident memory must grow under 5% in the second half.
Needs the `test` extra.
"""

import json
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import httpx
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import tiny
from support.checkpoints.families import FAMILIES
from support.media import awkward
from support.media.visual import (
    data_url,
    encoded,
    image_part,
    movie,
    picture,
    text_pdf,
    user,
    video_part,
)
from support.server.serving import serve, until

PATH, REQUESTS, CLIENTS = "/v1/chat/completions", 30_000, 32


@cache
def clip(seed):
    return video_part(movie(64, 64, 4 + seed, 3, seed).content)


@cache
def odd_part(seed):
    photo = picture(90, 60, seed)
    frames = movie(64, 48, 6, 3, seed).frames
    jpegs = [encoded(frame, "JPEG") for frame in frames]
    flipped = {"prepare": lambda stream: stream.set_display_rotation(0, hflip=True)}
    joined = ",".join(data_url(jpeg).partition(",")[2] for jpeg in jpegs)
    makers = [
        lambda: image_part(encoded(photo, "JPEG")[:-2]),
        lambda: image_part(encoded(photo, "TIFF", dpi=(200, 100))),
        lambda: image_part(awkward.tiff(np.asarray(photo, np.float32) - 99)),
        lambda: image_part(awkward.tiff(np.asarray(photo, np.uint16) * 4)),
        lambda: image_part(text_pdf([f"Page {seed}."])),
        lambda: image_part(awkward.clip(frames, **flipped)),
        lambda: video_part(b"".join(jpegs)),
        lambda: video_part(2 * awkward.clip(frames, "mpegts", **awkward.LOSSLESS_H264)),
        lambda: {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{joined}"}},
        lambda: {"type": "video", "video": [data_url(jpeg) for jpeg in jpegs], "fps": 1},
        lambda: clip(seed % 5) | {"nframes": 2, "video_start": 0.5, "unheard_of": 1},
    ]
    return makers[seed % len(makers)]()


@cache
def hostile_bodies():
    """Each costs a worker its life."""
    files = awkward.slow_pdf(), awkward.greedy_pdf(), awkward.slow_jpeg()
    return [
        *({"messages": user(image_part(content))} for content in files),
        {"structured_outputs": {"json": awkward.chained_schema(15_000)}},
        {"metadata": [[[]]] * 700_000},
    ]


def good(rng):
    parts = [rng.choice(["", "You are looking at a page. " * 3])]
    for _ in range(rng.choice([0, 1, 1, 2])):
        own = random.Random(seed := rng.choice([rng.randrange(8), rng.randrange(10**9)]))
        photo = picture(own.randint(20, 300), own.randint(20, 300), seed)
        parts.append(
            clip(seed % 5)
            if rng.random() < 0.15
            else image_part(encoded(photo, own.choice(["PNG", "JPEG"])))
        )
    if rng.random() < 0.15:
        parts.append(odd_part(rng.randrange(1100)))
    body = {
        "messages": user(*parts, f"Question {rng.randrange(20)}?"),
        "max_tokens": rng.randint(1, 60),
    }
    body |= {
        "temperature": rng.choice([0, 1]),
        "seed": 1,
        "n": rng.choice([1, 1, 1, 4]),
        "logprobs": True,
    }
    if rng.random() < 0.1:
        body["structured_outputs"] = {"regex": "[a-z ]{5,30}"}
    return body | {"stream": rng.random() < 0.5}


def malformed(rng):
    body = good(rng)
    if rng.random() < 0.02:
        return json.dumps(body | rng.choice(hostile_bodies()))
    faults = [
        {"messages": user(image_part(rng.randbytes(200)))},
        {"messages": user(image_part(encoded(picture(60, 60))[:500]))},
        {"messages": user(video_part(rng.randbytes(2000)))},
        {"messages": user("a" * 3000)},
        {"messages": [{"role": "user", "content": 7}]},
        {"structured_outputs": {"regex": "("}},
        {"temperature": -1},
        {"use_beam_search": True},
    ]
    return json.dumps(body)[:-9] if rng.random() < 0.2 else json.dumps(body | rng.choice(faults))


def answer(server, body):
    """Each choice's text and logprobs, whether or not they were streamed."""
    response = server.http.post(PATH, json=body).raise_for_status()
    chunks = [
        json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")
    ]
    texts, scores = [""] * body["n"], [[] for _ in range(body["n"])]
    for choice in (choice for chunk in chunks or [response.json()] for choice in chunk["choices"]):
        texts[choice["index"]] += (choice.get("delta") or choice["message"])["content"]
        scores[choice["index"]] += [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return texts, scores


def hang_up(server, rng):
    data = json.dumps(good(rng) | {"ignore_eos": True, "max_tokens": 200}).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
        sent = data if rng.random() < 0.8 else data[: len(data) // 2]
        client.sendall(
            f"POST {PATH} HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {len(data)}\r\n\r\n".encode()
            + sent
        )
        time.sleep(rng.random() ** 3)


def client(server, number):
    rng = random.Random(number)
    if number % 5 == 0:
        return server.http.post(PATH, content=malformed(rng)).status_code
    return hang_up(server, rng) if number % 5 == 1 else answer(server, good(rng))


def main(model):
    results, memory = [], []
    flags = [
        "--kv-cache-memory-bytes",
        "1500k",
        "--encoder-cache-bytes",
        "1M",
        "--max-num-batched-tokens",
        64,
    ]
    flags += "--media-limits.page_seconds", 5, "--media-limits.decoder_bytes", "200M"
    with serve(model, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for half in (range(REQUESTS // 2), range(REQUESTS // 2, REQUESTS)):
            results += pool.map(lambda number: client(server, number), half)
            until(server.is_idle)
            memory.append(server.metrics()["process_resident_memory_bytes"] / 1e6)
        preemptions, log = server.metrics()["vllm:num_preemptions_total"], server.log.read_text()
    answered = [number for number in range(REQUESTS) if number % 5 > 1]
    with serve(model, "--no-enable-prefix-caching", "--max-num-batched-tokens", 4096) as cold:
        bodies = {
            n: good(random.Random(n)) | {"cache_salt": str(n), "stream": False} for n in answered
        }
        wrong = sum(answer(cold, body) != results[number] for number, body in bodies.items())
    statuses, growth = Counter(results[::5]), memory[1] / memory[0] - 1
    print(
        f"{len(answered)} answers, {wrong} unlike their cold answers; {preemptions:.0f} preemptions"
    )
    print(f"malformed requests got {dict(statuses)}; {log.count('Traceback')} tracebacks")
    print(
        f"resident memory {memory[0]:.1f} MB at half time, "
        f"{memory[1]:.1f} MB at the end: {growth:+.1%}"
    )
    return bool(
        wrong
        or not preemptions
        or set(statuses) - {400, 413}
        or "Traceback" in log
        or growth >= 0.05
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(FAMILIES["qwen3_vl"](), Path(folder))
        sys.exit(main(folder))
