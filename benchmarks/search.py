"""Measures picture embeddings and `glisk search`.

    python benchmarks/search.py rate PHOTOS [--onnx FILE]   # files to vectors, beside the peers
    python benchmarks/search.py first PHOTOS [--among DIR]  # how often a caption finds its photo
    python benchmarks/search.py query FOLDER                # a whole command, also on a vast index
    python benchmarks/search.py memory PHOTOS               # indexing 500 photos, and 5,000

PHOTOS has JPEG files, and a labels.jsonl with `file` and `captions`. --among is a folder that has
copies of them among other files. onnx_export.py makes the file for --onnx.
"""

import argparse
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from embedding import start
from PIL import Image
from tree_memory import watching

import glisk
from glisk.config.defaults import EMBEDDING_MODEL

BATCH, THREADS, ROUNDS, ENTRIES = 8, 2, 5, 100_000
COMMAND = [sys.executable, "-m", "glisk", "search"]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def ours(dtype):
    llm = glisk.LLM(EMBEDDING_MODEL, device="cpu", threads=THREADS, dtype=dtype)
    return lambda inputs: np.array([each.outputs.embedding for each in llm.embed(inputs)])


def reference():
    """It resizes with Pillow. torchvision rounds some pixels otherwise."""
    import torch
    from transformers import AutoModel, AutoProcessor

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    model = AutoModel.from_pretrained(EMBEDDING_MODEL)
    processor = AutoProcessor.from_pretrained(EMBEDDING_MODEL, backend="pil")

    def embed(inputs):
        if isinstance(inputs[0], str):
            given = processor(text=inputs, padding="max_length", max_length=64, return_tensors="pt")
            return model.text_model(**given).pooler_output
        pictures = [Image.open(path).convert("RGB") for path in inputs]
        return model.vision_model(**processor(images=pictures, return_tensors="pt")).pooler_output

    return in_batches(embed)


def onnx_runtime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)

    def embed(paths):
        pictures = (Image.open(path).convert("RGB") for path in paths)
        small = [each.resize((224, 224), Image.Resampling.BILINEAR) for each in pictures]
        pixels = np.array(small, np.float32).transpose(0, 3, 1, 2) / 127.5 - 1
        return session.run(None, {"pixel_values": pixels})[0]

    return in_batches(embed)


def in_batches(embed):
    def embed_all(inputs):
        batches = (inputs[at : at + BATCH] for at in range(0, len(inputs), BATCH))
        return unit(np.concatenate([np.asarray(embed(batch)) for batch in batches]))

    return embed_all


def variants(photos, folder, numbers):
    """Writes copies of the photos, each cropped in a way of its own."""
    for number in numbers:
        photo = Image.open(photos[number % len(photos)])
        top, left = divmod(number // len(photos), 10)
        path = Path(folder, f"{number}.jpg")
        photo.crop((left, top, photo.width, photo.height)).save(path, quality=90)
        yield path


def rate(arguments, photos):
    engines = {"glisk": (ours, ["auto"]), "glisk, float32": (ours, ["float32"])}
    engines |= {"transformers": (reference, [])}
    engines |= {"ONNX Runtime": (onnx_runtime, [arguments.onnx])} if arguments.onnx else {}
    pipes, rates, cosines = start(engines), {}, {}
    count = len(photos)
    for number in range(ROUNDS + 1):  # The first only warms up.
        with tempfile.TemporaryDirectory() as folder:
            paths = list(variants(photos, folder, range(number * count, (number + 1) * count)))
            results = {}
            for name, pipe in pipes.items():
                pipe.send(paths)
                results[name] = pipe.recv()
                time.sleep(0.3)  # For its threads to stop spinning.
        for name, (seconds, vectors) in results.items() if number else ():
            rates.setdefault(name, []).append(count / seconds)
            cosines.setdefault(name, []).extend((vectors * results["transformers"][1]).sum(1))
    for name in engines:
        cosine = f"cosine {np.mean(cosines[name]):.5f}, at least {min(cosines[name]):.5f}"
        print(f"{name}: {statistics.median(rates[name]):.1f} photos a second, {cosine}")


def first(arguments, photos):
    lines = (arguments.folder / "labels.jsonl").read_text().splitlines()
    captions = {row["file"]: row["captions"][0] for row in map(json.loads, lines)}
    queries = [captions[path.name] for path in photos]
    embed = reference()
    best = (embed([each.lower() for each in queries]) @ embed(photos).T).argmax(1)
    print(f"transformers: {(best == np.arange(len(photos))).sum()} of {len(photos)}")
    for folder in filter(None, [arguments.folder, arguments.among]):
        found = (Path(glisk.search(folder, query, top=1)[0].file).name for query in queries)
        right = sum(name == path.name for name, path in zip(found, photos, strict=True))
        print(f"glisk search {folder}: {right} of {len(photos)}")


def query(arguments, _):
    def report(entries):
        seconds = []
        for number in range(ROUNDS):
            began = time.perf_counter()
            asked = [*COMMAND, arguments.folder, f"{number + entries} dogs on a beach"]
            subprocess.run(asked, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
        print(
            f"{entries:,} entries: {statistics.median(seconds):.2f} s, at most {max(seconds):.2f}"
        )

    subprocess.run([*COMMAND, arguments.folder], check=True, capture_output=True)
    (path,) = Path(os.environ["XDG_CACHE_HOME"], "glisk/search").iterdir()
    index = sqlite3.connect(path)
    (count,) = index.execute("SELECT count(*) FROM entries").fetchone()
    report(count)
    with index:  # Its entries are repeated, half of them pictures and half of them passages.
        for space in (0, 1):
            rows = index.execute("SELECT * FROM entries WHERE space = ?", [space]).fetchall()
            copies = (rows[n % len(rows)][1:] for n in range(ENTRIES // 2 - len(rows)))
            index.executemany("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", copies)
        texts = "SELECT id, text FROM entries WHERE id > ? AND text NOT NULL"
        index.execute(f"INSERT INTO words (rowid, text) {texts}", [count])
    report(ENTRIES)


def memory(_, photos):
    for count in (500, 5000):
        with tempfile.TemporaryDirectory() as folder:
            list(variants(photos, folder, range(count)))
            began = time.perf_counter()
            command = subprocess.Popen([*COMMAND, folder], stderr=subprocess.DEVNULL)
            with watching(command.pid, 0.5) as seen:
                command.wait()
            print(f"{count} photos: {time.perf_counter() - began:.0f} s, {seen.peak / 1e6:.0f} MB")


if __name__ == "__main__":
    measures = {each.__name__: each for each in (rate, first, query, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=measures)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--onnx")
    parser.add_argument("--among", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:  # For the indexes, and nothing else.
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
        os.environ.setdefault("GLISK_PACKED_DIR", str(Path.home() / ".cache/glisk/packed"))
        os.environ["XDG_CACHE_HOME"] = cache
        measures[given.measure](given, sorted(given.folder.glob("*.jpg")))
