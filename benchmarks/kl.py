"""Mean next-token KL divergence of the default path from float32.

    python benchmarks/kl.py [--model M] [--charts FOLDER] [--keep FILE]

float32 answers about each picture, and the default path is then forced along those answers. The
pictures are scikit-image's photographs, and charts from FOLDER or else drawn here. The target is
0.005. --keep saves float32's side, which takes most of the time, for later runs.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFont

from glisk import LLM, SamplingParams
from glisk.backends.sampling import Sampled

PHOTOS = (
    "astronaut camera chelsea coffee coins horse hubble_deep_field immunohistochemistry page rocket"
)
QUESTIONS = ["Describe this picture in detail.", "What does this image show? Explain it fully."]
CHARTS, TOKENS = 14, 64


def drawn_chart(seed):
    rng, font = random.Random(seed), ImageFont.load_default(20)
    chart = Image.new("RGB", (800, 560), "white")
    draw = ImageDraw.Draw(chart)
    draw.text(
        (400, 30), f"{rng.choice(['Sales', 'Rainfall', 'Visitors'])} by year", "black", font, "mm"
    )
    for i in range(rng.randint(4, 8)):
        value, x = rng.randint(10, 99), 50 + 90 * i
        draw.rectangle((x, 500 - 4 * value, x + 60, 500), f"hsl({seed * 47 % 360}, 60%, 45%)")
        draw.text((x + 30, 485 - 4 * value), str(value), "black", font, "mm")
        draw.text((x + 30, 520), str(2010 + seed + i), "black", font, "mm")
    return chart


def conversations(charts):
    pictures = [Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOS.split()]
    pictures += sorted(charts.glob("*.png"))[:CHARTS] if charts else map(drawn_chart, range(CHARTS))
    return [[{"role": "user", "content": [p, QUESTIONS[i % 2]]}] for i, p in enumerate(pictures)]


def logprobs_along(llm, conversation, forced=None):
    """Each step's whole distribution, and the tokens: `forced`, or else the greedy ones."""
    ops, rows = llm._runtime.network.ops, []

    def record(logits, rules):
        if not rules:
            return []
        row = ops.numpy(logits)[0].astype(np.float64)
        rows.append(row - row.max() - np.log(np.exp(row - row.max()).sum()))
        return [Sampled(int(row.argmax() if forced is None else forced[len(rows) - 1]))]

    ops.sample = record
    result = llm.chat(conversation, SamplingParams(max_tokens=TOKENS))[0]
    return np.array(rows, np.float32), result.outputs[0].token_ids


def exact_side(model, questions, keep):
    if keep and keep.exists():
        return list(np.load(keep).values())
    with LLM(model, dtype="float32") as llm:
        exact = [logprobs_along(llm, question)[0] for question in questions]
    if keep:
        np.savez(keep, *exact)
    return exact


def measure(llm, questions, exact):
    divergences, agreements = [], []
    for question, p in zip(questions, exact, strict=True):
        q, _ = logprobs_along(llm, question, p.argmax(1))
        divergences += (np.exp(p) * (p - q)).sum(1, dtype=np.float64).tolist()
        agreements += (p.argmax(1) == q.argmax(1)).tolist()
    return {
        "back_end": llm._runtime.network.ops.description,
        "pictures": len(questions),
        "tokens": len(divergences),
        "mean_kl": round(np.mean(divergences), 5),
        "same_top_token": round(np.mean(agreements), 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--charts", type=Path, help="a folder of PNG charts")
    parser.add_argument("--keep", type=Path, help="an .npz file")
    args = parser.parse_args()
    asked = conversations(args.charts)
    reference = exact_side(args.model, asked, args.keep)
    print(json.dumps(measure(LLM(args.model), asked, reference)))
