"""Everything under examples/, on a tiny model."""

import csv
import re
import subprocess
import sys

from support.media.visual import movie
from support.paths import ROOT
from support.server.serving import serve


def run(name, *words):
    script = ROOT / "examples" / f"{name}.py"
    return subprocess.check_output([sys.executable, script, *words]).decode()


def test_receipts_to_csv(tiny, tmp_path):
    run("receipts_to_csv", tmp_path, "--count", "3", "--model", tiny("smolvlm"))
    with (tmp_path / "receipts.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3
    for row in rows:
        assert re.fullmatch(r"\d{4}-\d\d-\d\d", row["date"]) or "date: " in row["flags"]
        assert 0 <= float(row["total_confidence"]) <= 1
        assert not row["error"]


def test_video_questions(tiny, tmp_path):
    (tmp_path / "clip.mov").write_bytes(movie(64, 64, 20, 5).content)
    printed = run("clip_questions", tmp_path / "clip.mov", "--model", tiny("smolvlm"))
    assert [int(count) > 0 for count in re.findall(r"(\d+) cached tokens", printed)] == [
        False,
        True,
        True,
    ]


def test_screenshot_loop(tiny):
    with serve(tiny("smolvlm")) as server:
        printed = run("screenshot_loop", "--url", f"{server.url}/v1")
    first, *later = map(int, re.findall(r"\((\d+) of 7 pieces", printed))
    assert len(later) == 2 and max(later) <= 2 < first
