"""Cuts a large BPE tokenizer down to what a few texts need. Gemma's takes over a second to load.

Only merges whose result occurs in a word can act on it, so those texts get the same tokens. They
are looked up in a copy of the vocabulary, an SQLite file whose name has the format's version.
"""

import contextlib
import hashlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import tokenizers

from glisk.utils.atomic import write_atomically
from glisk.utils.private_files import user_cache
from glisk.utils.types import Json

VERSION = 1
MIN_FILE_BYTES = 8 << 20
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SCHEMA = """
    CREATE TABLE outline (source TEXT, longest INTEGER);
    CREATE TABLE tokens (text TEXT PRIMARY KEY, id INTEGER, merges TEXT) WITHOUT ROWID;
"""


def tokenizer_for(texts: Iterable[str], path: Path) -> str | None:
    """Returns a tokenizer.json for just these texts, or None if the whole one is to be used."""
    with contextlib.suppress(OSError, sqlite3.Error, ValueError):
        if (status := path.stat()).st_size < MIN_FILE_BYTES:
            return None
        key = ascii([VERSION, path.resolve(), status.st_size, status.st_mtime_ns]).encode()
        copy = user_cache() / "vocabularies" / f"{VERSION}-{hashlib.sha256(key).hexdigest()[:32]}"
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, [_as_database(json.loads(path.read_bytes()))])
        with contextlib.closing(sqlite3.connect(copy)) as database:
            return _cut_down(database, texts)
    return None


def _as_database(whole: Json) -> bytes:
    """Returns the copy. It has no outline if the tokenizer is of another kind."""
    model = whole["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(SCHEMA)
        if model.get("type") == "BPE" and not has_affixes:
            merges = defaultdict(list)
            for rank, merge in enumerate(model["merges"]):
                left, right = merge.split(" ") if isinstance(merge, str) else merge
                merges[left + right].append((rank, len(left)))
            rows = ((text, id, json.dumps(merges[text])) for text, id in model["vocab"].items())
            database.executemany("INSERT INTO tokens VALUES (?, ?, ?)", rows)
            outline = json.dumps(whole | {"model": model | {"vocab": {}, "merges": []}})
            longest = max(map(len, model["vocab"]))
            database.execute("INSERT INTO outline VALUES (?, ?)", [outline, longest])
        database.commit()
        return database.serialize()


def _cut_down(database: sqlite3.Connection, texts: Iterable[str]) -> str | None:
    if not (row := database.execute("SELECT * FROM outline").fetchone()):
        return None
    source, longest = row
    small = json.loads(source)
    parts = {
        word[start:stop]
        for word in _words(tokenizers.Tokenizer.from_str(source), texts)
        for start in range(len(word))
        for stop in range(start + 1, min(len(word), start + longest) + 1)
    }
    added = {token["content"]: token["id"] for token in small["added_tokens"]}
    small["model"]["vocab"] = added
    ranked = []
    for text in parts | {*BYTE_TOKENS, str(small["model"].get("unk_token"))}:
        for id, merges in database.execute("SELECT id, merges FROM tokens WHERE text = ?", [text]):
            small["model"]["vocab"][text] = id
            ranked += [
                (rank, text[:cut], text[cut:]) for rank, cut in json.loads(merges) if text in parts
            ]
    small["model"]["merges"] = [pair for _, *pair in sorted(ranked)]
    return json.dumps(small)


def _words(tokenizer: tokenizers.Tokenizer, texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        normal = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        splitter = tokenizer.pre_tokenizer
        yield from (word for word, _ in splitter.pre_tokenize_str(normal)) if splitter else [normal]
