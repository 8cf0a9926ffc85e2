"""`convert` on PDFs whose text layer is all that it needs."""

import json
import re
from pathlib import Path

import lxml.html
import pypdf
import pypdfium2
import pytest
from docling_core.types.doc import DoclingDocument
from markdown_it import MarkdownIt
from PIL import Image
from support import converting
from support.media import pdfs
from support.media.pdfs import PROSE, Picture, lines, link, pdf, table, text
from support.media.visual import picture

import glisk
from glisk import InputError
from glisk.cli import main

no_model = converting.no_model
SENTENCE = " ".join(PROSE)
HEADER = ("Tool", "Shelf", "Count")
ADDRESS = "https://example.org/rules"


@pytest.fixture
def read(tmp_path, monkeypatch, no_model):
    """Returns a function that converts a PDF of these pages, which must need no model."""
    monkeypatch.chdir(tmp_path)
    no_model()

    def run(*pages, keys="", **options):
        Path("a.pdf").write_bytes(pdf(*pages, keys=keys))
        result = glisk.convert("a.pdf", **options)
        assert not result.problems
        return result.text and result.text.removesuffix("\n")

    return run


def handbook():
    first = [
        text(72, 72, "1  The garden", 18, "bold"),
        lines(72, 100, PROSE),
        text(72, 170, "1.1  Opening hours", 13, "bold"),
        text(72, 190, "The full rules are in the"),
        text(190, 190, "guide."),
        link(189, 190, 28, ADDRESS),
        Picture(picture(60, 40), 100, 230, 300),
        text(72, 460, "Figure 1: The shed."),
        text(72, 600, "2  Tools", 18, "bold"),
        table(650, [HEADER, ("Spade", "In | Out", "4"), ("Rake", "South", "6")]),
    ]
    return first, [table(72, [HEADER, ("Hose", "East", "3")]), lines(72, 150, PROSE)]


def test_a_document_has_levels_links_figures_and_one_table(read):
    read(*handbook(), output="a.md")
    assert Path("a.md").read_text() == (
        f"## 1 The garden\n\n{SENTENCE}\n\n### 1.1 Opening hours\n\n"
        f"The full rules are in the [guide]({ADDRESS}).\n\n"
        "![Image](a_figures/page-1-figure-1.png)\n\nFigure 1: The shed.\n\n## 2 Tools\n\n"
        "| Tool | Shelf | Count |\n| --- | --- | --- |\n| Spade | In \\| Out | 4 |\n"
        f"| Rake | South | 6 |\n| Hose | East | 3 |\n\n{SENTENCE}\n"
    )
    with Image.open("a_figures/page-1-figure-1.png") as figure:
        assert figure.size == pytest.approx((833, 556), abs=20)
    assert not list(Path().glob("*glisk-pages"))


@pytest.mark.parametrize("to", ["html", "json", "text", "doctags"])
def test_every_format_has_all_of_it(read, to):
    result = read(*handbook(), to=to)
    assert all(part in result for part in (SENTENCE, "Opening hours", "guide", "Hose", "The shed"))
    assert result.count("Shelf") == (2 if to == "json" else 1)  # JSON has a table's grid too.
    assert (ADDRESS in result) == (to in ("html", "json"))
    if to == "json":
        document = DoclingDocument.model_validate_json(result)
        assert [each.data.num_rows for each in document.tables] == [4]
        assert f"[guide]({ADDRESS})" in document.export_to_markdown()


def test_the_command_counts_the_ways(read, capsys):
    read(*handbook(), [])
    assert main(["convert", "a.pdf", "--pages", "2-"]) == 0
    out, err = capsys.readouterr()
    assert "Hose" in out and "Rake" not in out
    assert "2 pages, 0 incomplete; 2 from the text layer, 0 by the model, 0 by both" in err


def test_words_and_paragraphs_are_joined_over_lines_and_pages(read):
    rows = ["A well-kept shed holds all the tools that the gar-", "dener needs, and it is well-"]
    first = [lines(72, 690, [*rows, "kept by the people who come to the village li-"])]
    assert read(first, [text(72, 72, "brary on Fridays.")]) == (
        "A well-kept shed holds all the tools that the gardener needs, and it is well-kept by the "
        "people who come to the village library on Fridays."
    )


def test_columns_are_read_in_turn(read):
    left = [f"the left column has its line {n} and so" for n in range(12)]
    right = [f"the right column has its line {n} and so" for n in range(12)]
    assert read([lines(72, 100, left), lines(320, 100, right)]) == " ".join(left + right)


def running(number, header):
    title = text(72, 40, "Annual report", 9) + text(450, 40, header, 9)
    body = lines(72, 100, PROSE) + lines(72, 160, PROSE)
    return [title, body, text(300, 760, str(number), 9)]


def test_furniture_leaves_the_text(read):
    pages = [running(1, "Invoice 4471"), running(2, "Invoice 4471"), running(3, "Invoice 4472")]
    for to in ("markdown", "html"):
        result = read(*pages, to=to)
        assert re.findall("<!-- (.*?) -->", result)[-3:] == ["Annual report", "Invoice 4472", "3"]
        assert not re.search("Annual|Invoice", re.sub("<!--.*?-->", "", result))
    texts = json.loads(read(*pages, to="json"))["texts"]
    assert {each["text"] for each in texts if each["content_layer"] == "body"} == {SENTENCE}
    kept = [line for line in read(*pages, to="text").split("\n\n") if line != SENTENCE]
    assert kept == ["Invoice 4471", "Invoice 4472"]


def test_a_tables_rows_at_a_pages_edge_are_no_furniture(read):
    rows = [(f"Spade {'I' * at}", "North", str(at)) for at in range(1, 7)]
    page = [lines(72, 300, PROSE * 2), table(620, [HEADER, *rows])]
    result = read(page, *[[table(30, [HEADER, *rows]), lines(72, 300, PROSE)]] * 2)
    assert "<!--" not in result and result.count("| Spade IIIIII | North | 6 |") == 3


def test_a_heading_may_share_its_paragraphs_line(read):
    run_in = text(72, 180, "Spades", font="bold") + text(121, 180, "They hang by the door.")
    page = [text(72, 72, "1  Tools", 11, "bold"), lines(72, 100, PROSE), run_in]
    assert read(page) == f"## 1 Tools\n\n{SENTENCE}\n\n### Spades\n\nThey hang by the door."


def test_lists_keep_their_numbers_and_code_its_indentation(read):
    items = lines(
        72, 160, ["47. Rent is due.", "48. The term is a year.", "(a) It may be renewed."]
    )
    code = ["def dig(bed):", "    return bed  # <b>", "", "dig(2)"]
    listing = "".join(
        text(60, 240 + 12 * at, str(at + 1), 10) + text(80, 240 + 12 * at, row, 10, "mono")
        for at, row in enumerate(code)
    )
    assert read([lines(72, 100, PROSE), items, listing]).split("\n\n", 1)[1] == (
        "47. Rent is due.\n48. The term is a year.\n- (a) It may be renewed.\n\n"
        + "\n".join(["```", *code, "```"])
    )


def test_a_footnotes_mark_joins_no_number(read):
    assert read([text(72, 100, "It cost 750"), text(122.2, 96, "1", 7)]) == "It cost 750¹"


def test_a_table_without_rules_has_its_header_and_spans(read):
    header = text(280, 100, "Weight") + table(
        104, [("Tool", "least", "usual", "most")], 72, 100, False
    )
    rows = table(124, [("Spade", "1.5", "2", "3"), ("Rake", "0.5", "1", "2")], 72, 100, False)
    assert read([header, rows, lines(72, 300, PROSE)]).startswith(
        "| Tool | Weight least | Weight usual | Weight most |\n| --- | --- | --- | --- |\n"
        "| Spade | 1.5 | 2 | 3 |\n| Rake | 0.5 | 1 | 2 |\n"
    )


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_turned_page_is_set_upright(read, rotation):
    assert read(*handbook(), keys=f"/Rotate {rotation}") == read(*handbook())


def test_what_cannot_be_seen_is_left_out(read):
    blacked_out = text(72, 200, "Secret") + "68 586 60 18 re f\n"
    hidden = f"q 1 g {text(72, 230, 'White')} Q q 3 Tr {text(72, 260, 'Unseen')} Q\n"
    assert read([lines(72, 100, PROSE), blacked_out, hidden]) == SENTENCE


def test_a_filled_field_is_text(read):
    assert (
        read([text(72, 100, "Name:"), pdfs.field(110, 100, "Garden Club")]) == "Name: Garden Club"
    )


def test_the_layers_text_stays_text(read):
    rows = ["# <img src=x onerror=alert(1)>", "[a](javascript:alert(1)) *b* $d$ &amp;", "Go"]
    marks = [text(72, 100 + 40 * at, row) for at, row in enumerate(rows)]
    page = [*marks, link(70, 180, 20, "javascript:alert")]
    viewer = MarkdownIt()
    viewer.validateLink = lambda _: True
    for html in (viewer.render(read(page)), read(page, to="html")):
        body = lxml.html.document_fromstring(html).body
        assert [(each.tag, each.text_content()) for each in body.iterdescendants()] == [
            ("p", row) for row in rows
        ]


def test_only_forbids_the_model_and_says_what_it_left(read, capsys):
    scanned = Picture(pdfs.sign("Closed for the winter"), 0, 0, 612)
    Path("a.pdf").write_bytes(pdf([lines(72, 100, PROSE)], [scanned]))
    assert main(["convert", "a.pdf", "--text-layer", "only"]) == 3
    out = capsys.readouterr().out
    assert SENTENCE in out and "[a.pdf, page 2 is incomplete: it has no text layer" in out


def test_a_password_can_be_given(read, monkeypatch, capsys):
    read([lines(72, 100, PROSE)])
    pypdfium2.PdfDocument("a.pdf").save("indexed.pdf")
    locked = pypdf.PdfWriter(clone_from="indexed.pdf")
    locked.encrypt("rake")
    locked.write("locked.pdf")
    for password, cause in [(None, "needs a password"), ("hoe", "has another password")]:
        with pytest.raises(InputError, match=cause):
            glisk.convert("locked.pdf", password=password)
    assert main(["convert", "locked.pdf", "--password", "rake"]) == 0
    monkeypatch.setenv("GLISK_PDF_PASSWORD", "rake")
    assert main(["convert", "locked.pdf"]) == 0
    assert capsys.readouterr().out == f"{SENTENCE}\n" * 2


@pytest.mark.parametrize(
    "head", [b"PK\x03\x04" + bytes(26) + b"[Content_Types].xml", b"\xd0\xcf\x11\xe0", rb"{\rtf1"]
)
def test_an_office_file_is_told_how_to_become_a_pdf(read, capsys, head):
    Path("a.doc").write_bytes(head)
    assert main(["convert", "a.doc"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Office file" in line and "--convert-to pdf" in line


def test_a_pdf_by_any_name_and_after_junk_is_laid_out(read):
    expected = read(*handbook())
    Path("download").write_bytes(b"HTTP/1.1 200 OK\r\n\r\n" + Path("a.pdf").read_bytes())
    assert glisk.convert("download").text == f"{expected}\n"
