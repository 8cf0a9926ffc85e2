"""The server's default limits, each tried just past its value under a memory cap; the largest
inputs that must pass; and what ten times the usual input costs outside the model.

Ten times the input is to cost about ten times the time and memory at most. /tokenize does all of
a request's work but the model's. Needs the `test` extra, and Linux.
"""

import contextlib
import json
import socket
import struct
import sys
import tempfile
import time
import zlib
from pathlib import Path

import httpx
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.families import FAMILIES
from support.media import encoded, image_part, picture, user, video, video_part
from support.serving import serve, until, website

PATH = "/v1/chat/completions"
CAP = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (%d, -1))"
DOT = picture(8, 8)


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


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
    client.sendall(f"POST {PATH} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode())
    for at in range(0, sent, 1 << 24):
        client.sendall(bytes(min(1 << 24, sent - at)))
    return client


def attempt(server, name, status, **body):
    data = json.dumps({"messages": user("a"), "max_tokens": 1, "stream": True} | body)
    began = time.perf_counter()
    response = server.http.post(PATH, content=data)
    said = "" if response.is_success else response.json()["error"]["message"]
    print(
        f"{name}: {response.status_code} in {time.perf_counter() - began:.2f} s, "
        f"peak {peak_megabytes(server):.0f} MB. {said}"
    )
    assert response.status_code == status


def past_the_limits(model):
    frame = b"FRAME\n" + bytes(6)
    y4m = b"YUV4MPEG2 W%d H%d F25:1 C420\n"
    cases = {
        "pixels": {"messages": user(image_part(claimed_png(20_000, 13_001)))},
        "frame pixels": {"messages": user(video_part(y4m % (8000, 5002) + frame))},
        "frames in a clip": {"messages": user(video_part(y4m % (2, 2) + frame * 2_000_001))},
        "frames sampled": {"media_io_kwargs": {"video": {"num_frames": 769}}},
        "pages": {
            "messages": user(
                image_part(encoded(DOT, "PDF", save_all=True, append_images=[DOT] * 256))
            )
        },
        "images": {"messages": user(*[image_part(DOT)] * 257)},
        "videos": {"messages": user(*[video_part(b"a")] * 17)},
        "JSON nesting": {"metadata": nested(64, "a")},
        "JSON values": {"metadata": [0] * 2_000_001},
        "schema nesting": {"structured_outputs": {"json": nested(49, "items")}},
        "grammar size": {"structured_outputs": {"regex": "a" * (1 << 20)}},
    }
    flags = ["--kv-cache-memory-bytes", "20M", "--allowed-media-domains", "127.0.0.1"]
    with serve(model, *flags, before=CAP % (1 << 30)) as server, contextlib.ExitStack() as stack:
        for name, body in cases.items():
            attempt(server, name, 413, **body)
        print(
            "body bytes:",
            announce(stack, server, (2 << 30) + 1).recv(1000).partition(b"\r")[0].decode(),
        )
        with website({"/": (2 << 30) + 1}) as site:
            attempt(
                server,
                "download",
                413,
                messages=user({"type": "image_url", "image_url": f"{site.url}/"}),
            )
        for _ in range(256):
            announce(stack, server, 100)
        until(lambda: server.metrics()["glisk:queued_requests"] == 256)
        attempt(server, "queued requests", 429)
    with serve(model, *flags, before=CAP % (6 << 30)) as server, contextlib.ExitStack() as stack:
        for _ in range(2):
            announce(stack, server, 2 << 30, (2 << 30) - 1)
        until(lambda: server.metrics()["glisk:queued_bytes"] == (4 << 30) - 2)
        attempt(server, "queued bytes", 429)
    with serve(model, *flags, before=CAP % (3 << 30)) as server:
        hour = video(
            (FRAMES[i // 30 % 8].resize((64, 48)) for i in range(108_000)), 30, preset="ultrafast"
        )
        attempt(server, "an hour at 30 frames a second", 200, messages=user(video_part(hour)))
        photo = encoded(
            picture(2040, 1530).resize((16_320, 12_240), Image.Resampling.NEAREST), "JPEG"
        )
        attempt(server, "a 200-megapixel photo", 200, messages=user(image_part(photo)))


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
                data, before = json.dumps({"messages": make(size)}), peak_megabytes(server)
                began = time.perf_counter()
                server.http.post("/tokenize", content=data).raise_for_status()
                costs.append(
                    f"{time.perf_counter() - began:.3f} s and "
                    f"{peak_megabytes(server) - before:.0f} MB"
                )
        print(f"{name}: {costs[0]}; ten times that: {costs[1]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(FAMILIES["qwen3_vl"](), Path(folder))
        past_the_limits(folder)
        ten_times(folder)
