"""Mean next-token KL divergence of the default path from float32.

    python benchmarks/kl.py [--model M] [--charts FOLDER] [--keep FILE] [--dtype D] [--tested M]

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

from glisk import LLM
from glisk.verification.cases import answer_along, divergences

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
    return [[p, QUESTIONS[i % 2]] for i, p in enumerate(pictures)]


def exact_side(model, questions, keep, tokens):
    if keep and keep.exists():
        return list(np.load(keep).values())
    with LLM(model, dtype="float32", max_image_tokens=tokens) as llm:
        exact = [answer_along(llm, question, TOKENS).logprobs for question in questions]
    if keep:
        np.savez(keep, *exact)
    return exact


def measure(llm, questions, exact):
    each, agreements = [], []
    for question, p in zip(questions, exact, strict=True):
        q = answer_along(llm, question, len(p), p.argmax(1)).logprobs
        each += divergences(p, q)
        agreements += (p.argmax(1) == q.argmax(1)).tolist()
    return {
        "back_end": llm._runtime.network.ops.description,
        "pictures": len(questions),
        "tokens": len(each),
        "mean_kl": round(np.mean(each), 5),
        "same_top_token": round(np.mean(agreements), 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--charts", type=Path, help="a folder of PNG charts")
    parser.add_argument("--keep", type=Path, help="an .npz file")
    parser.add_argument("--max-image-tokens", type=int, help="for both sides")
    parser.add_argument("--tested", help="a conversion of the model, to measure in its place")
    parser.add_argument("--dtype", default="auto", help="of the measured side")
    args = parser.parse_args()
    asked = conversations(args.charts)
    reference = exact_side(args.model, asked, args.keep, args.max_image_tokens)
    tested = LLM(
        args.tested or args.model, dtype=args.dtype, max_image_tokens=args.max_image_tokens
    )
    print(json.dumps(measure(tested, asked, reference)))
