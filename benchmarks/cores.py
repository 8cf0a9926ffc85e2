"""Counts what would limit Glisk on many cores: barriers, serial time, and tasks for each thread.

    python benchmarks/cores.py [MODEL]

Each parallel loop ends at a barrier. Serial time is all that is outside loops of several tasks,
and is measured on this machine's own cores. `even` comes from a run with 64 threads: the share of
their turns that the loops' tasks fill, with each loop weighted by its time. No scaling is timed.
"""

import math
import random
import sys
import time

from race import WORDS, new_photo, story

from glisk import LLM, SamplingParams

THREADS = 64
TOKENS = 32
# Each is its conversations' contents, and how many tokens they generate.
WORKLOADS = {
    "photo": lambda seed: ([[new_photo(seed), "Describe this picture."]], 1),
    "prefill": lambda seed: ([" ".join(random.Random(seed).choices(WORDS, k=1000))], 1),
    "one stream": lambda seed: ([story(seed)], TOKENS),
    "16 streams": lambda seed: ([story(seed + i) for i in range(16)], TOKENS),
}


def traced(llm, contents, tokens):
    """Returns the time of a workload, and the tasks and time of its loops that have several."""
    stream = llm._runtime.runner.ops.stream
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    stream.trace()
    began = time.perf_counter()
    llm.chat([[{"role": "user", "content": content}] for content in contents], params)
    return time.perf_counter() - began, [run for run in stream.trace() if run[0] > 1]


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolVLM-256M-Instruct"
    own = LLM(model, speculation=False)
    many = LLM(model, speculation=False, threads=THREADS, decode_threads=THREADS)
    for name, workload in WORKLOADS.items():
        contents, tokens = workload(random.randrange(10**9))
        seconds, loops = traced(own, contents, tokens)
        serial = seconds - sum(spent for _, spent in loops)
        loops = traced(many, contents, tokens)[1]
        turns = sum(spent * math.ceil(n / THREADS) * THREADS / n for n, spent in loops)
        print(
            f"{name}, for each token: {1000 * serial / tokens:.1f} ms serial of "
            f"{1000 * seconds / tokens:.1f}; with {THREADS} threads, {len(loops) / tokens:.0f} "
            f"barriers, {sum(spent for _, spent in loops) / turns:.0%} even"
        )
