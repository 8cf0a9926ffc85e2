"""Fixtures for `glisk convert`: a folder of documents, and a reader that needs no model."""

from pathlib import Path

import pytest

from glisk.cli import main
from glisk.inputs.processor import InputProcessor
from glisk.models.prompts import DOCTAGS
from glisk.tasks.documents.page import PageText
from glisk.tasks.documents.reader import PageReader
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
    """Makes the model answer PAGE, or the next of `script.answers`. `script.asked` has pages.

    `script.meanwhile` is called with each page as it is read.
    """

    def start(reader, page, params):
        start.asked.append((Path(page.name).name, page.number, params.temperature))
        return page

    def wait(reader, page):
        usual = PageText(PAGE.replace("NUMBER", str(page.number)))
        start.meanwhile(page)
        return start.answers.pop(0) if start.answers else usual

    start.asked, start.answers, start.meanwhile = [], [], lambda page: None
    monkeypatch.setattr(PageReader, "_start", start)
    monkeypatch.setattr(PageReader, "_wait", wait)
    monkeypatch.setattr(InputProcessor, "ocr_prompt", DOCTAGS)
    return start
