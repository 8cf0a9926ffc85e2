"""What `convert` gives the model to read, and what it keeps of the answers."""

from pathlib import Path

import numpy as np
import pytest
from support import converting
from support.converting import LOOPED
from support.media import pdfs
from support.media.pdfs import PROSE, Picture, lines, pdf, table, text

from glisk.inputs.processor import InputProcessor
from glisk.media import ink
from glisk.media.boxes import Box
from glisk.models.prompts import DEFAULT_OCR_PROMPT, DOCTAGS
from glisk.tasks.documents.model.answers import Answer

convert, script = converting.convert, converting.script
SENTENCE = " ".join(PROSE)
WHOLE = "<loc_0><loc_0><loc_500><loc_500>"
ROWS = [("Tool", "Price", "Count"), ("Spade", "0.938", "4"), ("Rake", "0.857", "6")]
TABLE = "| Tool | Price | Count |\n| --- | --- | --- |\n| Spade | 0.938 | 4 |\n| Rake | 0.857 | 6 |"
PAGE = [text(72, 72, "Prices", 16, "bold"), lines(72, 100, PROSE), table(200, ROWS)]
LETTER = pdf([lines(72, 100 + 60 * at, PROSE) for at in range(8)])


@pytest.fixture
def read(convert, script, capsys):
    """Returns a function that converts a page, of which the model gives this answer."""

    def run(page, answer, *flags, status=0):
        name = "page.pdf" if isinstance(page, list) else "page.png"
        Path(name).write_bytes(pdf(page)) if isinstance(page, list) else page.save(name)
        script.answers[1] = answer
        assert convert(name, *flags) == status
        out, run.summary = capsys.readouterr()
        return out.removesuffix("\n")

    return run


def otsl(*rows):
    return f"<otsl>{''.join('<fcel>' + '<fcel>'.join(row) + '<nl>' for row in rows)}</otsl>"


@pytest.mark.parametrize(
    "written",
    [
        otsl(ROWS[0], ("Spade", "0.936", "4"), ("Rako", "0.857", "8")),
        otsl(ROWS[0], ROWS[2]),
        otsl(*(row[::2] for row in ROWS)),
        otsl(ROWS[0], ("Spade", "0.857", "4"), ("Rake", "0.938", "6")),
    ],
    ids=["misread", "a row lost", "a column lost", "swapped"],
)
def test_the_layers_characters_win(read, written):
    misread = SENTENCE.replace("library", "libary").replace("eight", "18")
    answer = f"<title>Prizes</title><text>{misread}</text><text>It has 99 beds.</text>"
    written = written.replace("<otsl>", "<otsl><loc_55><loc_122><loc_360><loc_168>")
    result = read(PAGE, answer + written, "--text-layer", "never")
    assert result.lstrip("#") == f" Prices\n\n{SENTENCE}\n\n{TABLE}"
    assert "0 from the text layer, 1 by the model" in read.summary


def test_lines_that_the_model_left_out_are_put_back(read, monkeypatch):
    monkeypatch.setattr(InputProcessor, "ocr_prompt", DEFAULT_OCR_PROMPT)
    answer = f"{PROSE[0]} {PROSE[2]}\n\n{TABLE}"
    assert read(PAGE, answer, "--text-layer", "never") == f"# Prices\n\n{SENTENCE}\n\n{TABLE}"


def test_a_page_that_loops_is_read_in_parts_and_then_from_its_layer(read, script):
    assert read(PAGE, LOOPED, "--text-layer", "never") == f"# Prices\n\n{SENTENCE}\n\n{TABLE}"
    assert len(script.asked) > 2 and "0 incomplete; 1 from the text layer" in read.summary


def test_halves_are_cut_between_columns_or_else_between_lines():
    columns = pdf([lines(x, 100, [PROSE[0][:40]] * 20) for x in (72, 320)])
    left, _ = ink.halves(grey := ink.surveyed(pdfs.scan(columns), 1650))
    assert 270 < left.right * 612 / grey.shape[1] < 320 and left.bottom == len(grey)
    upper, _ = ink.halves(grey := ink.surveyed(pdfs.scan(LETTER), 1650))
    assert upper.right == grey.shape[1] and not ink.has_ink(grey[int(upper.bottom)])


FRACTION = [
    lines(72, 100, PROSE),
    text(250, 180, "a = ", font="symbol") + text(280, 172, "12") + text(283, 188, "7"),
    text(520, 180, "(3)"),
    lines(72, 220, PROSE),
]


@pytest.mark.parametrize("top", ["12", "13"])
def test_a_formula_is_the_models_only_if_its_digits_are_the_pages(read, top):
    def answer(question):
        assert question.prompt == DOCTAGS.formula and question.view.image.height < 150
        return rf"<formula>\alpha = \frac {{{top}}} {{7}}</formula>"

    _, formula, _ = read(FRACTION, answer).split("\n\n")
    latex = r"$$\alpha = \frac {12} {7} \qquad (3)$$"
    assert formula == (latex if top == "12" else "α = 12 7 (3)")  # noqa: RUF001
    assert "1 by both" in read.summary


def test_lettering_in_a_picture_is_read_and_kept_for_the_next_run(read, script):
    def answer(question):
        is_sheet = question.view.name.endswith("lettering")
        return "<text>Closed for the winter</text>" if is_sheet else f"<picture>{WHOLE}</picture>"

    page = [lines(72, 100, PROSE), Picture(pdfs.sign("Closed for the winter"), 72, 200, 300)]
    read(page, answer, "-o", "out.md")
    expected = f"{SENTENCE}\n\n![Image](out_figures/page-1-figure-1.png)\n\nClosed for the winter\n"
    assert Path("out.md").read_text() == expected
    script.asked.clear()
    read(page, answer, "-o", "out.html")
    assert "Closed for the winter" in Path("out.html").read_text() and not script.asked


@pytest.mark.parametrize("flaw", ["hidden", "garbled"])
def test_a_layer_that_is_not_the_pages_is_passed_over(read, flaw):
    hidden = [Picture(pdfs.sign("Closed"), 0, 0, 612), f"3 Tr {lines(72, 100, PROSE)}"]
    page = hidden if flaw == "hidden" else [lines(72, 100, PROSE, font="garbled")]
    assert read(page, "<text>Closed</text>") == "Closed"


@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 3, 87, 182.5])
def test_a_scan_is_set_upright_before_it_is_read(read, script, degrees):
    turns = []

    def answer(question):
        turns.append(float(question.view.name.removeprefix(" turn") or 0))
        return "<text>Words</text>"

    assert read(pdfs.scan(LETTER, degrees), answer) == "Words"
    assert turns == [pytest.approx(degrees, abs=0.6)]


def test_a_scan_that_reads_badly_is_tried_the_other_way_up(read):
    def answer(question):
        return Answer("<text>Right</text>", 0.95) if question.view.name else Answer("<text>x", 0.4)

    assert read(pdfs.scan(LETTER), answer) == "Right"


def test_a_guess_is_not_passed_off_as_text(read):
    result = read(pdfs.scan(LETTER), Answer("<text>Deer sir</text>", 0.5), status=3)
    assert result.startswith("Deer sir\n\n[page.png, page 1 is incomplete: the model is unsure")


@pytest.mark.parametrize(("confidence", "status"), [(0.9, 0), (0.3, 3)])
def test_a_page_that_comes_out_as_one_picture_is_read_for_text(read, confidence, status):
    def answer(question):
        if question.view.name.endswith("lettering"):
            return Answer("<text>Annual report</text>", confidence)
        return Answer(f"<picture>{WHOLE}</picture>", 0)

    result = read(pdfs.sign("Annual report", size=60), answer, status=status)
    assert ("Annual report" in result) == (status == 0)


def test_lines_of_a_scan_that_the_model_passed_over_are_read(read):
    def answer(question):
        body = "<text><loc_50><loc_180><loc_400><loc_215>The gar- den, in- and outside</text>"
        return "<text>Rules of the garden</text>" if question.view.page_side else body * 2

    page = pdfs.scan(pdf([text(72, 72, "Rules of the garden", 16), lines(72, 300, PROSE)]))
    assert read(page, answer) == "Rules of the garden\n\nThe garden, in- and outside"


def test_text_that_a_picture_has_no_room_for_is_made_up(read):
    page = [lines(72, 100, PROSE), Picture(pdfs.sign("Closed for the winter"), 72, 200, 300)]
    assert read(page, f"<text>{SENTENCE}</text>" * 9) == f"{SENTENCE}\n\n<!-- image -->"


def test_components_are_the_connected_parts():
    rows = ["##..#", "..#.#", ".....", "###.."]
    mask = np.array([[each == "#" for each in row] for row in rows])
    assert sorted(ink.components(mask)) == [Box(0, 0, 3, 2), Box(0, 3, 3, 4), Box(4, 0, 5, 2)]
    assert ink.components(np.zeros((2, 2), bool)) == []
