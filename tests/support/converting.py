"""Fixtures for `glisk convert`: a folder of documents, and a reader that needs no model."""

from pathlib import Path

import pytest

from glisk.cli import main
from glisk.inputs.processor import InputProcessor
from glisk.models.prompts import DOCTAGS
from glisk.tasks.documents import conversion
from glisk.tasks.documents.model.answers import Answer
from glisk.tasks.documents.model.asking import Asker
from support.media.visual import picture

BOX = "<loc_50><loc_100><loc_250><loc_300>"
PAGE = (
    f"<doctag><page_header>{BOX}Invoice 77</page_header>"
    f"<section_header_level_1>{BOX}Part NUMBER</section_header_level_1>"
    f"<text>{BOX}Use <script>x</script> if a<b and b>c.</text>"
    f"<unordered_list><list_item>{BOX}· one</list_item><list_item>{BOX}two</list_item>"
    f"</unordered_list><otsl>{BOX}<ched>Name<ched>Size<nl><fcel>a<b<fcel>4<nl></otsl>"
    f"<code>{BOX}<_C_>#include <stdio.h>\n<title>x</title></code><formula>{BOX}a<b</formula>"
    f"<picture>{BOX}<logo><caption>{BOX}A logo</caption></picture></doctag>"
)

LOOPED = Answer(f"<doctag><text>{BOX}The start of it", problem="the model began to repeat itself")


@pytest.fixture
def convert(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/deep").mkdir(parents=True)
    pages = [picture(100, 140, seed) for seed in range(3)]
    pages[0].save("in/a.pdf", save_all=True, append_images=pages[1:], resolution=200)
    picture(100, 140).save("in/deep/b c.tiff", save_all=True, append_images=[picture(90, 90)])

    def words(*given, family="smolvlm"):
        return ["convert", *given, "--model", str(tiny(family)), "--max-image-tokens", "64"]

    def run(*given, **options):
        return main(words(*given, **options))

    run.words = words
    return run


@pytest.fixture
def script(monkeypatch):
    """Makes the model answer PAGE, or what `script.answers` has for the page's number: an Answer,
    its text, or a function of the Question. `script.asked` has each question's file and page.

    `script.meanwhile` is called with each page as it is read.
    """

    def ask(asker, question, picture):
        page = asker.page
        ask.asked.append((Path(page.name).name, page.number))
        ask.meanwhile(page)
        answer = ask.answers.get(page.number, PAGE.replace("NUMBER", str(page.number)))
        answer = answer(question) if callable(answer) else answer
        return Answer(answer) if isinstance(answer, str) else answer

    ask.asked, ask.answers, ask.meanwhile = [], {}, lambda page: None
    monkeypatch.setattr(Asker, "_ask", ask)
    monkeypatch.setattr(InputProcessor, "ocr_prompt", DOCTAGS)
    return ask


@pytest.fixture
def no_model(monkeypatch):
    """Returns a function after which loading a model fails the test."""
    return lambda: monkeypatch.setattr(
        conversion, "load_model", lambda _: pytest.fail("It loaded.")
    )
