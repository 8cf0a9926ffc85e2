"""The server's default limits, each tried just past its value under a memory cap; the largest
inputs that must pass; and what ten times the usual input costs outside the model.

The cap is on each process's data, and a request has about two minutes. Memory is that of the server
and its workers together. Ten times the input is to cost about ten times the time and memory at
most. /tokenize does all of a request's work but the model's. Needs the `test` extra, and Linux.
"""

import contextlib
import json
import socket
import struct
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
from PIL import Image
from tree_memory import watching

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import tiny
from support.checkpoints.families import FAMILIES
from support.media import awkward
from support.media.visual import encoded, image_part, picture, user, video, video_part
from support.server import patches
from support.server.serving import PATH, connection, drip, serve, until, website

from glisk.outputs.structured import precompile

FLAGS = "--kv-cache-memory-bytes", "20M", "--allowed-media-domains", "127.0.0.1"
DOT = picture(8, 8)
DOUBLING = "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(40)) + 'T40: "a"\nstart: T0'
COSTLY_GRAMMARS = {
    "a grammar that doubles": {"grammar": DOUBLING},
    "a chain of references": {"json": awkward.chained_schema(15_000)},
    "alternatives": {"grammar": 'start: "a" b\nb: ' + " | ".join(f'"{n}"' for n in range(20_001))},
}


def claimed_png(width, height):
    content = bytearray(encoded(DOT))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def nested(depth, key):
    return json.loads(f'{{"{key}":' * (depth - 1) + "{}" + "}" * (depth - 1))


def announce(stack, server, length, sent=0):
    """A request whose body is `length` bytes long, of which only `sent` are."""
    client = stack.enter_context(
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    )
    client.sendall(
        f"POST {PATH} HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {length}\r\n\r\n".encode()
    )
    for at in range(0, sent, 1 << 24):
        client.sendall(bytes(min(1 << 24, sent - at)))
    return client


def attempt(server, name, status, headers=None, **body):
    data = json.dumps({"messages": user("a"), "max_tokens": 1, "stream": True} | body)
    began = time.perf_counter()
    with watching(server.process.pid) as memory:
        response = server.http.post(PATH, content=data, headers=headers, timeout=130)
    seconds = time.perf_counter() - began
    said = "" if response.is_success else response.text[:200]
    print(f"{name}: {response.status_code} in {seconds:.2f} s, {memory.peak / 1e6:.0f} MB. {said}")
    assert response.status_code == status


def link(url):
    return user({"type": "image_url", "image_url": url})


def past_the_limits_of_one_request(model):
    frame = b"FRAME\n" + bytes(6)
    y4m = b"YUV4MPEG2 W%d H%d F25:1 C420\n"
    files = {
        "pixels": claimed_png(20_000, 13_001),
        "the pixel budget": encoded(Image.new("RGB", (16_000, 11_000)), "WEBP", lossless=True),
        "frame pixels": y4m % (8000, 5002) + frame,
        "frames in a clip": y4m % (2, 2) + frame * 2_000_001,
        "pages": encoded(DOT, "PDF", save_all=True, append_images=[DOT] * 256),
        "a page's time": awkward.slow_pdf(),
        "a picture's time": awkward.slow_jpeg(),
        "a page's memory": awkward.greedy_pdf(5_000_000),
    }
    bodies = {
        "frames sampled": {"media_io_kwargs": {"video": {"num_frames": 769}}},
        "frames in a list": {"messages": user({"type": "video", "video": ["data:,"] * 769})},
        "images": {"messages": user(*[image_part(DOT)] * 257)},
        "videos": {"messages": user(*[video_part(b"a")] * 17)},
        "JSON nesting": {"metadata": nested(64, "a")},
        "JSON values": {"metadata": [0] * 2_000_001},
        "schema nesting": {"structured_outputs": {"json": nested(49, "items")}},
        "grammar size": {"structured_outputs": {"regex": "a" * (1 << 20)}},
    }
    with (
        serve(model, *FLAGS, patch=partial(patches.limit_memory, 3 << 29)) as server,
        contextlib.ExitStack() as stack,
    ):
        for name, content in files.items():
            attempt(server, name, 413, messages=user(image_part(content)))
        for name, body in bodies.items():
            attempt(server, name, 413, **body)
        for name, wanted in COSTLY_GRAMMARS.items():
            attempt(server, name, 400, structured_outputs=wanted, stream=False, max_tokens=4)
        attempt(server, "headers", 431, {"a": "b" * (64 << 10)})
        reply = announce(stack, server, (2 << 30) + 1).recv(1000).partition(b"\r")[0]
        print("body bytes:", reply.decode())
        assert b" 413 " in reply
        with website({"/large": (2 << 30) + 1, "/slow": drip}) as site:
            attempt(server, "a download's size", 413, messages=link(f"{site.url}/large"))
            attempt(server, "a download's time", 413, messages=link(f"{site.url}/slow"))


def past_the_limits_of_all_requests(model):
    with (
        serve(model, *FLAGS, patch=partial(patches.limit_memory, 3 << 29)) as server,
        contextlib.ExitStack() as stack,
    ):
        site = stack.enter_context(website({"/": drip}))
        for _ in range(256):
            stack.enter_context(connection(server, {"messages": link(site.url)}))
        until(lambda: server.metrics()["glisk:queued_requests"] == 256)
        attempt(server, "queued requests", 429)
    with (
        serve(model, *FLAGS, patch=partial(patches.limit_memory, 6 << 30)) as server,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(2):
            announce(stack, server, 2 << 30, (2 << 30) - 1)
        until(lambda: server.metrics()["glisk:queued_bytes"] == (4 << 30) - 2)
        attempt(server, "queued bytes", 429)


def past_lowered_limits(model):
    """No grammar is known that reaches these before llguidance's own limits."""
    for name, value in ("MAX_SECONDS", 0.1), ("MAX_MEMORY_BYTES", 10**6):
        lowered = partial(patches.set_constant, precompile.__name__, name, value)
        with serve(model, *FLAGS, patch=lowered) as server:
            attempt(server, f"a grammar's {name}", 413, structured_outputs={"grammar": DOUBLING})


def largest_inputs(model):
    small = (FRAMES[i // 30 % 8].resize((64, 48)) for i in range(108_000))
    hour = user(video_part(video(small, 30, preset="ultrafast")))
    with serve(model, *FLAGS, "--media-limits.decode_seconds", 1) as server:
        attempt(server, "a clip's time, lowered to 1 s", 413, messages=hour)
    photo = encoded(picture(2040, 1530).resize((16_320, 12_240), Image.Resampling.NEAREST), "JPEG")
    with (
        serve(model, *FLAGS, patch=partial(patches.limit_memory, 3 << 30)) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        attempt(server, "an hour at 30 frames a second", 200, messages=hour)
        attempt(server, "a 200-megapixel photo", 200, messages=user(image_part(photo)))
        each = [user(image_part(photo + bytes(number + 1))) for number in range(4)]
        list(pool.map(lambda one: attempt(server, "one of four at once", 200, messages=one), each))


FRAMES = [picture(640, 360, seed) for seed in range(8)]
INPUTS = {
    "image, 12 megapixels": lambda n: user(
        image_part(
            encoded(picture(1000, 750).resize((int(4000 * n**0.5), int(3000 * n**0.5))), "JPEG")
        )
    ),
    "clip, 30 s": lambda n: user(
        video_part(video((FRAMES[i // 10 % 8] for i in range(300 * n)), preset="ultrafast"))
    ),
    "history, 20 turns with pictures": lambda n: [
        message
        for i in range(20 * n)
        for message in [
            *user(image_part(picture(160, 120, i)), "And this one?"),
            {"role": "assistant", "content": "A page."},
        ]
    ],
}


def ten_times(model):
    for name, make in INPUTS.items():
        costs = []
        for size in (1, 10):
            with serve(model) as server:
                warm = user(image_part(encoded(DOT, "JPEG")), video_part(video([DOT])))
                server.http.post("/tokenize", json={"messages": warm}).raise_for_status()
                data = json.dumps({"messages": make(size)})
                began = time.perf_counter()
                with watching(server.process.pid) as memory:
                    server.http.post("/tokenize", content=data).raise_for_status()
                grown = (memory.peak - memory.before) / 1e6
                costs.append(f"{time.perf_counter() - began:.3f} s and {grown:.0f} MB")
        print(f"{name}: {costs[0]}; ten times that: {costs[1]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(FAMILIES["qwen3_vl"](), Path(folder))
        past_the_limits_of_one_request(folder)
        past_the_limits_of_all_requests(folder)
        past_lowered_limits(folder)
        largest_inputs(folder)
        ten_times(folder)
