"""Scores `glisk batch --fields` on a folder with labels, and times it beside one plain question.

    python benchmarks/fields.py values FOLDER FIELDS [--column FIELD=COLUMN] [--timed] [FLAG ...]
    python benchmarks/fields.py booleans FOLDER OBJECT,OBJECT,... [FLAG ...]

For `values`, FOLDER has a labels.csv with `file` and a column for each field. Dates, which are day
first there, and numbers must be equal. A text is right if it has five letters or digits, and
rapidfuzz's partial_ratio of those is 80. For `booleans`, it has a labels.jsonl with `file` and
`objects`, and each field is OBJECT_visible. Other flags go to the command.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from rapidfuzz import fuzz

from glisk.tasks.extraction.fields import Fields, Kind
from glisk.tasks.extraction.printed import read_date, read_number
from glisk.tasks.extraction.voting import letters

BANDS = (0, 0.5, 0.78, 0.9, 1.01)


class Scored(NamedTuple):
    field: str
    is_right: bool
    is_flagged: bool
    confidence: float


def batch(folder, names, flags):
    """Returns the rows by file, and the command's seconds."""
    with tempfile.TemporaryDirectory() as temporary:
        manifest, output = Path(temporary, "files.jsonl"), Path(temporary, "rows.jsonl")
        manifest.write_text(
            "".join(json.dumps({"file": str(folder.resolve() / name)}) + "\n" for name in names)
        )
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "glisk", "batch", manifest, "-o", output, *flags],
            stderr=subprocess.DEVNULL,
            check=True,
        )
        seconds = time.perf_counter() - began
        rows = map(json.loads, output.read_text().splitlines())
        return dict(zip(names, rows, strict=True)), seconds


def scored(row, name, is_right):
    return Scored(name, is_right, name in row.get("flags", {}), row["confidence"][name])


def is_right(kind, value, label):
    if kind is Kind.DATE:
        return value == read_date(re.sub(r"^(\d\d)(\d\d)(\d{4})$", r"\1/\2/\3", label), "DMY")
    if kind is Kind.TEXT:
        return len(letters(value)) >= 5 and fuzz.partial_ratio(letters(value), letters(label)) >= 80
    return value == read_number(label, ".")


def report(results):
    right = [each for each in results if each.is_right]
    wrong = [each for each in results if not each.is_right]
    by_field = {
        name: sum(each.field == name for each in right)
        for name in dict.fromkeys(each.field for each in results)
    }
    print(f"Right: {len(right)} of {len(results)} {by_field}")
    print(f"Wrong and not flagged: {sum(not each.is_flagged for each in wrong)} of {len(wrong)}")
    print(f"Right and flagged: {sum(each.is_flagged for each in right)} of {len(right)}")
    for low, high in pairwise(BANDS):
        band = [each.is_right for each in results if low <= each.confidence < high]
        print(f"Confidence from {low}: {sum(band)} right of {len(band)}")


def values(arguments, flags):
    with (arguments.folder / "labels.csv").open(newline="") as file:
        labels = {row["file"]: row for row in csv.DictReader(file)}
    columns = dict(each.split("=") for each in arguments.column)
    asked = ["--fields", arguments.wanted, "--date-order", "DMY", "--confidence", *flags]
    rows, seconds = batch(arguments.folder, list(labels), asked)
    results = []
    for field in Fields.parse(arguments.wanted).each:
        for file, row in rows.items():
            label = labels[file][columns.get(field.name, field.name)]
            results.append(
                scored(row, field.name, is_right(field.kind, row["answer"][field.name], label))
            )
    report(results)
    if arguments.timed:
        question = f"What is the {field.name}? Give a very brief answer."
        _, plain = batch(arguments.folder, list(labels), ["--prompt", question, *flags])
        print(f"{seconds:.1f} s, against {plain:.1f} s for one question: {seconds / plain:.2f}x")


def booleans(arguments, flags):
    lines = (arguments.folder / "labels.jsonl").read_text().splitlines()
    labels = {row["file"]: row["objects"] for row in map(json.loads, lines)}
    names = {thing: f"{thing.replace(' ', '_')}_visible" for thing in arguments.wanted.split(",")}
    fields = ",".join(f"{name}:boolean" for name in names.values())
    rows, _ = batch(arguments.folder, list(labels), ["--fields", fields, "--confidence", *flags])
    by_truth = {True: [], False: []}
    for file, row in rows.items():
        for thing, name in names.items():
            truth = thing in labels[file]
            by_truth[truth].append(scored(row, name, row["answer"][name] == truth))
    report(by_truth[True] + by_truth[False])
    present, absent = (sum(each.is_right for each in own) / len(own) for own in by_truth.values())
    print(
        f"Balanced accuracy: {(present + absent) / 2:.1%} ({present:.0%} there, {absent:.0%} not)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("what", choices=["values", "booleans"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("wanted")
    parser.add_argument("--column", action="append", default=[], metavar="FIELD=COLUMN")
    parser.add_argument("--timed", action="store_true")
    own, others = parser.parse_known_args()
    {"values": values, "booleans": booleans}[own.what](own, others)
