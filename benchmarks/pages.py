"""Scores and times converters on a folder of PDFs, each with its true Markdown beside it.

    python benchmarks/pages.py FOLDER [NAME=COMMAND ...] [--keep FOLDER]

`glisk convert` runs beside liteparse alone and pymupdf4llm, if that is installed. A COMMAND, such
as another release's `glisk convert`, is given the PDFs and `--output FOLDER/`. Each converter is
one process, timed from its start to its last file.

Words is the normalised indel similarity of the lower-case words and numbers, in order, to the true
ones. Headings is the share of true headings that are headings, and Extra how many others there are.
Comments, pictures and links' addresses are not text.
"""

import argparse
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import unicodedata
from importlib.util import find_spec
from pathlib import Path

import pypdfium2
from markdown_it import MarkdownIt
from rapidfuzz.distance import Indel

PEER = """
import sys, pathlib, {module}
*paths, _, folder = map(pathlib.Path, sys.argv[1:])
for path in paths:
    (folder / path.with_suffix(".md").name).write_text({markdown})
"""
PEERS = {
    "liteparse": 'liteparse.LiteParse(ocr_enabled=False, output_format="markdown", quiet=True)'
    ".parse(path).text",
    "pymupdf4llm": "pymupdf4llm.to_markdown(path, header=False, footer=False, use_ocr=False)",
}
NO_TEXT = re.compile(r"<!--.*?-->|!\[(?:\\.|[^]])*\]\([^)]*\)|(?<=\])\([^)\s]*\)|</?su[bp]>", re.S)
SAME_HEADING = 0.8


def words(markdown):
    text = unicodedata.normalize("NFKC", NO_TEXT.sub(" ", markdown))
    return re.findall(r"[^\W_]+", text.lower())


def headings(markdown):
    tokens = MarkdownIt().parse(markdown)
    starts = [index for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [" ".join(words(tokens[index + 1].content)) for index in starts]


def score(markdown, truth):
    """Returns the similarity of words, the share of headings found, and the number of others."""
    ours, wanted = headings(markdown), headings(truth)
    found = 0
    for heading in wanted:
        same = [each for each in ours if Indel.normalized_similarity(each, heading) >= SAME_HEADING]
        if same:
            ours.remove(same[0])
            found += 1
    similarity = Indel.normalized_similarity(words(markdown), words(truth))
    return similarity, found / len(wanted) if wanted else 1, len(ours)


def run(name, command, documents, folder):
    folder.mkdir(parents=True)
    began = time.perf_counter()
    subprocess.run([*command, *documents, "--output", f"{folder}/"], stdout=sys.stderr)
    seconds = time.perf_counter() - began
    scores = []
    for path in (document.with_suffix(".md") for document in documents):
        scores.append(score((folder / path.name).read_text(), path.read_text()))
        print(name, path.stem, *(f"{value:.3g}" for value in scores[-1]), file=sys.stderr)
    similarities, shares, extras = zip(*scores, strict=True)
    pages = sum(len(pypdfium2.PdfDocument(path)) for path in documents)
    print(
        f"| {name} | {statistics.mean(similarities):.3f} | {statistics.mean(shares):.2f} "
        f"| {sum(extras)} | {seconds:.1f} s | {seconds / pages:.3f} s |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("others", nargs="*", metavar="NAME=COMMAND")
    parser.add_argument("--keep", type=Path, help="a new folder for the results")
    args = parser.parse_args()
    commands = {"glisk": [sys.executable, "-m", "glisk", "convert"]}
    for module, markdown in PEERS.items():
        if find_spec(module):
            commands[module] = [sys.executable, "-c", PEER.format(module=module, markdown=markdown)]
    for label, words_of_command in (other.split("=", 1) for other in args.others):
        commands[label] = shlex.split(words_of_command)
    print("| | Words | Headings | Extra | Time | A page |")
    with tempfile.TemporaryDirectory() as scratch:
        for label, command in commands.items():
            run(
                label,
                command,
                sorted(args.folder.glob("*.pdf")),
                (args.keep or Path(scratch)) / label,
            )
