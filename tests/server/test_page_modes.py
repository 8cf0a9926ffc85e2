"""The page's modes for documents and for speech, in headless Chromium."""

from functools import partial

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from support.checkpoints.audio_models import audio_model
from support.media.audio import saved, tone
from support.media.visual import encoded, picture
from support.media.voices import joined
from support.server.browser import browser, needs_browser
from support.server.page_server import (
    reserved_port,
    script_document_model,
    scripted,
)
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
def page(tmp_path_factory):
    spoken = tmp_path_factory.mktemp("microphone") / "spoken.wav"
    spoken.write_bytes(saved(joined("weather", 2)))
    with browser(f"--use-file-for-fake-audio-capture={spoken}") as page:
        yield page


@pytest.fixture(scope="module")
def document_server(tiny):
    with scripted(tiny, patch=script_document_model) as server:
        yield server


@pytest.fixture(scope="module")
def hearing():
    return audio_model("whisper")


@pytest.fixture(scope="module")
def speech_server(hearing):
    with serve(hearing, "--threads", 1, patch=fixed_transcript) as server:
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
    assert page.download("Download Markdown", tmp_path / "my report, pages 2-.md") == "\n".join(
        [MARKDOWN] * 2
    )
    assert page.texts(".heading h2, .sheet > h3") == ["my report.pdf, pages 2-", "Page 2", "Page 3"]
    assert page.texts(".sheet td") == ["a", "4"] * 2
    assert page(".sheet .markdown p").text == "Use <script>x</script> here."
    until(lambda: page(".sheet img").get_property("naturalWidth"))
    shown, text = page(".sheet img").rect, page(".sheet .markdown").rect
    assert shown["y"] == text["y"] and shown["x"] + shown["width"] <= text["x"]
    page.emulate(320, 568)
    assert not page.scrolls_sideways()
    page.button("Chat").click()
    assert page.texts("#composer") and not page.texts(".sheet")


def scans(*heights):
    """Returns a TIFF, of which a page of the height `HELD` is never read."""
    first, *rest = (picture(64, height) for height in heights)
    return encoded(first, "TIFF", save_all=True, append_images=rest)


def test_a_damaged_file_ends_no_set_and_the_others_are_marked(page, document_server, tmp_path):
    visit(page, document_server, "#documents")
    page("[name=pages]").send_keys("2")
    page.give({"*one*.tiff": scans(64, 64)})
    page.give({"bad.pdf": b"%PDF-1.4 and no more", "two.tiff": scans(64, 64)})
    whole = page.download("Download all as one", tmp_path / "documents.md")
    assert page.texts(".state") == ["bad.pdf: the PDF is damaged."]
    assert whole.split("\n---\n\n") == [
        f"# \\*one\\*.tiff, pages 2\n\n{MARKDOWN}",
        "# bad.pdf\n\n[This file was not converted]\n",
        f"# two.tiff\n\n{MARKDOWN}\n{MARKDOWN}",
    ]


def test_nothing_wipes_a_conversion_unasked(page, document_server, tmp_path):
    visit(page, document_server, "#documents")
    page.give({"one.tiff": scans(64, HELD)})
    page.wait(".status", "Page 2 of 2.")
    page.give({"pasted.png": encoded(picture(64, 64)), "notes.txt": b"words"}, "paste")
    assert page.texts(".state") == ["Waiting for its turn."] * 2 and len(page.all(".sheet")) == 1
    page.button("Stop").click()
    page.wait(".state", "Unfinished")
    until(document_server.is_idle)
    assert page.texts(".state")[1:] == ["Not begun."] * 2 and page.asks_before_leaving()
    page(".heading button").click()
    page.driver.switch_to.alert.dismiss()
    partial = page.download("Download the 1 page so far", tmp_path / "one.md")
    assert partial == f"{MARKDOWN}\n[The conversion stopped here, after 1 page]\n"
    assert not page.asks_before_leaving()


def test_retry_keeps_the_pages_and_goes_on(page, tiny, tmp_path):
    with reserved_port() as port:
        with scripted(tiny, "--port", port, patch=script_document_model) as server:
            visit(page, server, "#documents")
            page.give({"a.tiff": scans(64, HELD)})
            page.wait(".sheet")
        page.button("Retry").click()
        page.wait("#problem", "cannot be reached")
        assert page.texts(".sheet > h3") == ["Page 1"]
        with scripted(
            tiny, "--port", port, patch=partial(script_document_model, holds=False)
        ) as server:
            page.button("Retry").click()
            whole = page.download("Download Markdown", tmp_path / "a.md")
            assert server.metrics()["vllm:request_success_total"] == 1
    assert whole == f"{MARKDOWN}\n{MARKDOWN}" and page.texts(".sheet > h3") == ["Page 1", "Page 2"]


def test_a_file_becomes_timed_text(page, speech_server, tmp_path):
    visit(page, speech_server, "#speech")
    assert page.texts("nav button") == page.texts("#composer") == []
    (tmp_path / "talk.wav").write_bytes(saved(tone(70)))
    page("#speech [type=file]").send_keys(str(tmp_path / "talk.wav"))
    subtitles = page.download("Subtitles", tmp_path / "talk.srt")
    assert "2\n00:01:01,500 --> 00:01:02,500\nIn None.\n" in subtitles
    text = page.download("Download text", tmp_path / "talk.txt")
    assert text == "[0:00] Hello <b>there</b>.\n[1:01] In None.\n"
    page.give({"a.png": encoded(picture(9, 9))})
    page.wait(".state", "a.png: the file is a picture or a PDF, and has no sound")
    assert page.texts(".lines li > *") == ["0:00", "Hello <b>there</b>.", "1:01", "In None."]
    page.button("1:01").click()
    assert page("audio").get_property("currentTime") >= 61.5
    page.all(".heading button")[1].click()
    page("[name=language]").send_keys("German", Keys.ENTER)
    page.wait(".lines li", "In de.")
    page.emulate(320, 568)
    assert not page.scrolls_sideways()


def test_a_broken_off_transcript_is_marked_and_can_be_saved_and_finished(page, hearing, tmp_path):
    with reserved_port() as port:
        with serve(hearing, "--port", port, patch=fixed_transcript) as server:
            visit(page, server, "#speech")
            page("[name=language]").send_keys("en")
            page.give({"a.wav": saved(tone(1))})
            page.wait(".lines li")
            page.button("Stop").click()
            page.wait(".state", "Unfinished")
            page.button("Go on").click()
            until(lambda: not server.is_idle())
        page.wait("#problem", "The connection to the server was lost")
        part = page.download("Download the text so far", tmp_path / "a.txt")
        assert part == "[0:00] Hello <b>there</b>.\n[The transcript stopped here, before the end]\n"
        assert page.button("Copy")
        with serve(hearing, "--port", port, patch=partial(fixed_transcript, is_held=False)):
            page.button("Retry").click()
            subtitles = page.download("Subtitles", tmp_path / "a.srt")
    assert page.texts(".lines span") == ["Hello <b>there</b>.", "In en."]
    assert subtitles.count("Hello") == subtitles.count("In en.") == 1


def test_recording_keeps_the_focus_has_captions_and_can_be_cancelled(page, speech_server, tmp_path):
    visit(page, speech_server, "#speech")
    page.button("Record").send_keys(Keys.ENTER)
    page.button("Finish recording")
    assert page.asks_before_leaving()
    page.type(Keys.ESCAPE)
    until(lambda: page.texts("[name=record]") == ["Record"])
    assert page.all(".item") == []
    page.type(Keys.ENTER)
    page.wait("#captions p", "Hello <b>there</b>.")
    page.type(Keys.ENTER)
    page.button("Recording", ".results")
    assert page.texts("#captions p") == [] and page.asks_before_leaving()
    assert "In None." in page.download("Download text", tmp_path / "recording.txt")


def test_several_models_are_offered_together(page, tiny, hearing):
    names = [tiny("qwen3_vl"), tiny("llama"), hearing]
    with serve(*names, "--threads", 1) as server:
        until(lambda: len(server.http.get("/page/api/models").json()["modes"]) == 3)
        visit(page, server, "#composer")
        assert page.texts("nav button") == ["Chat", "Documents", "Speech"]
        Select(page("#model select")).select_by_index(1)
        assert page.texts("#attach") == []
        page("#question").send_keys("Hello", Keys.ENTER)
        page.wait(".status", f"Loading {names[1].name}")
        (loaded,) = until(lambda: server.http.get("/api/ps").json()["models"])
        assert loaded["name"] == str(names[1])


def test_dictation_goes_into_the_draft(page, tiny):
    with serve(audio_model("qwen2_audio"), "--threads", 1, patch=fixed_transcript) as server:
        visit(page, server, "#composer")
        page.type("Say")
        page.button("Dictate").click()
        page.button("Finish").click()
        said = "Say Hello <b>there</b>. In None."
        until(lambda: page("#question").get_property("value") == said)
