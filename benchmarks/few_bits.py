"""One stream's tokens a second with each integer dtype, and the bits that a weight takes.

    python benchmarks/few_bits.py FOLDER [FILE.gguf LLAMA_BENCH]

FOLDER is from `qwen3_vl_2b.py write`. A GGUF conversion of it is run by Glisk and by llama.cpp.
Medians of three rounds, taking turns.
"""

import json
import random
import statistics
import subprocess
import sys
from unittest import mock

from glisk import LLM, SamplingParams
from glisk.backends.cpu import _kernels
from glisk.backends.cpu.machine import default_threads

PROMPT, TOKENS, ROUNDS = 256, 64, 3


def ours(llm, prompt=PROMPT, temperature=0):
    def once(length, steps):
        ids = [random.randrange(1000, 12_000) for _ in range(length)]
        params = SamplingParams(temperature=temperature, max_tokens=steps, ignore_eos=True)
        return llm.generate({"prompt_token_ids": ids}, params)[0].metrics

    return lambda: (
        prompt / once(prompt, 1).prefill_seconds,
        TOKENS / once(1, TOKENS + 1).generate_seconds,
    )


def peer(program, file, prompt=PROMPT):
    def both():
        flags = ["-p", prompt, "-n", TOKENS, "-r", 1, "-t", default_threads(), "-o", "json"]
        done = subprocess.run(
            [program, "-m", file, *map(str, flags)], capture_output=True, check=True
        )
        return [test["avg_ts"] for test in json.loads(done.stdout)]

    return both


def compare(sides, count):
    rounds = [{name: side() for name, side in sides.items()} for _ in range(count)]
    for name in sides:
        prefill, decode = (statistics.median(r[name][i] for r in rounds) for i in (0, 1))
        print(f"{name}: prefill {prefill:.1f} tokens/s, one stream {decode:.1f} tokens/s")


def load_counting_bits(folder, dtype):
    """Loads the decoder, and prints its packed size with all scales and biases."""
    with mock.patch.object(_kernels, "Weights", wraps=_kernels.Weights) as made:
        llm = LLM(folder, device="cpu", dtype=dtype, speculation=False, language_model_only=True)
    layers = {id(call.args[0]): call.args for call in made.call_args_list}.values()
    weights = sum(inputs * outputs * (1 + gated) for _, inputs, outputs, gated, _ in layers)
    print(f"{dtype}: {8 * sum(len(memory) for memory, *_ in layers) / weights:.2f} bits a weight")
    return llm


if __name__ == "__main__":
    folder, *conversion = sys.argv[1:]
    sides = {dtype: ours(load_counting_bits(folder, dtype)) for dtype in ("int8", "int6", "int4")}
    if conversion:
        file, program = conversion
        sides["the file"] = ours(LLM(file, device="cpu", speculation=False))
        sides["llama.cpp"] = peer(program, file)
    compare(sides, ROUNDS)
