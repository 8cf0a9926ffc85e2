"""The time to a clip's first token, and the answer, without pruning and with each method.

    python benchmarks/pruning.py CLIP ... [--rate 0.75]

The target for `frames` at 0.75, on a clip of 64 sampled frames, is 3 times sooner.
"""

import argparse
from pathlib import Path

from glisk import LLM, SamplingParams

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("--rate", type=float, default=0.75)
    parser.add_argument("--question", default="Describe what happens in this video.")
    args = parser.parse_args()
    for clip in args.clips:
        for method, rate in (("evs", 0), ("evs", args.rate), ("frames", args.rate)):
            with LLM(video_pruning_rate=rate, video_pruning_method=method) as llm:
                messages = [{"role": "user", "content": [clip, args.question]}]
                result = llm.chat(messages, SamplingParams(temperature=0, max_tokens=64))[0]
            print(
                f"{clip.name}, {method if rate else 'none'}: "
                f"{len(result.prompt_token_ids)} tokens, "
                f"{result.metrics.first_token_seconds:.1f} s: {result.outputs[0].text.strip()!r}",
                flush=True,
            )
