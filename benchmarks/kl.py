"""Mean next-token KL divergence of the default path from float32.

    python benchmarks/kl.py [--model M] [--charts FOLDER | --pages FOLDER] [--keep FILE]

float32 answers about each picture, and the default path is then forced along those answers. The
pictures are scikit-image's photographs, and charts from --charts or else drawn here. With --pages
they are the pages of a folder's PDFs, to be converted as granite-docling is asked to. --keep saves
float32's side, which takes most of the time, for later runs.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFont

from glisk import LLM
from glisk.debug.verification import answer_along, divergences
from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits

PHOTOS = (
    "astronaut camera chelsea coffee coins horse hubble_deep_field immunohistochemistry page rocket"
)
QUESTIONS = ["Describe this picture in detail.", "What does this image show? Explain it fully."]
PAGE_QUESTION = "Convert this page to docling."
CHARTS = 14
PICTURE_TOKENS = 64
PAGE_TOKENS = 256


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


def page_conversations(folder):
    limits = MediaLimits()
    documents = [Blob(path) for path in sorted(folder.glob("*.pdf"))]
    return [
        [files.open_page(document, page, WHITE, limits), PAGE_QUESTION]
        for document in documents
        for page in files.pages_of(document, limits)
    ]


def exact_side(model, questions, keep, image_tokens, answer_tokens=PICTURE_TOKENS):
    if keep and keep.exists():
        return list(np.load(keep).values())
    with LLM(model, dtype="float32", max_image_tokens=image_tokens) as llm:
        exact = [
            answer_along(llm._runtime, question, answer_tokens).logprobs for question in questions
        ]
    if keep:
        np.savez(keep, *exact)
    return exact


def measure(llm, questions, exact):
    each, agreements = [], []
    for question, p in zip(questions, exact, strict=True):
        q = answer_along(llm._runtime, question, len(p), p.argmax(1)).logprobs
        each += divergences(p, q)
        agreements += (p.argmax(1) == q.argmax(1)).tolist()
    return {
        "arithmetic": llm._runtime.runner.ops.arithmetic,
        "pictures": len(questions),
        "tokens": len(each),
        "mean_kl": round(np.mean(each), 5),
        "same_top_token": round(np.mean(agreements), 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--charts", type=Path, help="a folder of PNG charts")
    parser.add_argument("--pages", type=Path, help="a folder of PDFs, in place of pictures")
    parser.add_argument("--keep", type=Path, help="an .npz file")
    parser.add_argument("--max-image-tokens", type=int, help="for both sides")
    parser.add_argument("--tested", help="a conversion of the model, to measure in its place")
    parser.add_argument("--dtype", default="auto", help="of the measured side")
    parser.add_argument("--bound", type=float, help="fail if the mean is over this")
    args = parser.parse_args()
    asked = page_conversations(args.pages) if args.pages else conversations(args.charts)
    tokens = PAGE_TOKENS if args.pages else PICTURE_TOKENS
    reference = exact_side(args.model, asked, args.keep, args.max_image_tokens, tokens)
    tested = LLM(
        args.tested or args.model, dtype=args.dtype, max_image_tokens=args.max_image_tokens
    )
    result = measure(tested, asked, reference)
    print(json.dumps(result))
    if args.bound and result["mean_kl"] > args.bound:
        raise SystemExit(f"That is over {args.bound}.")
