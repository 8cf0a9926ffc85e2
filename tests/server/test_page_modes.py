"""The page's modes for documents and for speech, in headless Chromium."""

import pytest
from selenium.webdriver import Keys
from support.checkpoints import whisper
from support.media.audio import saved, tone
from support.media.visual import encoded, picture
from support.server.browser import browser, needs_browser
from support.server.page_server import script_document_model, scripted
from support.server.patches import HELD, fixed_transcript
from support.server.serving import serve, until

pytestmark = needs_browser

MARKDOWN = """## Costs

Use &lt;script>x&lt;/script> here.

| Name | Size |
| --- | --- |
| a | 4 |
"""


@pytest.fixture(scope="module")
def page():
    with browser() as page:
        yield page


@pytest.fixture(scope="module")
def document_server(tiny):
    with scripted(tiny, patch=script_document_model) as server:
        yield server


@pytest.fixture(scope="module")
def speech_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    whisper.write(folder)
    with serve(folder, "--threads", 1, patch=fixed_transcript) as server:
        yield server


def visit(page, server, form):
    page.emulate(1100, 800)
    page.driver.get(server.url)
    page.wait(form)


def test_each_page_is_beside_its_markdown_with_a_download(page, document_server, tmp_path):
    visit(page, document_server, "#documents")
    assert page.texts("nav button") == ["Chat", "Documents"]
    scan = picture(64, 64)
    scan.save(tmp_path / "my report.pdf", save_all=True, append_images=[scan] * 2)
    page("[name=pages]").send_keys("2-")
    page("#documents [type=file]").send_keys(str(tmp_path / "my report.pdf"))
    assert page.download("Download Markdown", tmp_path / "my report.md") == "\n".join(
        [MARKDOWN] * 2
    )
    assert page.texts(".sheet > h2") == ["my report.pdf, page 2", "my report.pdf, page 3"]
    assert page.texts(".sheet td") == ["a", "4"] * 2
    assert page(".sheet .markdown p").text == "Use <script>x</script> here."
    until(lambda: page(".sheet img").get_property("naturalWidth"))
    shown, text = page(".sheet img").rect, page(".sheet .markdown").rect
    assert shown["y"] == text["y"] and shown["x"] + shown["width"] <= text["x"]
    page.emulate(320, 568)
    assert not page.scrolls_sideways()
    page.button("Chat").click()
    assert page.texts("#composer") and not page.texts(".sheet")


def test_a_conversion_that_is_stopped_keeps_its_pages_and_frees_the_server(
    page, document_server, tmp_path
):
    visit(page, document_server, "#documents")
    page.give({"bad.pdf": b"words"})
    page.wait("#problem", "bad.pdf: it is no PDF or picture")
    page.give({"one.png": encoded(picture(64, 64)), "two.png": encoded(picture(64, HELD))})
    page.wait(".sheet")
    page.wait(".status", "Page 1 of 1. Reading the file")
    page.button("Stop").click()
    partial = page.download("Download the 1 page so far", tmp_path / "one.md")
    assert partial == f"{MARKDOWN}\n[The conversion stopped here, after 1 page]\n"
    until(document_server.is_idle)


def test_a_file_becomes_timed_text(page, speech_server, tmp_path):
    visit(page, speech_server, "#speech")
    assert page.texts("nav button") == page.texts("#composer") == []
    page.give({"a.wav": b"", "b.wav": b""})
    page.wait("#problem", "one recording at a time")
    page.give({"a.png": encoded(picture(9, 9))})
    page.wait("#problem", "a.png: the file is a picture or a PDF, and has no sound")
    (tmp_path / "talk.wav").write_bytes(saved(tone(70)))
    page("#speech [type=file]").send_keys(str(tmp_path / "talk.wav"))
    assert "2\n00:01:01,500 --> 00:01:02,500\nIn None.\n" in page.download(
        "Subtitles", tmp_path / "talk.srt"
    )
    assert page.texts(".lines li > *") == ["0:00", "Hello <b>there</b>.", "1:01", "In None."]
    page.button("1:01").click()
    assert page("audio").get_property("currentTime") >= 61.5
    page("[name=language]").send_keys("German", Keys.ENTER)
    page.wait(".lines li", "In de.")
    page.emulate(320, 568)
    assert not page.scrolls_sideways()


def test_the_microphone_becomes_timed_text(page, speech_server, tmp_path):
    visit(page, speech_server, "#speech")
    page.button("Record").click()
    page.button("Finish recording").click()
    text = page.download("Download text", tmp_path / "recording.txt")
    assert text == "Hello <b>there</b>.\nIn None.\n"
