"""Where a new photo's time goes, by operation. Waiting for each adds a little."""

import time
from collections import Counter

from race import new_photo

from glisk import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolVLM-256M-Instruct")
    ops, seconds = llm._runtime.runner.ops, Counter()

    def timed(name, operation):
        def call(*args, **options):
            began = time.perf_counter()
            result = operation(*args, **options)
            ops.synchronize()
            seconds[name] += time.perf_counter() - began
            return result

        return call

    for name in ("linear", "attend", "store_kv"):
        setattr(ops, name, timed(name, getattr(ops, name)))
    for name in ("quantise_kv", "attend"):
        setattr(ops.approximate, name, timed(f"int8 {name}", getattr(ops.approximate, name)))
    messages = [{"role": "user", "content": [new_photo(0), "Describe this picture."]}]
    metrics = llm.chat(messages, SamplingParams(max_tokens=1))[0].metrics
    seconds["resizing and hashing"] = metrics.media_seconds
    seconds["the rest"] = metrics.first_token_seconds - seconds.total()
    for name, spent in seconds.items():
        print(f"{name}: {spent:.2f} s, {spent / metrics.first_token_seconds:.0%}")
