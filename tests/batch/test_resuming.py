"""Resuming keeps every finished row, whatever has saved the file since."""

import csv
import io

import pytest

from glisk import InputError
from glisk.batch.output import open_output
from glisk.batch.resuming import ResumePlanner
from glisk.batch.tables import CsvFormat, JsonlFormat
from glisk.batch.task import BatchEntry, BatchTask

ROWS = [
    {"id": "007", "file": "-a.png", "answer": 'one, "two"\nthree; crème'},
    {"id": "true", "file": "b, café.jpg", "answer": "27 monitor"},
    {"id": "1.50", "file": "c.png", "answer": "", "error": "déjà vu"},
    {"id": "x", "file": "d.png", "answer": "发票"},
]


def table_for(path):
    return CsvFormat(["id", "file"], []) if path.suffix == ".csv" else JsonlFormat()


def run(path, rows=ROWS):
    """Returns the files whose rows had to be made."""
    with open_output(path, table_for(path), {}, overwrite=False) as output:
        entries = (BatchEntry(row, None, [BatchTask(row, {})]) for row in rows)
        missing = [
            task.labels for plan in ResumePlanner(output).plans(entries) for task, _ in plan.tasks
        ]
        for row in missing:
            output.append(row)
    return [row["file"] for row in missing]


def cells_of(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.reader(file, delimiter=delimiter) if any(row)]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_file_cut_anywhere_is_completed(tmp_path, name):
    path = tmp_path / name
    run(path)
    whole = path.read_bytes()
    for cut in range(len(whole)):
        path.write_bytes(whole[:cut])
        run(path, [*ROWS, ROWS[0]])
        assert path.read_bytes() == whole + table_for(path).line(ROWS[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("line_end", ["\r\n", "\n", "\r"])
@pytest.mark.parametrize("ends_last_line", [True, False])
def test_a_csv_that_a_spreadsheet_saved(tmp_path, encoding, delimiter, line_end, ends_last_line):
    path, text = tmp_path / "out.csv", io.StringIO()
    run(path, ROWS[:3])
    header, first, second, third = cells_of(path)
    first[:2], second[0], third[0] = ("7", "-a.png"), "TRUE", "1,5"
    edited = [["checked", *header], ["ok", *third], [""] * 5, ["=1+1", *first], ["", *second]]
    csv.writer(text, delimiter=delimiter, lineterminator=line_end).writerows(edited)
    saved = text.getvalue() if ends_last_line else text.getvalue().removesuffix(line_end)
    path.write_bytes(saved.encode(encoding))
    assert run(path) == ["d.png"] and run(path) == []
    expected = [row for row in edited if any(row)] + [["", "x", "d.png", "发票", ""]]
    assert cells_of(path, delimiter) == expected
    if not encoding.startswith("utf-8"):
        assert (tmp_path / "out.csv.bak").read_bytes() == saved.encode(encoding)


@pytest.mark.parametrize(
    ("old", "new", "row"),
    [
        ("27 monitor", '27" monitor', 2),
        ('three; crème",""\r\n', "", 1),
        ('"发票"', '"27" 发票"', 4),
        ('"c.png",', '"c.png","more",', 3),
    ],
)
def test_a_damaged_row_is_named_and_nothing_is_erased(tmp_path, old, new, row):
    path = tmp_path / "out.csv"
    run(path)
    damaged = path.read_bytes().replace(old.encode(), new.encode())
    path.write_bytes(damaged)
    with pytest.raises(InputError, match=f"row {row} is damaged"):
        run(path)
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("first", ["1", '"1"'])
def test_an_open_quote_does_not_swallow_rows_without_quotes(tmp_path, first):
    path = tmp_path / "out.csv"
    run(path)
    path.write_text(f'id,file,answer,error\n{first},"a.png,x,\n2,b.png,y,\n3,c.png,z,\n')
    with pytest.raises(InputError, match="row 1 is damaged"):
        run(path)


def test_json_lines_that_an_editor_saved(tmp_path):
    path = tmp_path / "out.jsonl"
    run(path, ROWS[:3])
    edited = path.read_bytes().replace(b"\n", b"\r\n\r\n").replace(b"27", b"28").rstrip()
    path.write_bytes(b"\xef\xbb\xbf" + edited)
    assert run(path) == ["d.png"] and run(path) == []
    assert edited in path.read_bytes()


def test_a_code_page_that_shows_only_after_the_first_block(tmp_path, monkeypatch):
    monkeypatch.setattr("glisk.media.text.SAMPLE_BYTES", 10)
    path = tmp_path / "out.csv"
    run(path, ROWS[:3])
    path.write_bytes(path.read_bytes().decode().encode("cp1252"))
    assert run(path) == ["d.png"]
    assert cells_of(path)[1][2] == ROWS[0]["answer"]


def test_a_last_row_is_dropped_only_if_it_was_cut_off_and_never_in_silence(tmp_path, caplog):
    path = tmp_path / "out.jsonl"
    run(path)
    whole = path.read_bytes()
    edited = whole.rstrip().replace(b'"d.png"', b'"d.png" checked')
    path.write_bytes(edited)
    with pytest.raises(InputError, match="row 4 is damaged"):
        run(path)
    assert path.read_bytes() == edited
    path.write_bytes(whole[:-4])
    assert run(path) == ["d.png"] and "half-written" in caplog.text and "d.png" in caplog.text


def test_headings_that_were_capitalised_or_padded(tmp_path):
    path = tmp_path / "out.csv"
    run(path, ROWS[:3])
    path.write_bytes(path.read_bytes().replace(b'"file","answer"', b'"File"," ANSWER "', 1))
    assert run(path) == ["d.png"] and run(path) == []
    assert cells_of(path)[-1] == ["x", "d.png", "发票", ""]
