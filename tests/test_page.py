"""The chat page, in headless Chromium."""

import json

import pytest
from selenium.webdriver import Keys
from support.browser import CHROMIUM, DRIVER, browser
from support.media import encoded, movie, picture
from support.serving import serve, until

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
# The model is made to say MARKUP, or to go on slowly for ever if it is asked for a story.
SCRIPTED = f"""
import dataclasses, time
from glisk import StructuredOutputsParams
from glisk.runtime.runtime import Runtime
from glisk.models.network import Network
prepare, forward = Runtime.prepare, Network.forward

def scripted(self, request, interrupt):
    story = request.given.turns[-1].content == "A story"
    wanted = dict(regex="(la ){{1000}}") if story else dict(choice=[{MARKUP!r}])
    wanted = StructuredOutputsParams(**wanted)
    request.params = dataclasses.replace(request.params, structured_outputs=wanted)
    return prepare(self, request, interrupt)

Runtime.prepare = scripted
Network.forward = lambda *args: time.sleep(0.005) or forward(*args)
"""
ANSWER_ONCE = """
const [body] = arguments, real = window.fetch;
window.fetch = async () => ((window.fetch = real), new Response(body));
"""
GIVE_FILE = """
const [kind, bytes] = arguments, data = new DataTransfer();
data.items.add(new File([new Uint8Array(bytes)], kind + ".png", {type: "image/png"}));
const options = {dataTransfer: data, clipboardData: data, bubbles: true, cancelable: true};
document.body.dispatchEvent(new (kind == "drop" ? DragEvent : ClipboardEvent)(kind, options));
"""


@pytest.fixture(scope="module")
def server(tiny):
    with serve(
        tiny("qwen3_vl"),
        "--api-key",
        "secret",
        "--served-model-name",
        "tiny",
        key="secret",
        before=SCRIPTED,
    ) as running:
        yield running


@pytest.fixture(scope="module")
def page(server):
    with browser() as page:
        page.driver.get(server.url)
        until(page("#key").is_displayed)
        page.type("wrong", Keys.ENTER)
        until(lambda: "missing or wrong" in page("#problem").text)
        page("#key").clear()
        page("#key").send_keys("secret", Keys.ENTER)
        until(lambda: page("#model").text == "tiny")
        yield page


@pytest.fixture(autouse=True)
def _new_chat(page):
    page("#clear").click()
    page("#question").clear()
    page("#question").click()


def test_reasoning_is_folded_away_from_the_answer(page):
    events = [{"choices": [{"delta": d}]} for d in ({"reasoning": MARKUP}, {"content": "Yes."})]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.driver.execute_script(ANSWER_ONCE, body)
    page.type("Well?", Keys.ENTER)
    until(lambda: page.all(".text") and page(".text").text == "Yes.")
    assert page(".thoughts").text == "Reasoning"
    page(".thoughts summary").click()
    assert page(".thoughts p").text == MARKUP


def test_attach_ask_and_read(page, server, tmp_path):
    contents = {
        "a.png": encoded(picture(90, 60)),
        "b.pdf": encoded(picture(9, 9), "PDF"),
        "c.mov": movie(64, 64, 2, 2).content,
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        page("#picker").send_keys(str(tmp_path / name))
    for kind in ("drop", "paste", "paste"):
        page.driver.execute_script(GIVE_FILE, kind, list(encoded(picture(30, 30))))
    page("#attached li:last-child button").send_keys(Keys.ENTER)
    assert len(page.all("#attached li")) == 5
    page.type(MARKUP, Keys.ENTER)
    until(lambda: page.all(".stats li"))
    assert page(".assistant .text").text == page(".user p").text == MARKUP
    assert page.driver.title == "Glisk" and not page.all("#log p *")
    assert "pieces 5, 1 cached" in page(".stats").text and "tower" in page(".stats").text
    page.type("And?", Keys.ENTER)
    until(lambda: page.all(".assistant:nth-child(4) .stats li"))
    assert "pieces 5, 5 cached" in page.all(".stats")[1].text
    loaded = page.driver.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert all(url.startswith(server.url) for url in loaded)


@pytest.mark.parametrize("how", ["button", "key"])
def test_the_answer_streams_and_stops(page, server, how):
    page.type("A story", Keys.ENTER)
    first = until(lambda: page(".assistant .text").text)
    until(lambda: len(page(".assistant .text").text) > len(first))
    page("#stop").click() if how == "button" else page.type(Keys.ESCAPE)
    until(page("#send").is_displayed)
    until(server.is_idle)
    assert "Stopped" in page(".stats").text and len(page(".assistant .text").text) < 2900


def test_a_refused_question_comes_back_with_the_reason(page):
    page.driver.execute_script(GIVE_FILE, "drop", [1, 2, 3])
    page.type("What?", Keys.ENTER)
    until(lambda: "not an image" in page("#problem").text)
    assert (
        page("#question").get_property("value"),
        len(page.all("#attached li")),
        page.all("article"),
    ) == ("What?", 1, [])


def test_a_dark_phone(page):
    light = page("body").value_of_css_property("background-color")
    page.emulate(360, 640, dark=True)
    page.type("x" * 200, Keys.ENTER)
    until(lambda: page.all(".stats li"))
    assert page("body").value_of_css_property("background-color") != light
    widths = "return [document.body, document.querySelector('main')].map(e => e.scrollWidth)"
    assert max(page.driver.execute_script(widths)) <= 360
    assert page("#send").rect["y"] + page("#send").rect["height"] <= 640
