"""What drafts gain on real work, and what useless ones cost.

    python benchmarks/drafts.py FOLDER_OF_PDFS [--rounds N] [--only NAME,...]

An engine with drafts and one without take turns, and their answers must be equal. Only generation
is timed, because drafts do nothing for a prompt. Prints each workload's median ratio of speeds.
"""

import argparse
import inspect
import statistics
import textwrap
from dataclasses import replace
from pathlib import Path

import pypdfium2
from kl import PAGE_QUESTION
from race import WORDS

from glisk import LLM, SamplingParams, StructuredOutputsParams
from glisk.cli.commands.sample import draw_ticket

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2_500M = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
GREEDY = SamplingParams(temperature=0, max_tokens=256)
# Sampled text does not repeat itself, so n-grams find little in it.
PROSE = SamplingParams(temperature=1, seed=0, min_tokens=256, max_tokens=256)
TICKET_FIELDS = ["ticket_number", "background_colour", "text_colour", "kind_of_document"]
TICKET_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 20} for name in TICKET_FIELDS},
    "required": TICKET_FIELDS,
    "additionalProperties": False,
}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def essay(number):
    return user(f"Write essay {number} on the history of lighthouses.")


# Each workload yields the conversations of one batch, and their parameters.


def prediction(plain, args):
    """The answer, with every 30th word wrong."""
    for seed in range(args.rounds):
        words = plain.chat(essay(seed), PROSE)[0].outputs[0].text.split(" ")
        words[29::30] = ["banana"] * len(words[29::30])
        yield [essay(seed)], replace(PROSE, prediction=" ".join(words))


def useless(plain, args):
    """The prediction is another answer to the same question."""
    for seed in range(3 * args.rounds):
        other = plain.chat(essay(seed), replace(PROSE, seed=1))[0].outputs[0].text
        yield [essay(seed)], replace(PROSE, prediction=other)


def useless_in_a_crowd(plain, args):
    params = replace(PROSE, min_tokens=128, max_tokens=128, prediction=" the ".join(WORDS * 20))
    for seed in range(args.rounds):
        yield [essay(16 * seed + stream) for stream in range(16)], params


def first_pages(args):
    for path in sorted(args.documents.glob("*.pdf")):
        page = pypdfium2.PdfDocument(path)[0]
        text = " ".join(page.get_textpage().get_text_range().split())
        yield [user(page.render(scale=2).to_pil(), PAGE_QUESTION)], text


def pages(plain, args):
    for batch, _ in first_pages(args):
        yield batch, replace(GREEDY, max_tokens=2048)


def pages_with_their_text(plain, args):
    for batch, text in first_pages(args):
        yield batch, replace(GREEDY, max_tokens=2048, prediction=text)


def json(plain, args):
    params = replace(GREEDY, structured_outputs=StructuredOutputsParams(json=TICKET_SCHEMA))
    for seed in range(args.rounds):
        yield [user(draw_ticket(4217 + seed).resize((384, 192)), "Describe it as JSON.")], params


def edits(plain, args):
    """The code is the standard library's, and is in the prompt alone."""
    for function in (textwrap.indent, textwrap.fill, textwrap.wrap, textwrap.shorten):
        request = "Repeat this function, with `text` renamed to `content`."
        yield [user(f"```python\n{inspect.getsource(function)}```\n{request}")], GREEDY


def draft_model(plain, args):
    for seed in range(args.rounds):
        yield [essay(seed)], replace(GREEDY, min_tokens=128, max_tokens=128)


WORKLOADS = {
    prediction: (SMOLVLM, None),
    useless: (SMOLVLM, None),
    useless_in_a_crowd: (SMOLVLM, None),
    json: (SMOLVLM, None),
    edits: (SMOLLM, None),
    pages: (DOCLING, None),
    pages_with_their_text: (DOCLING, None),
    draft_model: (SMOLVLM2_500M, {"model": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"}),
}


def generate(llm, batch, params):
    """Returns the answers' tokens, and the seconds of the slowest."""
    results = llm.chat(batch, params)
    seconds = max(result.metrics.generate_seconds for result in results)
    return [result.outputs[0].token_ids for result in results], seconds


def measure(workload, args):
    model, config = WORKLOADS[workload]
    ratios = []
    with LLM(model, speculation=False) as plain, LLM(model, speculative_config=config) as drafted:
        for turn, case in enumerate(workload(plain, args)):
            order = (plain, drafted) if turn % 2 else (drafted, plain)
            results = {llm: generate(llm, *case) for llm in order}
            if results[plain][0] != results[drafted][0]:
                raise RuntimeError("drafts changed an answer")
            ratios.append(results[plain][1] / results[drafted][1])
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{workload.__name__}: {statistics.median(ratios):.2f} ({spread})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("documents", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    for work in WORKLOADS:
        if not arguments.only or work.__name__ in arguments.only.split(","):
            measure(work, arguments)
