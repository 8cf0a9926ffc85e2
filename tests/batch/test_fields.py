"""Extraction with glisk batch: fields, dates, amounts and confidence."""

import csv
import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.media.visual import picture
from support.paths import ROOT

from glisk.batch.confidence import confidences
from glisk.cli import main
from glisk.outputs.results import CompletionOutput, Logprob
from glisk.tasks.extraction.printed import UnclearValueError, read_date, read_number
from glisk.tasks.extraction.schema_dates import SchemaDates


@pytest.mark.parametrize(
    ("printed", "order", "wanted"),
    [
        ("25/12/2018", None, "2018-12-25"),
        ("12/25/2018 8:13 PM", None, "2018-12-25"),
        ("05/05/2020", None, "2020-05-05"),
        ("2026-03-04", None, "2026-03-04"),
        ("2026-03-04", "DMY", "2026-03-04"),
        ("2026/03/04", "DMY", "2026-03-04"),
        ("3 mars 2020", None, "2020-03-03"),
        ("March 4, 2026", None, "2026-03-04"),
        ("2018年1月2日", None, "2018-01-02"),
        ("03/04/2018", "DMY", "2018-04-03"),
        ("03/04/2018", "MDY", "2018-03-04"),
        ("18.12.25", "YMD", "2018-12-25"),
    ],
)
def test_dates(printed, order, wanted):
    assert read_date(printed, order) == wanted


@pytest.mark.parametrize(
    ("printed", "flag"),
    [
        ("03/04/2018", "2018-03-04 or 2018-04-03"),
        ("25.12.18", "2018-12-25 or 2025-12-18"),
        ("12/2018", "not a whole date"),
        ("31/02/2020", "not a whole date"),
    ],
)
def test_a_date_is_never_guessed(printed, flag):
    with pytest.raises(UnclearValueError, match=flag):
        read_date(printed, None)


def test_a_century_is_never_guessed():
    with pytest.raises(UnclearValueError, match=r"may be 1965-05-01 or 2065-05-01$"):
        read_date("01.05.65", "DMY")
    assert read_date("01.05.2065", "DMY") == "2065-05-01"
    assert read_date("01.05.31", "DMY") == "2031-05-01"


def test_an_order_that_puts_the_year_first_settles_no_date_that_ends_with_it():
    with pytest.raises(UnclearValueError, match="2018-03-04 or 2018-04-03"):
        read_date("03/04/2018", "YMD")


@pytest.mark.parametrize(
    ("printed", "mark", "wanted"),
    [
        ("RM 33.90", None, 33.9),
        ("$1,234.50", None, 1234.5),
        ("1.234,50 €", None, 1234.5),
        ("1 234,5", None, 1234.5),
        ("CHF 1'234.50", None, 1234.5),
        ("1,23,456.00", None, 123456),
        ("273.879.750", None, 273879750),
        ("0.125", None, 0.125),
        ("1234.567", None, 1234.567),
        ("-$5.00", None, -5),
        ("5.00-", None, -5),
        ("(5.00)", None, -5),
        ("12,-", None, 12),
        ("Rs. 500", None, 500),
        ("Rs.500", None, 500),
        ("$.50", None, 0.5),
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
    ],
)
def test_amounts(printed, mark, wanted):
    assert read_number(printed, mark) == wanted


@pytest.mark.parametrize(
    ("printed", "mark"),
    [
        ("1,234", None),
        ("2 x 5.00", None),
        ("2 5.00", None),
        ("free", None),
        ("25.12.18", None),
        ("12,50", "."),
    ],
)
def test_an_amount_is_never_guessed(printed, mark):
    with pytest.raises(UnclearValueError):
        read_number(printed, mark)


def test_confidence_is_of_a_values_own_tokens():
    steps = [
        ('{"', 0.01),
        ("é", 0.02),
        ('": "', 0.03),
        ("Caf", 0.9),
        ('é \\"A', 0.6),
        ('", "', 0.04),
    ]
    steps += [("n", 0.05), ('":', 0.06), (" 4", 0.7), (', "e":', 0.07), (' ""', 0.3), ("}", 0.08)]
    answer = CompletionOutput(
        0,
        text="".join(text for text, _ in steps),
        token_ids=list(range(len(steps))),
        logprobs=[{i: Logprob(math.log(p), 1, "")} for i, (_, p) in enumerate(steps)],
    )
    tokenizer = SimpleNamespace(token_bytes=lambda token: steps[token][0].encode())
    assert confidences(answer, tokenizer, True) == {"é": 0.6, "n": 0.7, "e": 0.3}
    assert confidences(answer, tokenizer, False) == 0.01


@pytest.fixture
def batch(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for seed in range(3):
        pages = [picture(60, 40, seed + page) for page in range(3)]
        pages[0].save(f"in/{seed}.tiff", save_all=True, append_images=pages[1:])
    return lambda *flags: main(["batch", "in", "--model", str(tiny("qwen3_vl")), *flags])


def test_a_trial_is_resumed_as_the_whole_job(batch, capsys):
    flags = ["-o", "out.csv", "--fields", "paid:boolean,n:number", "--confidence", "--per-page"]
    assert batch(*flags, "--pages", "2-", "--limit", "1") == 0
    assert batch(*flags, "--pages", "2-") == 0
    assert "6 rows (2 were there already)" in capsys.readouterr().err
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == "file page paid n paid_confidence n_confidence flags error".split()
    assert [row["page"] for row in rows] == ["2", "3"] * 3
    assert all(row["paid"] in ("true", "false") and float(row["n_confidence"]) <= 1 for row in rows)
    assert batch(*flags, "--pages", "1") == 1
    assert "another pages" in capsys.readouterr().err


def test_pages_of_whole_files_and_a_suffix_that_promises_a_document(batch, caplog):
    assert batch("-o", "out.md", "-p", "What?", "--max-tokens", "2", "--pages", "4") == 1
    assert "glisk convert" in caplog.text
    assert "no page 4" in json.loads(Path("out.md").read_text().splitlines()[0])["error"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fields", "a,a"], "a twice"),
        (["--fields", "a,,b"], "no name"),
        (["--fields", "a:money"], "one of text, date"),
        (
            [
                "--fields",
                "a",
                "--schema",
                str(ROOT / "examples/receipt.schema.json"),
            ],
            "not both",
        ),
        (["-p", "What?", "--date-order", "dmy"], "go with --fields"),
    ],
)
def test_mistakes_are_named(batch, capsys, flags, cause):
    assert batch("-o", "out.csv", *flags) == 1
    assert cause in capsys.readouterr().err


DATE = {"type": "string", "format": "date"}
SLASHED = {"type": "string", "pattern": r"^\d{2}/\d{2}/\d{4}$"}


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("schema", "printed", "order", "wanted"),
    [
        (DATE, "25/12/2018", None, "2018-12-25"),
        (DATE, "03/04/2018", "MDY", "2018-03-04"),
        (DATE, "2018-03-04", "DMY", "2018-03-04"),
        ({"anyOf": [DATE, {"type": "null"}]}, "25 Dec 2018", None, "2018-12-25"),
        ({"anyOf": [DATE, {"type": "null"}]}, None, None, None),
        ({"type": "array", "items": {"$ref": "#/$defs/day"}}, ["25.12.2018"], None, ["2018-12-25"]),
        (
            object_of(format=DATE, const=DATE),
            {"const": "1 May 2020"},
            None,
            {"const": "2020-05-01"},
        ),
        ({"pattern": r"^\d{4}/\d{2}/\d{2}$"}, "25-12-2018", None, "2018/12/25"),
        (SLASHED, "2018-12-25", "MDY", "12/25/2018"),
        (SLASHED, "03/04/2018", None, "03/04/2018"),
        ({"format": "date-time"}, "25/12/2018 8:13 PM", None, "2018-12-25T20:13:00"),
        ({"format": "time"}, "8:13 PM", None, "20:13:00"),
        ({"format": "time"}, "20:13:00-05:00", None, "20:13:00-05:00"),
        ({"pattern": r"^\d{2}-\d{2}-\d{2}$"}, "20-12-18", None, "20-12-18"),
    ],
)
def test_a_schemas_dates_are_converted(schema, printed, order, wanted):
    dates = SchemaDates(object_of(d=schema) | {"$defs": {"day": DATE}}, order)
    assert dates.normalised({"d": printed}) == ({"d": wanted}, {})


@pytest.mark.parametrize(
    ("schema", "printed", "flag"),
    [
        (DATE, "03/04/2018", "may be 2018-03-04 or 2018-04-03; give --date-order"),
        (DATE, "", "not found"),
        (SLASHED, "2018-12-25", "the pattern may have the day or month first; give --date-order"),
        ({"format": "date-time"}, "25/12/2018", "has no time of day"),
        ({"format": "date-time"}, "25/12/2018 9:00-12:00", "a range of times"),
        ({"format": "time"}, "9:00 - 12:00", "a range of times"),
    ],
)
def test_a_schemas_unclear_date_stays_as_printed(schema, printed, flag):
    dates = SchemaDates(object_of(days={"type": "array", "items": schema}))
    assert dates.normalised({"days": [printed]}) == ({"days": [printed]}, {"days.0": flag})


def test_the_model_may_copy_a_date_that_a_schema_gives_a_format(batch, script):
    Path("s.json").write_text(json.dumps(object_of(date=DATE)))
    script.say('{"date": "25/12/2018"}', '{"date": "25/12/2018"}', '{"date": "25/12/2018"}')
    flags = "-p", "Read it.", "--schema", "s.json"
    assert batch("-o", "out.csv", *flags) == 0
    script.assert_shown("Read it.\nGive each date exactly as it is printed.", pictures=3)
    assert '"0.tiff","2018-12-25","",""' in Path("out.csv").read_text()
    script.say('{"date": "03/04/2018"}')
    assert batch("-o", "out.jsonl", *flags, "--date-order", "DMY", "--limit", "1") == 0
    assert json.loads(Path("out.jsonl").read_text())["answer"] == {"date": "2018-04-03"}
