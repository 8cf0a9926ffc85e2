"""The time and peak memory of each job's command, for the table in docs/choosing.md.

    python benchmarks/jobs.py PHOTO CLIP PAGE.pdf RECORDING [RECORDING ...]

Each command is run as a user would, so its time includes loading the model. A model is loaded once
beforehand, which downloads it and packs its weights. The recordings are joined into one.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
from tree_memory import watching

from glisk import LLM
from glisk.config.defaults import DOCUMENT_MODEL
from glisk.media import files
from glisk.media.audio import SAMPLE_RATE
from glisk.media.blob import Blob

SMALL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
MEDIUM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def join(recordings, path):
    """Writes a WAV file, and returns its seconds."""
    samples = np.concatenate(
        [files.open_audio(Blob(each), files.DEFAULT_LIMITS).read() for each in recordings]
    )
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return len(samples) / SAMPLE_RATE


def jobs(args, recording, seconds):
    """Yields each job's name, model and command."""
    question = ["Describe this.", "--max-tokens", 50]
    yield "A photo", SMALL, ["ask", args.photo, *question]
    for tokens in (320, 64):
        smaller = ["ask", args.photo, *question, "--max-image-tokens", tokens]
        yield f"A photo, with `--max-image-tokens {tokens}`", SMALL, smaller
    yield "A photo", MEDIUM, ["ask", args.photo, *question]
    yield "A clip", SMALL, ["ask", args.clip, *question]
    yield "A page", DOCUMENT_MODEL, ["convert", args.page, "--pages", 1]
    for size in ("tiny", "base", "small"):
        yield f"{seconds:.0f} s of speech", f"openai/whisper-{size}", ["transcribe", recording]


def measure(words):
    command = [sys.executable, "-m", "glisk", *map(str, words)]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    with watching(process.pid, 0.05) as memory:
        _, errors = process.communicate()
    if process.returncode:
        sys.exit(errors.decode())
    return time.perf_counter() - began, memory.peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("photo", "clip", "page"):
        parser.add_argument(name, type=Path)
    parser.add_argument("recordings", type=Path, nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        recording = Path(scratch, "speech.wav")
        listed = list(jobs(args, recording, join(args.recordings, recording)))
        for model in {model for _, model, _ in listed}:
            LLM(model).close()
        for name, model, words in listed:
            seconds, peak = measure([*words, "--model", model])
            cells = name, Path(model).name, f"{seconds:.0f} s", f"{peak / 1e9:.1f} GB"
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
