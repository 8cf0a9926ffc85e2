"""Relaxed accuracy on ChartQA questions, and the time to each first token.

    python benchmarks/chartqa.py FOLDER [--dtype float32] [--max-image-tokens N] [--answers FILE]

FOLDER holds questions.jsonl, whose lines have `image`, `question` and `answer`. A number within 5%
is right; anything else must match apart from case. The default path is to stay within 3 points of
float32. A hundred questions give about 10 points either way, so also compare --answers files.
"""

import argparse
import json
import statistics
from pathlib import Path

from glisk import LLM, SamplingParams


def is_right(given, wanted):
    given, wanted = (text.strip().rstrip(".").lower() for text in (given, wanted))
    try:
        number, target = (float(text.rstrip("%").replace(",", "")) for text in (given, wanted))
    except ValueError:
        return given == wanted
    return abs(number - target) <= 0.05 * abs(target)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--max-image-tokens", type=int)
    parser.add_argument("--answers", type=Path)
    args = parser.parse_args()
    llm = LLM(args.model, dtype=args.dtype, max_image_tokens=args.max_image_tokens)
    rows = [json.loads(line) for line in (args.folder / "questions.jsonl").read_text().splitlines()]
    results = []
    for number, row in enumerate(rows):
        parts = [
            args.folder / row["image"],
            f"{row['question']}\nAnswer with a single word or phrase.",
        ]
        params = SamplingParams(temperature=0, max_tokens=24)
        results += llm.chat([{"role": "user", "content": parts}], params, cache_salt=str(number))
    answers = [result.outputs[0].text for result in results]
    if args.answers:
        args.answers.write_text("".join(json.dumps(answer) + "\n" for answer in answers))
    figures = {
        "questions": len(rows),
        "right": sum(map(is_right, answers, (row["answer"] for row in rows))),
        "median_prompt_tokens": statistics.median(len(r.prompt_token_ids) for r in results),
        "median_first_token_s": round(
            statistics.median(r.metrics.first_token_seconds for r in results), 2
        ),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
