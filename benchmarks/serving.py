"""Sends text, photos and clips at random times and rising rates, and times the tokens.

    python benchmarks/serving.py ours=http://127.0.0.1:8000 llama=http://127.0.0.1:8080

At each rate every server in turn gets the same requests, which none has seen, at the same times of
a Poisson process. A clip is sent as its frames, because not every server takes video. Start Glisk
with --no-speculation. With fewer than 100 requests, the first token's 99th percentile is close to
its maximum.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, cycle, islice
from typing import NamedTuple

import numpy as np
from race import WORDS, Server, data_url, new_photo

MIX = ["text"] * 6 + ["photo"] * 3 + ["clip"]
FRAMES = {"text": 0, "photo": 1, "clip": 6}
SIDE = 512
ANSWER_TOKENS = 48


class Request(NamedTuple):
    at: float  # In seconds.
    text: str
    frames: list[str]


def requests_at(rate: float, count: int, seed: int) -> list[Request]:
    """Returns requests in the proportions of MIX, whose arrivals have exactly this mean rate."""
    rng = random.Random(seed)
    times = list(accumulate(rng.expovariate(1) for _ in range(count)))
    kinds = rng.sample(list(islice(cycle(MIX), count)), count)
    requests = []
    for at, kind in zip(times, kinds, strict=True):
        words = rng.choices(WORDS, k=rng.choice([20, 100, 600]) if kind == "text" else 8)
        photos = (new_photo(rng.randrange(10**9)) for _ in range(FRAMES[kind]))
        frames = [data_url(photo.crop((0, 0, SIDE, SIDE))) for photo in photos]
        text = f"{rng.randrange(10**9)} {' '.join(words)}. Write a long story about this."
        requests.append(Request((at - times[0]) / times[-1] * count / rate, text, frames))
    return requests


def run(server: Server, requests: list[Request]) -> str:
    start = time.perf_counter()

    def send(request: Request) -> list[float]:
        time.sleep(max(0, start + request.at - time.perf_counter()))
        return server.ask(request.text, request.frames, ANSWER_TOKENS).arrivals

    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(send, requests))
    first = np.percentile([arrivals[0] for arrivals in replies], [50, 99])
    gaps = 1000 * np.percentile(np.concatenate(list(map(np.diff, replies))), [50, 99])
    return (
        f"first token {first[0]:.2f} s, p99 {first[1]:.2f} s; gap {gaps[0]:.0f} ms, "
        f"p99 {gaps[1]:.0f} ms; all done in {time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.25, 0.5, 1], help="a second")
    parser.add_argument("--requests", type=int, default=100, help="at each rate")
    args = parser.parse_args()
    servers = {name: Server(url) for name, url in (pair.split("=", 1) for pair in args.servers)}
    for server in servers.values():
        server.ask("Hello.", [data_url(new_photo(random.randrange(10**9)).resize((SIDE, SIDE)))], 8)
    for rate in args.rates:
        requests = requests_at(rate, args.requests, random.randrange(10**9))
        for name, server in servers.items():
            print(f"{rate} a second, {name}: {run(server, requests)}", flush=True)
