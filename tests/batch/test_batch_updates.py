"""A resumed batch reads what changed, retries what was not a file's fault, and loses nothing."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from support.media.visual import movie, picture

from glisk.batch import writer
from glisk.cli import main

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TABLES = pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])


@pytest.fixture
def batch(tiny, tmp_path, monkeypatch, script):
    """batch(output, *flags, says=[...]) runs on in/, and the model gives those answers in turn."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for seed, name in enumerate("abc"):
        picture(40, 40, seed).save(f"in/{name}.png")

    usual = "-m", str(tiny("qwen3_vl"))

    def run(output, *flags, says=(), source="in", model=usual):
        script.answers.clear()
        script.say(*says)
        script.prompts.clear()
        return main(["batch", source, "-o", output, "-p", "What?", *model, *flags])

    return run


def rows(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))


def column(name, field="answer"):
    return [str(row.get(field) or "") for row in rows(name)]


def edit(name, old, new):
    Path(name).write_bytes(Path(name).read_bytes().replace(old.encode(), new.encode(), 1))


def save_pages(count, seed=0):
    pages = [picture(40, 40, seed + page) for page in range(count)]
    pages[0].save("in/b.tiff", save_all=True, append_images=pages[1:])


@TABLES
def test_a_changed_file_is_read_again_in_its_place(batch, script, capsys, name):
    assert batch(name, says=["old"] * 3) == 0
    before = os.stat("in/b.png")  # noqa: PTH116
    picture(40, 40, 9).save("in/b.png")
    os.utime("in/b.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.move(shutil.copy("in/c.png", "copy.png"), "in/c.png")
    assert batch(name, says=["new"] * 3) == 0
    assert column(name) == ["old", "new", "old"]
    assert "3 rows (2 were there already), 0 new errors, 1 read again" in capsys.readouterr().err
    assert batch(name) == 0 and not script.prompts


@TABLES
def test_an_edited_row_stays_though_its_file_changes(batch, caplog, name):
    assert batch(name, says=["old"] * 3) == 0
    edit(name, "old", "corrected")
    for file in "ab":
        picture(40, 40, 9).save(f"in/{file}.png")
    assert batch(name, says=["new"] * 3) == 0
    assert column(name) == ["corrected", "new", "old"]
    assert caplog.messages == [
        "a.png has changed, but its row was edited and stays; delete it for a new one."
    ]


def test_a_spreadsheets_copy_is_no_edit_but_a_note_in_it_is(batch):
    assert batch("out.csv", says=["é"] * 3) == 0
    saved = "note;answer;file;error\n;é;a.png;\nchecked;é;b.png;\n;é;c.png;\n"
    Path("out.csv").write_bytes(saved.encode("utf-16"))
    Path("out.csv.bak").write_text("mine")
    for file in "ab":
        picture(40, 40, 9).save(f"in/{file}.png")
    assert batch("out.csv", says=["new"] * 3) == 0
    expected = saved.replace(";é;a.png;", '"";"new";"a.png";""')
    assert Path("out.csv").read_text("utf-8-sig") == expected
    assert Path("out.csv.bak").read_text() == "mine"
    assert Path("out.csv.2.bak").read_text("utf-16") == saved


def test_a_row_that_is_edited_during_the_run_stays(batch, monkeypatch):
    assert batch("out.csv", says=["old"] * 3) == 0
    picture(40, 40, 9).save("in/a.png")
    monkeypatch.setattr(writer.RowWriter, "finish", lambda _: edit("out.csv", "old", "mine"))
    assert batch("out.csv", says=["new"]) == 0
    assert column("out.csv") == ["mine", "old", "old"]


@TABLES
def test_rows_without_a_record_stay(batch, script, name):
    assert batch(name, says=["old"] * 3) == 0
    Path(f".{name}.glisk-rows").unlink()
    picture(40, 40, 9).save("in/b.png")
    assert batch(name) == 0 and not script.prompts and column(name) == ["old"] * 3


@TABLES
def test_only_an_error_that_was_not_the_files_fault_is_tried_again(batch, script, capsys, name):
    Path("list.csv").write_text("file\nlate.png\nin/a.png\nbroken.png\n")
    Path("broken.png").write_bytes(Path("in/a.png").read_bytes()[:60])
    assert batch(name, source="list.csv", says=["old"]) == 3
    shutil.copy("in/b.png", "late.png")
    assert batch(name, source="list.csv", says=["new"]) == 3
    assert column(name) == ["new", "old", ""] and "damaged" in column(name, "error")[2]
    assert "(2 were there already), 0 new errors, 1 earlier errors" in capsys.readouterr().err
    shutil.copy("in/b.png", "broken.png")
    assert batch(name, source="list.csv", says=["mended"]) == 0
    assert column(name) == ["new", "old", "mended"] and not any(column(name, "error"))


def test_a_limit_that_was_raised_lets_a_file_through(batch):
    assert batch("out.csv", "--media-limits.pixels", "9") == 1
    assert batch("out.csv") == 0 and column("out.csv") == ["Fine."] * 3


@TABLES
@pytest.mark.parametrize("flags", [[], ["--per-page"]])
def test_an_error_does_not_replace_an_answer(batch, caplog, name, flags):
    assert batch(name, *flags) == 0
    whole = Path(name).read_bytes()
    Path("in/b.png").write_bytes(b"cut")
    assert batch(name, *flags) == 3 and Path(name).read_bytes() == whole
    assert "b.png keeps its earlier answer, as it now fails" in caplog.text


def test_overwriting_with_nothing_but_errors_leaves_the_table(batch):
    assert batch("out.csv", says=["old"] * 3) == 0
    assert batch("out.csv", "--overwrite", "--media-limits.pixels", "9") == 1
    assert column("out.csv") == ["old"] * 3
    Path("in/a.png").write_bytes(b"cut")
    assert batch("out.csv", "--overwrite") == 3 and column("out.csv") == ["", "Fine.", "Fine."]


@TABLES
@pytest.mark.parametrize("pages", [1, 3])
def test_a_document_with_other_pages_has_other_rows(batch, name, pages):
    save_pages(2)
    assert batch(name, "--per-page", says=["old"] * 5) == 0
    save_pages(pages, seed=5)
    assert batch(name, "--per-page", says=["new"] * 3) == 0
    assert column(name) == ["old", "old", *["new"] * pages, "old"]


@TABLES
@pytest.mark.parametrize("is_edited", [False, True])
def test_no_second_of_a_growing_recording_has_two_rows(batch, name, is_edited):
    Path("a.mov").write_bytes(movie(64, 64, 14, 2).content)
    flags = "--every", "5"
    assert batch(name, *flags, source="a.mov", says=["old"] * 2) == 0
    if is_edited:
        Path(name).write_bytes(b"mine".join(Path(name).read_bytes().rsplit(b"old", 1)))
    Path("a.mov").write_bytes(movie(64, 64, 24, 2).content)
    for _ in range(2):
        assert batch(name, *flags, source="a.mov") == 0
        times = sorted((float(row["start"]), float(row["end"])) for row in rows(name))
        middle = [(5, 7), (7, 10)] if is_edited else [(5, 10)]
        assert times == [(0, 5), *middle, (10, 12)]
        assert ("mine" in column(name)) == is_edited and "old" not in column(name)


def test_a_pattern_from_another_folder_is_another_job(batch, monkeypatch, capsys):
    shutil.copytree("in", "other")
    monkeypatch.chdir("in")
    assert batch("../all.jsonl", source="*.png") == batch("../all.jsonl", source="*.png") == 0
    monkeypatch.chdir("../other")
    assert batch("../all.jsonl", source="*.png") == 1
    assert "made with another folder" in capsys.readouterr().err


def test_a_resumed_job_keeps_its_model(batch):
    assert batch("out.csv", "--limit", "1") == 0
    assert batch("out.csv", model=()) == 0 and len(rows("out.csv")) == 3


@pytest.mark.parametrize(
    ("source", "output"),
    [("in", "in/a.png"), ("in/*.png", "in/a.png"), ("list.csv", "link"), ("list.csv", "list.csv")],
)
def test_no_input_is_overwritten(batch, capsys, source, output):
    Path("list.csv").write_text("file\nin/a.png\n")
    Path("link").hardlink_to("in/a.png")
    before = Path(output).read_bytes()
    assert batch(output, "--overwrite", source=source) == 1
    assert "is an input" in capsys.readouterr().err and Path(output).read_bytes() == before


def test_another_programs_file_is_not_taken_for_the_job_record(batch):
    Path("out.csv.job.json").write_text("mine")
    assert batch("out.csv") == 1 and Path("out.csv.job.json").read_text() == "mine"


def embed(*flags, source="texts"):
    return main(["batch", source, "-o", "out.jsonl", "-m", EMBEDDER, *flags])


def test_texts_are_embedded_whole_and_under_one_encoding(batch, capsys):
    Path("texts").mkdir()
    Path("texts/a.txt").write_bytes("Čeněk".encode("cp1250"))
    flags = "--embed", "--per-page", "--encoding"
    assert embed(*flags, "cp1252") == 0 and "embedding" in rows("out.jsonl")[0]
    assert embed(*flags, "cp1250") == 1
    assert "made with another encoding" in capsys.readouterr().err


def test_a_batch_file_may_ask_for_embeddings(batch, load):
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"model": "x", "input": "Hi"}}
    Path("requests.jsonl").write_text(json.dumps(line))
    assert embed(source="requests.jsonl") == 0
    (vector,) = rows("out.jsonl")[0]["response"]["body"]["data"]
    assert vector["embedding"] == pytest.approx(load(EMBEDDER).embed("Hi")[0].outputs.embedding)


@TABLES
def test_a_lone_file_keeps_its_row_however_its_path_is_spelled(batch, name):
    assert batch(name, source="in/a.png", says=["once"]) == 0
    for spelling in ("./in/../in/a.png", str(Path("in/a.png").absolute())):
        assert batch(name, source=spelling, says=["again"]) == 0
    assert (column(name, "file"), column(name)) == (["in/a.png"], ["once"])


def test_an_output_that_is_a_folder_is_called_one(batch, capsys):
    assert batch("in") == 1
    assert "in is a folder" in capsys.readouterr().err


def test_overwrite_does_not_replace_media(batch):
    picture(40, 40).save("photo.png")
    before = Path("photo.png").read_bytes()
    assert batch("photo.png", "--overwrite", says=["a"] * 3) == 1
    assert Path("photo.png").read_bytes() == before
