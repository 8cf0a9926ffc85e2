"""Whatever a page says stays its text, in every format."""

import re
from pathlib import Path

import lxml.html
import pytest
from markdown_it import MarkdownIt
from support import converting
from support.converting import BOX
from support.engines import runtime_of
from support.media.visual import picture

from glisk.api.dialect import ServedModel
from glisk.api.page import documents as route
from glisk.api.page.uploads import Upload
from glisk.inputs.processor import InputProcessor
from glisk.media import ink
from glisk.media.files import StoredImage
from glisk.media.formats import format_of
from glisk.models.prompts import DEFAULT_OCR_PROMPT, DOCTAGS
from glisk.tasks.documents.model import markdown

convert, script = converting.convert, converting.script
IMG = "<img src=x onerror=alert(1)>"
HREF = r"\href{javascript:alert(1)}{x} \style{position:fixed}{y}"
LINKS = "[a](javascript:alert(1)) ![b](//example.invalid/b.png)"


@pytest.fixture
def written(convert, script, monkeypatch, capsys):
    """Returns a function that gives the output for a page that the model read as this."""

    def run(answer, transcription, to, status=0):
        monkeypatch.setattr(InputProcessor, "ocr_prompt", transcription)
        script.answers[1] = answer
        assert convert("in/a.pdf", "--pages", "1", "--to", to) == status
        return capsys.readouterr().out

    return run


def viewed(text):
    """Returns the HTML that a viewer makes of Markdown, if it trusts it."""
    viewer = MarkdownIt("commonmark").enable("table")
    viewer.validateLink = lambda _: True
    return viewer.render(text)


def assert_inert(html):
    body = lxml.html.document_fromstring(html).body
    assert not body.xpath(
        ".//img | .//script | .//@href | .//@onclick | .//@style[contains(., 'fix')]"
    )
    assert "alert(1)" in body.text_content()


@pytest.mark.parametrize(
    ("answer", "transcription"),
    [
        (f"<otsl>{BOX}<ched>{IMG}<nl><fcel>{LINKS}<nl></otsl>", DOCTAGS),
        (f"<chart>{BOX}<bar_chart><ched>a<nl><fcel>{IMG}<nl></chart>", DOCTAGS),
        (f"<formula>{BOX}{IMG}{LINKS}</formula><formula>{BOX}{HREF}</formula>", DOCTAGS),
        (f"<text>{LINKS}</text><text>[c]: javascript:alert(1)</text><text>[c]</text>", DOCTAGS),
        (f"<page_header>--> {IMG}</page_header><text>alert(1)</text>", DOCTAGS),
        (rf"<formula>\text{{{IMG}}}</formula><text>$\text{{{IMG}}}$</text>", DOCTAGS),
        (f"<text>```</text><code><_C_>{IMG}</code>", DOCTAGS),
        (
            f"{IMG}\n\nA {IMG}\n\n{LINKS}\n\n$${HREF}$$\n\n[c]: javascript:alert(1)\n\n[c]",
            DEFAULT_OCR_PROMPT,
        ),
        (f"<table><tr><td onclick='x()'>{IMG}</td></tr></table>", DEFAULT_OCR_PROMPT),
        (f"| a |\n|---|\n| {IMG} |", DEFAULT_OCR_PROMPT),
        (f"<script>\n```\n</script>\n\n```\n{IMG}\n```", DEFAULT_OCR_PROMPT),
    ],
    ids=range(11),
)
def test_nothing_on_a_page_is_live(written, answer, transcription):
    text = written(answer, transcription, "markdown")
    assert_inert(viewed(text))
    assert r"\href" not in text
    assert_inert(written(answer, transcription, "html"))


def test_a_models_own_layout_and_code_stay_as_written(written):
    page = (
        '<table><tr><td colspan="2">[kg]: 5</td></tr>'
        "</table>\n\n**Bold**, *x*<sub>max</sub>, $a<b$, `<img src=x>` and [a site](https://example.invalid)"
        f"\n\n```html\n{IMG}\n```"
    )
    assert written(page, DEFAULT_OCR_PROMPT, "markdown") == f"{page}\n"


@pytest.mark.parametrize("block", ["<!DOCTYPE html>", "<html>", "</body>", "<?xml version='1.0'?>"])
def test_a_page_of_markup_is_text(written, block):
    assert (
        written(f"Before\n\n{block}\n\nAfter", DEFAULT_OCR_PROMPT, "text")
        == f"Before\n\n{block}\n\nAfter\n"
    )


def test_a_page_that_cannot_be_parsed_keeps_its_text(written, monkeypatch):
    monkeypatch.setattr(markdown, "parse", lambda _: 1 / 0)
    monkeypatch.setattr(ink, "most_letters", lambda _: 1000)  # This page has no real lettering.
    text = written("Some words", DEFAULT_OCR_PROMPT, "text", status=3)
    assert text.startswith("Some words") and "page 1 is incomplete: its layout" in text


@pytest.mark.parametrize("to", ["markdown", "text", "html", "json", "doctags"])
@pytest.mark.parametrize(
    ("answer", "transcription"),
    [
        ("47. Rent\n48. Term", DEFAULT_OCR_PROMPT),
        (
            "<ordered_list><list_item>47. Rent</list_item><list_item>48. Term</list_item>"
            "</ordered_list>",
            DOCTAGS,
        ),
    ],
    ids=["markdown", "doctags"],
)
def test_clauses_keep_their_numbers(written, answer, transcription, to):
    text = written(answer, transcription, to).rpartition("<body>")[2]
    text = re.sub(r'<li value="(\d+)">', r"\1. ", text)
    assert set(re.findall(r"\b(\d+)\.[ \"]", text)) == {"47", "48"}


def test_the_pages_route_escapes_cells_and_decodes_within_the_budget(
    load, script, monkeypatch, tmp_path
):
    runtime = runtime_of(load("smolvlm"))
    reserved, events = [], []
    decode = StoredImage.decode

    def measured(self, background):
        reserved.append(runtime.input_processor.items.budget.reserved_bytes - self.peak_bytes)
        return decode(self, background)

    monkeypatch.setattr(StoredImage, "decode", measured)
    monkeypatch.setattr(route, "sse_event", lambda content: content)
    picture(2400, 600).save(tmp_path / "a.jpg")
    script.answers[1] = f"<otsl><ched>{IMG}<nl></otsl>"
    upload = Upload(file=(tmp_path / "a.jpg").read_bytes())
    route.ConvertWork(ServedModel(runtime, ["a"]), upload).run(events.append, lambda: None)
    assert reserved == [0, 0] and runtime.input_processor.items.budget.reserved_bytes == 0
    for key in ("markdown", "shown"):
        assert_inert(viewed(events[1]["page"][key]))


def test_texts_are_not_taken_for_pictures(convert, script):
    texts = [
        "Python notes",
        "BMW 320i, bought in May",
        "P1 is due",
        "P2 2024 10 tasks",
        "GIF89a is old",
    ]
    texts.append("A PDF starts with %PDF-1.7 and ends with %%EOF.")
    for number, text in enumerate(texts):
        Path(f"in/{number}.txt").write_text(text)
    assert convert("in", "-o", "out/") == 0
    assert sorted(path.name for path in Path("out").rglob("*.md")) == ["a.md", "b c.md"]


@pytest.mark.parametrize(
    ("head", "name"),
    [
        (b"P1\n# a\n2 1\n0 1", "PPM"),
        (b"P4 8 1\n\xff", "PPM"),
        (b"P6\r\n1 1\r\n255\nabc", "PPM"),
        (b"Pf\n1 1\n-1.0\n", "PPM"),
        (b"P5\n#" + b"a" * 1020, "PPM"),
        (b"HTTP/1.1 200 OK\r\n\r\n%PDF-1.4\n1 0 obj", "PDF"),
        (b"junk %PDF-1.7\r%\xe2\xe3", "PDF"),
    ],
    ids=range(7),
)
def test_unusual_headers_are_still_known(head, name):
    assert format_of(head) == name
