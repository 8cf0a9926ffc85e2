"""Embeds 1,000 sentences beside sentence-transformers and ONNX Runtime, and checks the precision.

    python benchmarks/embedding.py [--rounds N] [--threads N] [--onnx FILE ...]

It needs both peers installed. The sentences come from the docstrings of Python's own library,
and each round has new ones. Every engine runs in a process of its own, and tokenizes for itself.
"""

import argparse
import multiprocessing
import re
import statistics
import sysconfig
import time
from pathlib import Path

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COUNT = 1000
BATCH = 32


def sentences():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = " ".join(" ".join(file.read_text(errors="replace") for file in files).split())
    return sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,'\"()-]{20,250}\.(?= )", text)))


def glisk(threads, dtype="auto"):
    from glisk import LLM

    llm = LLM(MODEL, device="cpu", threads=threads, dtype=dtype)
    return lambda texts: np.array([result.outputs.embedding for result in llm.embed(texts)])


def sentence_transformers(threads):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    return lambda texts: model.encode(texts, batch_size=BATCH)


def onnx_runtime(threads, path):
    """Batches are of sentences of like length, so that little is padding."""
    import onnxruntime
    import tokenizers
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()

    def embed(texts):
        listed = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
        order = np.argsort(list(map(len, listed)))
        vectors = np.empty((len(texts), 384), np.float32)
        for rows in np.split(order, range(BATCH, len(order), BATCH)):
            ids = np.zeros((len(rows), len(listed[rows[-1]])), np.int64)
            for row, number in zip(ids, rows, strict=True):
                row[: len(listed[number])] = listed[number]
            mask = np.sign(ids)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[rows] = (session.run(None, inputs)[0] * mask[..., None].astype("f4")).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def work(pipe, make, arguments):
    embed = make(*arguments)
    while inputs := pipe.recv():
        began = time.perf_counter()
        vectors = embed(inputs)
        pipe.send((time.perf_counter() - began, vectors))


def start(engines):
    """Returns a pipe to each engine's process, which answers inputs with seconds and vectors."""
    pipes = {}
    for name, (make, arguments) in engines.items():
        pipes[name], theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=work, args=(theirs, make, arguments), daemon=True).start()
    return pipes


def main(args):
    engines = {
        "glisk": (glisk, [args.threads]),
        "glisk, float32": (glisk, [args.threads, "float32"]),
        "sentence-transformers": (sentence_transformers, [args.threads]),
        **{path: (onnx_runtime, [args.threads, path]) for path in args.onnx},
    }
    pipes = start(engines)
    known = sentences()
    random = np.random.default_rng(0)
    seconds = {name: [] for name in engines}
    cosines = {name: [] for name in engines}
    for number in range(args.rounds + 1):  # The first only warms up.
        texts = [f"{number}. {text}" for text in random.choice(known, COUNT, replace=False)]
        results = {}
        for name in random.permutation(list(engines)):
            pipes[name].send(texts)
            results[name] = pipes[name].recv()
            time.sleep(0.3)  # For its threads to stop spinning.
        for name, (elapsed, vectors) in results.items() if number else ():
            seconds[name].append(elapsed)
            cosines[name] += (vectors * results["sentence-transformers"][1]).sum(1).tolist()
    ours = statistics.median(seconds["glisk"])
    for name, pipe in pipes.items():
        pipe.send(None)
        median = statistics.median(seconds[name])
        cosine = f"cosine {statistics.mean(cosines[name]):.5f}, at least {min(cosines[name]):.5f}"
        print(f"{name}: {median:.2f} s ({median / ours:.2f}x), {cosine}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--onnx", nargs="*", default=[], help="the model's ONNX files")
    main(parser.parse_args())
