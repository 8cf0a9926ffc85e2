"""One stream's tokens a second with 8-bit and 4-bit weights, beside llama.cpp's Q4_0.

    python benchmarks/four_bit.py FOLDER Q4_0.gguf LLAMA_BENCH

FOLDER is from `qwen3_vl_2b.py write`, and the GGUF file is llama.cpp's conversion of it. The target
is 1.5 times our 8-bit rate, and no less than llama.cpp's. Medians of three rounds, taking turns.
"""

import json
import random
import statistics
import subprocess
import sys

from glisk import LLM, SamplingParams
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


if __name__ == "__main__":
    folder, file, program = sys.argv[1:]
    sides = {
        dtype: ours(LLM(folder, device="cpu", dtype=dtype, speculation=False))
        for dtype in ("int8", "int4")
    }
    sides |= {
        "the Q4_0 file": ours(LLM(file, device="cpu", speculation=False)),
        "llama.cpp": peer(program, file),
    }
    compare(sides, ROUNDS)
