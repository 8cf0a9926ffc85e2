"""Relaxed accuracy on ChartQA, at several precisions and picture sizes.

    python benchmarks/chartqa.py FOLDER auto auto:320 auto:64 int4:64 [--questions N]

FOLDER holds questions.jsonl, whose lines have `image`, `question` and `answer`. Each setting is a
--dtype, with a --max-image-tokens after any colon. The model is asked for a short answer. As in
Masry et al. (2022), a number within 5% is right, and anything else must match apart from case.

A few dozen questions give a wide interval, so each setting is also compared with the first,
question by question. With --answers, a run that was stopped goes on where it was.
"""

import argparse
import json
import math
import re
import statistics
import tempfile
from pathlib import Path

from glisk import LLM, SamplingParams

# "Answer with a single word or phrase" is not enough for a small model, which writes a sentence.
INSTRUCTIONS = """For the question below, follow the following instructions:
-The answer should contain as few words as possible.
-Answer a binary question with Yes or No.
-When asked to give a numerical value, provide a number like 2 instead of Two.
-Don't include any units in the answer.
Question: """
SHORT_WORDS = 4
Z = 1.96  # For an interval of 95%.


def plain(answer):
    return answer.strip().rstrip(".").lower()


def number(answer):
    """Reads 1,200, $5 or 12%. ChartQA's labels give a percentage as 12, not as 0.12."""
    return float(plain(answer).lstrip("$").rstrip("%").replace(",", ""))


def is_right(given, wanted):
    try:
        return abs(number(given) - number(wanted)) <= 0.05 * abs(number(wanted))
    except ValueError:
        return plain(given) == plain(wanted)


def is_right_in_years(given, wanted):
    """The published measure takes 2005 for 2001, since they are within 5%. This one does not."""
    is_year = re.fullmatch(r"(19|20)\d\d", wanted)
    return plain(given) == wanted if is_year else is_right(given, wanted)


def wilson_interval(right, count):
    centre = (right + Z**2 / 2) / (count + Z**2)
    radius = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return centre - radius, centre + radius


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answer_all(rows, setting, path, args):
    """Returns an answer for each row. Those that `path` lacks are asked for, and added to it."""
    path.touch()
    if rest := rows[len(read_lines(path)) :]:
        dtype, _, tokens = setting.partition(":")
        options = {"dtype": dtype, "max_image_tokens": int(tokens) if tokens else None}
        with LLM(args.model, threads=args.threads, **options) as llm, path.open("a") as file:
            for row in rest:
                parts = [args.folder / row["image"], INSTRUCTIONS + row["question"]]
                params = SamplingParams(temperature=0, max_tokens=16)
                (result,) = llm.chat([{"role": "user", "content": parts}], params, use_tqdm=False)
                answer = {"text": result.outputs[0].text, "tokens": len(result.prompt_token_ids)}
                print(json.dumps(answer), file=file, flush=True)
    return read_lines(path)[: len(rows)]


def figures(rows, answers, first):
    texts, first_texts = ([plain(answer["text"]) for answer in run] for run in (answers, first))
    wanted = [row["answer"] for row in rows]
    marks = [
        (is_right(text, label), is_right(other, label))
        for text, other, label in zip(texts, first_texts, wanted, strict=True)
    ]
    right = sum(own for own, _ in marks)
    return {
        "questions": len(rows),
        "right": right,
        "percent_interval": [round(100 * end) for end in wilson_interval(right, len(rows))],
        "right_with_exact_years": sum(map(is_right_in_years, texts, wanted)),
        "gained_on_first": marks.count((True, False)),
        "lost_on_first": marks.count((False, True)),
        "same_answer_as_first": sum(map(str.__eq__, texts, first_texts)),
        "short_answers": sum(len(text.split()) <= SHORT_WORDS for text in texts),
        "median_prompt_tokens": statistics.median(answer["tokens"] for answer in answers),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="+", metavar="DTYPE[:TOKENS]")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--questions", type=int, help="take only the first so many")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--answers", type=Path, help="a folder to keep them in")
    args = parser.parse_args()
    rows = read_lines(args.folder / "questions.jsonl")[: args.questions]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.answers or Path(scratch)) / Path(args.model).name
        folder.mkdir(parents=True, exist_ok=True)
        runs = []
        for setting in args.settings:
            runs.append(answer_all(rows, setting, folder / f"{setting}.jsonl", args))
            print(setting, json.dumps(figures(rows, runs[-1], runs[0])), flush=True)


if __name__ == "__main__":
    main()
