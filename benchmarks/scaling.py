"""The first token about a photo: after a restart with --cache-dir, and with one encoder or two.

    python benchmarks/scaling.py restart     # the target is 10 times sooner, with the same answer
    python tests/support/cluster/isolated.py python benchmarks/scaling.py encoders

The second starts Ray, so it runs where there is only loopback, and needs the model downloaded.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from race import new_photo
from support.cluster.isolated import is_isolated
from support.media.visual import data_url, encoded, user
from support.server.serving import serve

MODEL, ROUNDS = "HuggingFaceTB/SmolVLM-256M-Instruct", 3


def ask(server, seed):
    url = data_url(encoded(new_photo(seed), "JPEG"), "image/jpeg")
    messages = user({"type": "image_url", "image_url": {"url": url}}, "Describe this picture.")
    chat, began, times, text = server.openai.chat.completions, time.perf_counter(), [], ""
    for chunk in chat.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=24, stream=True
    ):
        times.append(time.perf_counter() - began)
        text += chunk.choices[0].delta.content or ""
    return times[0], text


def one_run(flags, seeds):
    with serve(MODEL, *flags) as server:
        answers = [ask(server, seed) for seed in seeds]
        server.process.terminate()
        server.process.wait()
    return answers


def compare(names, slow, fast):
    assert [text for _, text in slow] == [text for _, text in fast], "the answers differ"
    before, after = (statistics.median(seconds for seconds, _ in side) for side in (slow, fast))
    print(f"{names[0]} {before:.2f} s, {names[1]} {after:.2f} s: {before / after:.2f} times sooner")


def restart():
    with tempfile.TemporaryDirectory() as folder:
        first = one_run(["--cache-dir", folder], range(ROUNDS))
        again = [one_run(["--cache-dir", folder], [seed])[0] for seed in range(ROUNDS)]
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    compare(("new", "after a restart"), first, again)
    print(f"{size / ROUNDS / 1e6:.0f} MB on disk for each photo")


def encoders():
    assert is_isolated(), "run this under tests/support/cluster/isolated.py"
    sides = [one_run(["--encoders", count, "--threads", 1], range(ROUNDS)) for count in (1, 2)]
    compare(("one encoder", "two"), *sides)


if __name__ == "__main__":
    {"restart": restart, "encoders": encoders}[sys.argv[1]]()
