"""What `glisk convert` replaces, what it leaves, and which pages it reads again."""

import os
import re
import shutil
import sqlite3
import stat
from pathlib import Path

import pytest
from support import converting
from support.converting import LOOPED
from support.media.visual import picture
from support.paths import TESTS
from support.script import Script

import glisk
from glisk import InputError
from glisk.cli import main
from glisk.tasks.documents.model import scans
from glisk.tasks.documents.store import PageStore

convert, no_model, script = converting.convert, converting.no_model, converting.script
FIGURE = Path("out_figures/page-1-figure-1.png")


def correct(name):
    path = Path(name)
    path.write_text(path.read_text().replace("Invoice 77", "Invoice 78"))
    return path.read_text()


def forget_records():
    """Leaves what the last release would have: outputs and their pages."""
    for record in Path().rglob(".glisk-outputs"):
        record.unlink()


def test_corrections_are_refused_at_once(convert, script, tiny, no_model, capsys):
    assert convert("in/a.pdf", "-o", "out.md") == 0
    corrected = correct("out.md")
    no_model()
    assert convert("in/a.pdf", "-o", "out.md") == 1
    assert "out.md was changed since Glisk wrote it" in capsys.readouterr().err
    with pytest.raises(InputError, match="was changed since"):
        glisk.convert("in/a.pdf", "out.md", model=tiny("smolvlm"))
    assert Path("out.md").read_text() == corrected


@pytest.mark.parametrize("flags", [["--overwrite"], []])
def test_replacing_an_output_costs_no_pages(convert, script, flags):
    assert convert("in/a.pdf", "-o", "out.md") == 0
    correct("out.md")
    if not flags:
        Path("out.md").unlink()
    assert convert("in/a.pdf", "-o", "out.md", *flags) == 0
    assert "Invoice 77" in Path("out.md").read_text() and len(script.asked) == 3


def test_a_file_of_the_users_is_refused_after_one_page(convert, script, capsys):
    Path("out.md").write_text("My notes")
    assert convert("in/a.pdf", "-o", "out.md") == 1
    assert "no record of it" in capsys.readouterr().err and len(script.asked) == 1
    assert Path("out.md").read_text() == "My notes" and not FIGURE.parent.exists()
    assert convert("in/a.pdf", "-o", "out.md", "--overwrite") == 0
    assert sorted(number for _, number in script.asked) == [1, 2, 3]


@pytest.mark.parametrize("name", ["out.html", "out.json", "out.doctags"])
def test_a_file_in_another_format_is_refused_at_once(convert, no_model, name):
    Path(name).write_text("{}")
    no_model()
    assert convert("in/a.pdf", "-o", name) == 1 and Path(name).read_text() == "{}"


@pytest.mark.parametrize("suffix", ["md", "html", "json", "txt", "doctags"])
def test_a_file_equal_to_the_result_counts_as_glisks(convert, script, suffix):
    path = Path(f"out.{suffix}")
    assert convert("in/a.pdf", "-o", path.name) == 0
    result = path.read_text()
    forget_records()
    path.write_text(f"{result}A remark")
    assert convert("in/a.pdf", "-o", path.name) == 1
    path.write_text(result)
    assert convert("in/a.pdf", "-o", path.name) == 0
    assert convert("in/a.pdf", "-o", path.name, "--pages", "2") == 0
    assert "Part 1" not in path.read_text() and len(script.asked) == 3


def test_an_edit_during_the_run_survives_and_so_do_the_pages(convert, script):
    assert convert("in/a.pdf", "-o", "out.md", "--pages", "1") == 0
    script.meanwhile = lambda page: correct("out.md")
    assert convert("in/a.pdf", "-o", "out.md") == 1
    assert "Invoice 78" in Path("out.md").read_text()
    assert convert("in/a.pdf", "-o", "out.md", "--overwrite") == 0 and len(script.asked) == 3


@pytest.mark.parametrize("has_record", [True, False])
def test_in_a_folder_a_changed_file_is_left_and_the_rest_goes_on(
    convert, script, capsys, has_record
):
    assert convert("in/a.pdf", "-o", "out/") == 0
    corrected = correct("out/a.md")
    if not has_record:
        forget_records()
    assert convert("in", "-o", "out/") == 3
    assert "out/a.md" in capsys.readouterr().err and Path("out/a.md").read_text() == corrected
    assert Path("out/deep/b c.md").read_text().count("## Part") == 2


def test_pages_that_were_begun_for_a_refused_file_go_to_no_other(convert, script, tiny):
    Path("out/deep").mkdir(parents=True)
    Path("out/deep/b c.md").write_text("Mine")
    picture(50, 50).save("in/z.png")
    result = glisk.convert("in", "out", model=tiny("smolvlm"), max_num_seqs=2)
    assert result.kept == [Path("out/deep/b c.md")] and "no record" in result.problems[0]
    assert result.files == [Path("out/a.md"), Path("out/z.md")]
    assert "Part 1" in Path("out/z.md").read_text()


def test_a_changed_figure_is_left(convert, script, capsys):
    assert convert("in/a.pdf", "-o", "out.md") == 0
    original = FIGURE.read_bytes()
    picture(9, 9).save(FIGURE)
    retouched = FIGURE.read_bytes()
    assert convert("in/a.pdf", "-o", "out.md") == 3
    assert f"{FIGURE} was changed" in capsys.readouterr().err and FIGURE.read_bytes() == retouched
    assert convert(str(FIGURE), "-o", "out.md", "--overwrite") == 1
    assert "is an input" in capsys.readouterr().err
    assert convert("in/a.pdf", "-o", "out.md", "--overwrite") == 0
    assert FIGURE.read_bytes() == original


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_text_never_replaces_a_document(convert, no_model, capsys, flags):
    before = Path("in/a.pdf").read_bytes()
    no_model()
    assert convert("--to", "markdown", "-o", "in/a.pdf", "in/deep/b c.tiff", *flags) == 1
    assert "text never replaces" in capsys.readouterr().err
    Path("out").mkdir()
    Path("out/a.md").hardlink_to("in/a.pdf")
    assert convert("in", "-o", "out", *flags) == 1
    assert "is an input" in capsys.readouterr().err and Path("in/a.pdf").read_bytes() == before


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(("output", "file"), [("out/", "out/a.md"), ("out.md", "out.md")])
def test_a_damaged_input_leaves_its_result(
    convert, script, capsys, output, file, has_record, flags
):
    assert convert("in", "-o", output) == 0
    whole = Path(file).read_text()
    if not has_record:
        forget_records()
    os.truncate("in/a.pdf", 60)
    page = picture(20, 20)
    page.save("in/more.tiff", save_all=True, append_images=[page] * 4)  # These make up for nothing.
    status = convert("in", "-o", output, *flags)
    assert status == (3 if has_record or flags or output == "out/" else 1)
    assert Path(file).read_text() == whole and file in capsys.readouterr().err


def test_a_failed_page_replaces_only_a_result_that_lacks_it(convert, script):
    assert convert("in/a.pdf", "-o", "out.md", "--pages", "2") == 0
    script.answers[1] = LOOPED
    assert convert("in/a.pdf", "-o", "out.md") == 3
    better = Path("out.md").read_text()
    assert "page 1 is incomplete" in better and "Part 3" in better
    figure = Path("out_figures/page-3-figure-1.png").read_bytes()
    pages = [picture(100, 140, seed) for seed in range(5, 8)]
    pages[0].save("in/a.pdf", save_all=True, append_images=pages[1:], resolution=200)
    script.answers = {1: "<text>Mended</text>", 2: LOOPED}
    assert convert("in/a.pdf", "-o", "out.md") == 3
    assert Path("out.md").read_text() == better
    assert Path("out_figures/page-3-figure-1.png").read_bytes() == figure


@pytest.mark.parametrize(("output", "status"), [("out.md", 1), ("./", 3)])
def test_two_conversions_do_not_mix(convert, script, capsys, output, status):
    shutil.copy("in/a.pdf", "out.pdf")
    statuses = []

    def second(page):
        script.meanwhile = lambda page: None
        statuses.append(convert("out.pdf", "-o", output, "--pages", "3"))

    script.meanwhile = second
    assert convert("out.pdf", "-o", output) == 0
    assert statuses == [status] and "another command is writing" in capsys.readouterr().err
    assert Path("out.md").read_text().count("## Part") == 3


def test_files_that_are_moved_away_cost_only_their_own_pages(convert, script):
    picture(50, 50).save("in/z.png")

    def move(page):
        if (page.name, page.number) == ("in/a.pdf", 2):
            Path("in/a.pdf").unlink()
            Path("in/deep/b c.tiff").unlink()

    script.meanwhile = move
    assert convert("in", "-o", "out.md", "--max-num-seqs", "1") == 3
    text = Path("out.md").read_text()
    assert "Part 2" in text and text.count("Part 1") == 2
    for place in ("in/a.pdf, page 2", "in/deep/b c.tiff, page 1"):
        assert f"[{place} is incomplete: cannot read the file" in text


@pytest.mark.parametrize("flag", ["--overwrite", "--reread"])
def test_other_documents_keep_their_pages(convert, script, flag):
    assert convert("in", "-o", "out/") == 0
    assert convert("in/a.pdf", "-o", "out/", flag) == 0
    script.asked.clear()
    assert convert("in", "-o", "out/") == 0 and not script.asked


def test_a_full_disk_gets_no_advice_that_loses_pages(convert, script, monkeypatch, capsys):
    def put(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(PageStore, "put", put)
    assert convert("in/a.pdf", "-o", "out.md") == 1
    expected = "glisk: cannot write .out.glisk-pages: database or disk is full\n"
    assert capsys.readouterr().err.endswith(expected)


def test_an_output_that_gets_another_name_leaves_nothing_stale(convert, script, caplog):
    def names():
        return sorted(path.name for path in Path("out").glob("x*"))

    Path("x").mkdir()
    picture(50, 50).save("x/x.png")
    assert convert("x", "-o", "out/") == 0
    picture(50, 50, 1).save("x/x.jpg")
    assert convert("x", "-o", "out/") == 0
    assert names() == ["x.jpg.md", "x.jpg_figures", "x.png.md", "x.png_figures"]
    corrected = correct("out/x.png.md")
    Path("x/x.jpg").unlink()
    assert convert("x", "-o", "out/") == 0
    assert Path("out/x.png.md").read_text() == corrected
    assert "out/x.png.md is no longer updated" in caplog.text


def test_an_edited_template_or_another_setting_reads_the_pages_again(convert, script):
    for text, flags, count in [
        ("{{ 1 }}", [], 1),
        ("{{ 1 }}", ["--max-num-seqs", "2"], 1),
        ("{{ 2 }}", [], 2),
        ("{{ 2 }}", ["--max-model-len", "200"], 3),
    ]:
        Path("t.jinja").write_text(text)
        words = ["in/a.pdf", "--pages", "1", "-o", "out.md", "--chat-template", "t.jinja"]
        assert convert(*words, *flags) == 0 and len(script.asked) == count


def test_what_the_release_converted_is_not_read_again(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "released/a193a53", tmp_path / "old"))
    for name in ("model", "pictures"):
        Path(name).symlink_to(TESTS / "released" / name)
    os.utime("t.jinja", (1, 1))
    model = Script(monkeypatch)
    before = {path: path.read_text() for path in Path("converted").glob("*.md")}
    command = ["convert", "pictures", "-m", "model", "--max-image-tokens", "64"]
    command += ["--mm-processor-kwargs", '{"min_pixels": 1024}', "-o"]
    templated = [*command, "converted/templated.md", "--chat-template", "t.jinja"]
    store = Path("converted/.templated.glisk-pages")
    released = shutil.copy2(store, "released")
    assert [main([*command, "converted/"]), main(templated)] * 2 == [0] * 4
    assert not model.prompts and len(before) == 3
    assert all(path.read_text() == text for path, text in before.items())
    assert stat.S_IMODE(store.stat().st_mode) == 0o600
    shutil.copy2(released, store)
    Path("t.jinja").write_text(f"Edited. {Path('t.jinja').read_text()}")
    monkeypatch.setattr(scans, "SURE", 0)  # Random weights are sure of nothing.
    monkeypatch.setattr(scans, "LEGIBLE", 0)
    assert main(templated) == 0 and len(model.prompts) == 2


def test_only_its_owner_reads_what_is_kept(convert, script):
    modes = {}

    def look(page):
        hidden = [path for path in Path().glob(".*") if path.suffix != ".lock"]
        modes.update({path.name: stat.S_IMODE(path.stat().st_mode) for path in hidden})

    script.meanwhile = look
    Path(".out.md.partial").write_text("A killed run's")
    assert convert("in/a.pdf", "-o", "out.md") == 0
    assert modes == {".out.glisk-pages": 0o600, ".out.md.partial": 0o600}
    assert sorted(path.name for path in Path().rglob(".*")) == [
        ".glisk-outputs",
        ".out.glisk-pages",
    ]
    Path("plain").touch()
    assert Path("out.md").stat().st_mode == FIGURE.stat().st_mode == Path("plain").stat().st_mode


def test_a_descriptor_as_the_output_keeps_nothing(convert, script):
    with Path("log").open("w") as log:
        assert convert("in/a.pdf", "-o", f"/dev/fd/{log.fileno()}") == 0
    assert "## Part 3" in Path("log").read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["in", "log"]


def test_stdin_is_read_only_when_it_is_named(convert, script, monkeypatch, caplog):
    with Path("in/a.pdf").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert convert("in/deep") == 0
        assert "piped input is not read" in caplog.text and stdin.tell() == 0
        script.answers[1] = LOOPED
        assert convert("-", "-o", "out/") == 3
    text = Path("out/stdin.md").read_text()
    assert "[stdin, page 1 is incomplete" in text and "Part 3" in text


def test_a_mark_names_a_file_without_the_folders_above_it(convert, script):
    script.answers[1] = LOOPED
    assert convert(str(Path("in").absolute()), "in/a.pdf", "-o", "out.md") == 3
    marks = re.findall(r"\[(.*), page 1 is incomplete", Path("out.md").read_text())
    assert marks == ["a.pdf", "deep/b c.tiff", "in/a.pdf"]


def test_the_chat_template_is_an_input(convert, no_model, capsys):
    Path("template.md").write_text("{{ messages }}")
    assert convert("in", "-o", "template.md", "--chat-template", "template.md", "--overwrite") == 1
    assert "the output template.md is an input" in capsys.readouterr().err
