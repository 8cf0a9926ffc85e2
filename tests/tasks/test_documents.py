"""glisk convert. A scripted reader stands in for the model where its words matter."""

import json
import re
import sqlite3
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from docling_core.types.doc import DoclingDocument
from PIL import Image
from support import converting
from support.checkpoints.oracle import greedy
from support.converting import BOX, LOOPED
from support.engines import runtime_of
from support.media.visual import picture, text_pdf, user
from support.script import Script
from support.server.serving import until

import glisk
from glisk import InputError
from glisk.media import ink
from glisk.media.pages import PageRanges
from glisk.models.families.dots import as_markdown
from glisk.models.prompts import Markup
from glisk.tasks.documents.blocks import Kind
from glisk.tasks.documents.model import doctags, markdown, scans
from glisk.tasks.documents.model.answers import without_loop
from glisk.tasks.documents.store import PageStore
from glisk.tasks.documents.writers.markdown import markdown_of

convert, script = converting.convert, converting.script


def test_markdown_keeps_every_kind_of_element(convert, script):
    assert convert("in/a.pdf", "-o", "my notes.md") == 0
    text = Path("my notes.md").read_text()
    assert re.findall(r"## Part (\d)", text) == ["1", "2", "3"]
    for wanted in (
        "<!-- Invoice 77 -->",
        "Use &lt;script>x&lt;/script> if a&lt;b and b>c.",
        "- one\n- two",
        "```c\n#include <stdio.h>\n<title>x</title>\n```",
        "$$a<b$$",
        "A logo",
        "(my%20notes_figures/page-2-figure-1.png)",
    ):
        assert wanted in text
    assert "| Name | Size |\n| --- | --- |\n| a&lt;b | 4 |" in text
    with Image.open("my notes_figures/page-2-figure-1.png") as figure:
        assert figure.size == pytest.approx((40, 56), abs=2)


def test_html_is_one_page_in_which_text_stays_text(convert, script):
    Path("in/a.pdf").rename("<b>.pdf")
    assert convert("<b>.pdf", "-o", "out.html") == 0
    text = Path("out.html").read_text()
    assert (text.count("<body>"), text.count("<table>"), text.count("<img ")) == (1, 3, 3)
    assert "<script>" not in text and "<title>&lt;b&gt;</title>" in text


def test_json_is_one_document_with_the_pages_own_numbers(convert, script):
    assert convert("in/a.pdf", "-o", "out.json", "--pages", "3,1") == 0
    document = DoclingDocument.load_from_json("out.json")
    assert (document.name, list(document.pages)) == ("a", [1, 3])
    assert [table.prov[0].page_no for table in document.tables] == [1, 3]
    assert [picture.caption_text(document) for picture in document.pictures] == ["A logo"] * 2
    assert re.findall(r"Part (\d)", document.export_to_markdown()) == ["1", "3"]
    assert all(Path(picture.image.uri).exists() for picture in document.pictures)


def test_text_and_doctags_go_to_stdout(convert, script, capsys):
    assert convert("in/a.pdf", "--to", "text") == 0
    assert "Use <script>x</script> if a<b and b>c." in capsys.readouterr().out
    assert convert("in/a.pdf", "--to", "doctags") == 0
    text = capsys.readouterr().out
    assert (text.count("<doctag>"), text.count("<page_break>"), text.count("<otsl>")) == (1, 2, 3)


def test_a_folder_becomes_a_folder(convert, script, caplog):
    picture(50, 50).save("in/a.png")
    Path("in/notes.docx").write_text("PK")
    for _ in range(2):  # The outputs of the first run are no inputs of the second.
        assert convert("in", "-o", "in") == 0
        outputs = sorted(str(path) for path in Path("in").rglob("*.md"))
        assert outputs == ["in/a.pdf.md", "in/a.png.md", "in/deep/b c.md"]
    assert len(script.asked) == 6 and "Skipping in/notes.docx" in caplog.text


def test_scans_are_joined_as_people_number_them(convert, script):
    Path("scans").mkdir()
    for number in (10, 2, 1):
        picture(50, 50, number).save(f"scans/page{number}.png")
    assert convert("scans", "-o", "book.json", "--max-num-seqs", "1") == 0
    assert [name for name, _ in script.asked] == ["page1.png", "page2.png", "page10.png"]
    assert list(DoclingDocument.load_from_json("book.json").pages) == [1, 2, 3]


def test_only_new_pages_are_read_again(convert, script):
    assert convert("in/a.pdf", "-o", "out.md", "--pages", "2") == 0
    assert convert("in/a.pdf", "-o", "out.html") == 0
    assert sorted(number for _, number in script.asked) == [1, 2, 3]
    picture(90, 90).save("in/a.pdf")
    for flags in ([], ["--dtype", "float32"], ["--reread"]):
        script.asked.clear()
        assert convert("in/a.pdf", "-o", "out.md", *flags) == 0
        assert len(script.asked) == 1


@pytest.mark.parametrize("suffix", ["md", "html", "json", "txt", "doctags"])
def test_a_page_that_fails_in_parts_too_is_marked(convert, script, capsys, monkeypatch, suffix):
    monkeypatch.setattr(ink, "most_letters", lambda _: 1000)  # These pages have no real lettering.
    script.answers[1] = lambda question: "<text>Mended.</text>" if question.view.name else LOOPED
    script.answers[2] = LOOPED
    Path("in/broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    assert convert("in/a.pdf", "in/broken.pdf", "-o", f"out.{suffix}") == 3
    text = Path(f"out.{suffix}").read_text()
    wanted = ["Mended", "The start of it", "page 2 is incomplete", "Part 3", "broken.pdf is incom"]
    assert all(part in text for part in wanted) and "page 1 is incomplete" not in text
    assert "in/a.pdf, page 2: the model began" in capsys.readouterr().err
    script.asked.clear()
    del script.answers[2]
    assert convert("in/a.pdf", "-o", f"out.{suffix}") == 0
    assert script.asked == [("a.pdf", 2)]


def test_a_table_that_was_cut_between_halves_is_one_again(convert, script, monkeypatch):
    monkeypatch.setattr(ink, "most_letters", lambda _: 1000)
    rows = iter(["<ched>Part<ched>Age<nl><fcel>Filter<fcel>3<nl>", "<fcel>Pump<fcel>10<nl>"])
    script.answers[1] = lambda asked: f"<otsl>{next(rows)}</otsl>" if asked.view.name else LOOPED
    assert convert("in/a.pdf", "--pages", "1", "-o", "out.md") == 0
    assert "| Filter | 3 |\n| Pump | 10 |" in Path("out.md").read_text()


@pytest.mark.parametrize("to", ["markdown", "json"])
def test_memory_does_not_grow_with_the_pages(convert, script, monkeypatch, to):
    page = picture(8, 8)
    page.save("long.tiff", save_all=True, append_images=[page] * 119)
    used = []
    put = PageStore.put

    def measuring_put(*args):
        used.append(tracemalloc.get_traced_memory()[0])
        if len(used) == 20:
            tracemalloc.start()
        put(*args)

    monkeypatch.setattr(PageStore, "put", measuring_put)
    try:
        assert convert("long.tiff", "-o", "out/", "--to", to) == 0
    finally:
        tracemalloc.stop()
    assert min(used[-30:]) - min(used[40:70]) < 200_000  # A page's document is about 25 kB.


@pytest.mark.parametrize(
    ("family", "prompt"),
    [
        ("paddleocr_vl", "OCR:"),
        ("hunyuan_vl", "markdown"),
        ("dots_ocr", "bbox"),
        ("qwen3_vl", "Markdown"),
    ],
)
def test_each_family_is_asked_in_its_own_way(convert, load, monkeypatch, family, prompt):
    """Random weights never end an answer, so the page is cut off, and marked."""
    llm = load(family, max_image_tokens=64)
    monkeypatch.setattr(scans, "to_its_end", lambda asker, view, reading: reading)
    asked, markup, *_ = runtime_of(llm).input_processor.ocr_prompt
    assert prompt in asked and (markup is Markup.LINES) == (family == "paddleocr_vl")
    flags = "--pages", "2", "--max-tokens", "5"
    assert convert("in/a.pdf", "-o", "out.json", *flags, family=family) == 3
    reading = {"media_io_kwargs": {"image": {"pages": "2"}}}
    answer = llm.chat(user(Path("in/a.pdf"), asked), greedy(5), **reading)[0].outputs[0].text
    *texts, note = (item["text"] for item in json.loads(Path("out.json").read_text())["texts"])
    assert re.findall("[a-z]+", " ".join(texts)) == re.findall("[a-z]+", answer)
    assert "page 2 is incomplete" in note and "--max-tokens" in note


def test_dots_ocr_gives_the_text_of_its_elements(convert, monkeypatch):
    elements = [
        {"bbox": [0, 0, 9, 9], "category": "Title", "text": "# Tides"},
        {"bbox": [0, 9, 9, 19], "category": "Picture"},
        {"bbox": [0, 19, 9, 29], "category": "Formula", "text": "h = a + b"},
        {"bbox": [0, 29, 9, 39], "category": "Text", "text": 'They "turn" [twice].'},
    ]
    expected = '# Tides\n\n$$\nh = a + b\n$$\n\nThey "turn" [twice].'
    Script(monkeypatch).say(json.dumps(elements))
    monkeypatch.setattr(scans, "SURE", 0)  # Random weights are sure of nothing.
    monkeypatch.setattr(scans, "LEGIBLE", 0)
    assert convert("in/a.pdf", "--pages", "1", "-o", "out.md", family="dots_ocr") == 0
    assert expected.replace("\nh = a + b\n", "h = a + b") in Path("out.md").read_text()
    cut = as_markdown(json.dumps(elements)[:-9])
    assert cut.startswith("# Tides\n") and cut.endswith("[t")
    assert as_markdown("[1] No JSON at all") == "[1] No JSON at all"


def test_killed_and_resumed(convert):
    """Random weights never end an answer, so here one that is cut off counts as whole."""
    page = picture(60, 60)
    page.save("long.tiff", save_all=True, append_images=[picture(60, 60, i) for i in range(150)])
    code = (
        "import sys, glisk.cli as c; from glisk.tasks.documents.model import answers, scans;"
        "answers.PROBLEMS.clear(); scans.SURE = scans.LEGIBLE = 0; sys.exit(c.main())"
    )
    words = convert.words("long.tiff", "--max-tokens", "8", "--threads", "1")

    def stored():
        try:
            with sqlite3.connect("file:.out.glisk-pages?mode=ro", uri=True) as database:
                return database.execute("SELECT count(*) FROM transcripts").fetchone()[0]
        except sqlite3.Error:
            return 0

    with subprocess.Popen([sys.executable, "-c", code, *words, "-o", "out.md"]) as process:
        until(lambda: stored() > 0)
        process.kill()
    assert not Path("out.md").exists()
    subprocess.run([sys.executable, "-c", code, *words, "-o", "out.md"], check=True)
    whole = subprocess.check_output([sys.executable, "-c", code, *words, "--no-speculation"])
    assert Path("out.md").read_bytes() == whole and stored() == 152


def test_the_library(convert, script, tiny):
    result = glisk.convert(Path("in/a.pdf"), pages="2-", model=tiny("smolvlm"))
    assert re.findall(r"Part (\d)", result.text) == ["2", "3"] and not result.files
    result = glisk.convert(["in"], "out", to="html", model=tiny("smolvlm"))
    assert result.files == [Path("out/a.html"), Path("out/deep/b c.html")]
    assert (result.text, result.pages, result.problems) == (None, 5, [])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["none.pdf"], "none.pdf is no file"),
        (["in/a.pdf", "--pages", "2,9"], "no page 9; its last is 3"),
        (["in/a.pdf", "-o", "in/a.pdf", "--to", "text"], "is an input"),
        (["in/a.pdf", "-o", "out.docx"], "must end in .md"),
        (["in/a.pdf", "-o", "in/a.pdf/out.md"], "cannot write"),
        ([__file__], "no PDF or picture"),
    ],
)
def test_mistakes_are_named(convert, capsys, words, cause):
    assert convert(*words) == 1
    assert cause in capsys.readouterr().err


def test_a_missing_extra_and_a_blind_model_are_named(convert, capsys, monkeypatch):
    assert convert("in/a.pdf", family="llama") == 1
    assert "takes no images" in capsys.readouterr().err
    monkeypatch.setattr("glisk.tasks.documents.loading.find_spec", lambda _: None)
    assert convert("in/a.pdf") == 1
    assert "glisk[documents]" in capsys.readouterr().err


def test_a_newer_store_is_refused(convert, script, capsys):
    with sqlite3.connect(".out.glisk-pages") as database:
        database.execute("PRAGMA user_version = 3")
    assert convert("in/a.pdf", "-o", "out.md") == 1
    assert "a newer Glisk" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        (f"<text>{BOX}cut off her", "cut off her"),
        ("bare words\n\nand more", "bare words\n\nand more"),
        (f"<paragraph>{BOX}a</paragraph><references>b</references>", "a\n\nb"),
        ("<ordered_list><list_item>a</list_item><list_item>b", "1. a\n2. b"),
        (f"<code>{BOX}<_C_>if (a<b", "```c\nif (a<b\n```"),
        ("<otsl><ched>a<ched>b<nl><fcel>c<fcel>d", "|a|b|\n|---|---|\n|c|d|"),
        (
            "above<fcel>a<fcel>b<nl><fcel>c<fcel>d<nl>below",
            "above\n\n|a|b|\n|---|---|\n|c|d|\n\nbelow",
        ),
        ("<document_index><fcel>a<fcel>b<nl></document_index>", "|a|b|\n|---|---|"),
        ("<key_value_region><key_0>No.</key_0><value_1>7</value_1></key_value_region>", "No. 7"),
        ("<picture><loc_9><loc_9><loc_3><loc_9></picture>", "<!-- image -->"),
        ("", ""),
    ],
)
def test_no_text_is_lost_to_faulty_doctags(tags, wanted):
    text = markdown_of(doctags.parse(tags))
    assert re.sub("-{3,}", "---", re.sub(r" *\| *", "|", text)) == wanted


def test_a_models_markdown_gets_its_structure():
    *texts, piped, tagged, after = markdown.parse(
        "```markdown\n# T\n\n$$x_1$$\n\n- a\n  - b\n\n| h | i |\n|---|---|\n| 1 | 2 |\n\n"
        '<table><tr><td rowspan="2">p<td colspan=2>q<br>r<tr><td>s<td>t</table>after\n```'
    )
    assert [(block.kind, block.level, block.text) for block in [*texts, after]] == [
        (Kind.TITLE, 0, "T"),
        (Kind.FORMULA, 0, "x_1"),
        (Kind.LIST_ITEM, 0, "a"),
        (Kind.LIST_ITEM, 1, "b"),
        (Kind.PARAGRAPH, 0, "after"),
    ]
    grids = [[[cell.text for cell in row] for row in table.grid()] for table in (piped, tagged)]
    assert grids == [[["h", "i"], ["1", "2"]], [["p", "q r", "q r"], ["p", "s", "t"]]]


def test_otsl_cells_span_rows_and_columns():
    (table,) = doctags.parse("<otsl><ched>a<lcel><ched>b<nl><ucel><xcel><fcel>c<nl></otsl>")
    assert [[cell.text for cell in row] for row in table.grid()] == [list("aab"), list("aac")]


def test_a_loop_is_cut_to_one_turn():
    assert without_loop("Aaah. " + "so on, " * 99) == "Aaah. so on, "
    assert without_loop("no loop...") == "no loop..."


@pytest.mark.parametrize(
    ("text", "numbers"), [("2-3, 6", [2, 3, 6]), ("5-", [5, 6]), ("4-9,1,4-5", [1, 4, 5, 6])]
)
def test_page_ranges(text, numbers):
    assert PageRanges.parse(text).numbers(6) == numbers


@pytest.mark.parametrize("text", ["0", "3-2", "a", "", "1,,2", "-2", "1-2-3"])
def test_wrong_page_ranges(text):
    with pytest.raises(InputError, match="look like 2-5,9"):
        PageRanges.parse(text)


def test_chosen_pages_count_against_the_limit_and_leave_pictures_alone(convert, load):
    llm = load("smolvlm", media_limits={"pages": 2}, max_image_tokens=64)
    messages = user(Path("in/a.pdf"), picture(50, 50), "What?")
    with pytest.raises(InputError, match="3 pages are over"):
        llm.chat(messages, greedy(1))
    result = llm.chat(messages, greedy(1), media_io_kwargs={"image": {"pages": "2-"}})[0]
    alone = llm.chat(user(picture(50, 50), "What?"), greedy(1))[0]
    assert result.metrics.pieces == 3 * alone.metrics.pieces


def test_a_text_layer_is_a_draft_and_no_prediction(load, monkeypatch):
    llm, plain = load("smolvlm"), load("smolvlm", speculation=False)
    messages = user(text_pdf(["First page", "Second page"]), "Read it.")
    layers = []
    tokenize = runtime_of(llm)._tokenize_prediction
    monkeypatch.setattr(
        runtime_of(llm), "_tokenize_prediction", lambda text: layers.append(text) or tokenize(text)
    )
    for pages in (None, "2"):
        options = {"media_io_kwargs": {"image": {"pages": pages}}}
        ours, theirs = (each.chat(messages, greedy(8), **options)[0] for each in (llm, plain))
        assert ours.outputs == theirs.outputs and ours.metrics.rejected_prediction_tokens == 0
    assert layers == [" First page Second page", " Second page"]
