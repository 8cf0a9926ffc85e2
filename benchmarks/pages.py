"""Pages a minute with granite-docling: `glisk convert`, and servers asked one page at a time.

    python benchmarks/pages.py FOLDER_OF_PDFS [NAME=URL ...] [--no-convert] [--no-speculation]

`convert` is timed whole, from loading the model to the last file, with any second attempts. Servers
have the model loaded, and are sent pages that are rendered already. For `convert` it also prints
the share of each text layer's words that the Markdown has.
"""

import argparse
import hashlib
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from kl import page_conversations
from race import Server, data_url

import glisk
from glisk.media import files
from glisk.media.blob import Blob

MAX_TOKENS = 2048  # Above any page's length. It bounds what a page that loops costs a server.


def words(text):
    return Counter(re.findall(r"\w+(?:\.\d+)?", text.lower()))


def convert(folder, speculation):
    documents = sorted(folder.glob("*.pdf"))
    with tempfile.TemporaryDirectory() as output:
        began = time.perf_counter()
        result = glisk.convert(documents, output, max_tokens=MAX_TOKENS, speculation=speculation)
        seconds = time.perf_counter() - began
        texts = [path.read_text() for path in result.files]
    for path, text in zip(documents, texts, strict=True):
        pages = files.chosen_pages(Blob(path), None).values()
        wanted = words(files.text_layer(Blob(path), pages, 10**6))
        print(f"{path.name}: {(wanted & words(text)).total() / wanted.total():.1%} of its words")
    digest = hashlib.sha256("".join(texts).encode()).hexdigest()[:12]
    print(f"convert: {60 * result.pages / seconds:.2f} a minute; text {digest}; {result.problems}")


def ask_in_turn(name, server, folder):
    pages = [(data_url(page), question) for page, question in page_conversations(folder)]
    began = time.perf_counter()
    tokens = 0
    for url, question in pages:
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": question},
        ]
        body = {"model": server.model, "messages": [{"role": "user", "content": parts}]}
        body |= {"temperature": 0, "max_tokens": MAX_TOKENS, "skip_special_tokens": False}
        reply = server.client.post("/v1/chat/completions", json=body).raise_for_status().json()
        tokens += reply["usage"]["completion_tokens"]
    print(
        f"{name}: {60 * len(pages) / (time.perf_counter() - began):.2f} a minute; {tokens} tokens"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("servers", nargs="*", metavar="NAME=URL")
    parser.add_argument("--convert", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--speculation", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if args.convert:
        convert(args.folder, args.speculation)
    for label, address in (server.split("=", 1) for server in args.servers):
        ask_in_turn(label, Server(address), args.folder)
