"""The chat page, in headless Chromium."""

import json

import pytest
from selenium.webdriver import ActionChains, Keys
from support.media.visual import encoded, picture, text_pdf, video
from support.server.browser import browser, needs_browser
from support.server.page_server import reserved_port, scripted
from support.server.patches import HELD
from support.server.serving import until

pytestmark = needs_browser

KEY = "sécret"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
PNG = encoded(picture(64, 64))
DONE = ".assistant[aria-busy=false]"
ANSWER_ONCE = """
const [body] = arguments, real = window.fetch;
window.fetch = async () => ((window.fetch = real), new Response(body));
"""
NOTE_BODIES = """
const real = window.fetch;
window.fetch = (url, options) => ((window.lastBody = options.body), real(url, options));
"""
SAVED_ANSWERS = """
const done = arguments[0];
import("./page/store.js").then(store => store.turnsOf(sessionStorage["glisk-chat"]))
  .then(turns => done(turns.map(turn => turn.answer)));
"""


@pytest.fixture(scope="module")
def server(tiny):
    with scripted(tiny, "--api-key", KEY) as running:
        yield running


@pytest.fixture(scope="module")
def tab():
    with browser() as page:
        yield page


@pytest.fixture
def page(tab, server):
    """The page as a new visitor has it, once it has the key."""
    tab.driver.get(f"{server.url}/version")
    tab.driver.execute_script("sessionStorage.clear()")
    stored = {"origin": server.url, "storageTypes": "indexeddb"}
    tab.driver.execute_cdp_cmd("Storage.clearDataForOrigin", stored)
    tab.emulate(1100, 800)
    tab.driver.get(server.url)
    tab.wait("#unlock")
    tab.type(KEY, Keys.ENTER)
    tab.wait("#composer")
    yield tab
    tab.driver.refresh()
    until(server.is_idle)


def write(page, text):
    page.driver.execute_script("document.querySelector('#question').value = arguments[0]", text)


def send(page, text):
    write(page, text)
    page("#send").click()


def ask(page, text):
    """Waits until the answer is whole, and the next can be asked."""
    before = len(page.texts(DONE))
    send(page, text)
    until(lambda: len(page.texts(DONE)) > before and page("#send").is_enabled())


def draft(page):
    return page("#question").get_property("value"), page.texts("#attached .name")


def reload(page):
    page.driver.refresh()
    page.wait("#composer")


def test_attach_ask_and_read(page, server, tmp_path):
    contents = {"a.png": encoded(picture(90, 60)), "b.pdf": encoded(picture(9, 9), "PDF")}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        page("#picker").send_keys(str(tmp_path / name))
    for how in ("drop", "paste", "paste"):
        page.give({f"{how}.png": encoded(picture(30, 30))}, how)
    until(lambda: len(page.all("#attached li")) == 5)
    page("#attached li:last-child button").send_keys(Keys.ENTER)
    page.type("Well?", Keys.ENTER)
    page.wait(".timing")
    assert page.texts(".user p") + page.texts(".text") == ["Well?", "Fine."]
    until(page("#send").is_enabled)
    ask(page, "And?")
    for summary in page.all(".timing summary"):
        summary.click()
    first, second = page.texts(".timing")
    assert "4 parts" in first and "4 parts, 4 remembered" in second
    assert "A token is" in first
    assert not any(word in page("body").text for word in ("tower", "prefill", "pieces"))
    loaded = "return performance.getEntriesByType('resource').map(r => r.name)"
    assert all(url.startswith(server.url) for url in page.driver.execute_script(loaded))


def test_a_broken_file_is_named_and_the_draft_is_kept(page):
    page.give({"first.png": PNG})
    ask(page, "One")
    page.give({"good.png": PNG, "<b>broken.png": b"123", "fine.png": PNG})
    send(page, "What?")
    page.wait("#problem", "<b>broken.png: ")
    assert draft(page) == ("What?", ["good.png", "<b>broken.png", "fine.png"])
    assert page.texts(".at-fault .name") == ["<b>broken.png"] and len(page.all(".turn")) == 1
    page(".at-fault button").click()
    ask(page, "What?")
    assert page.texts("#problem") == []


def test_a_server_that_stops_and_starts_again(tab, tiny):
    with reserved_port() as port:
        with scripted(tiny, "--port", port) as server:
            tab.driver.get(server.url)
            tab.wait("#composer")
            send(tab, "A story")
            tab.wait(".text", "la")
        tab.wait("#problem", "The connection to the server was lost.")
        assert tab.texts("#problem button") == ["Retry"] and "interrupted" in tab(".tools").text
        (partial,) = tab.texts(".text")
        tab.button("Retry").click()
        tab.wait("#problem", "The server cannot be reached.")
        assert tab.texts(".text") == [partial]
        with scripted(tiny, "--port", port):
            tab.driver.execute_script(NOTE_BODIES)
            tab.button("Retry").click()
            tab.wait(".timing")
        sent = json.loads(tab.driver.execute_script("return window.lastBody"))
        assert sent["continue_final_message"] and sent["messages"][-1]["content"].strip() == partial
        assert tab.texts(".text")[0].startswith(partial) and tab(".text").text.endswith("Fine.")
        tab("#clear").click()
        tab.give({"a.png": PNG})
        send(tab, "Say Back")
        tab.wait("#problem", "The server cannot be reached.")
        assert draft(tab) == ("Say Back", ["a.png"])
        with scripted(tiny, "--port", port):
            tab.button("Retry").click()
            tab.wait(".timing")
        assert tab.texts(".text") == ["Back"] and tab.texts("#problem") == []


def test_markdown_is_rendered_and_can_be_copied(page):
    answer = "3. **one**\n4. two\n\n```c\na <b> c\n```\n\n| A | B |\n|---|--:|\n| 1 | 2 |"
    ask(page, f"Say {answer}")
    assert page.texts(".text ol[start='3'] li") == ["one", "two"]
    assert page.texts(".text strong") + page.texts(".text td[align=right]") == ["one", "2"]
    page.button("Copy", ".code").click()
    page.wait(".code button", "Copied")
    assert page.clipboard() == "a <b> c\n"
    page.driver.execute_script("Object.defineProperty(navigator, 'clipboard', {configurable: 1})")
    page.button("Copy", ".tools").click()  # As on a page that is served without HTTPS.
    page.driver.execute_script("delete navigator.clipboard")
    until(lambda: page.clipboard() == answer)
    ask(page, "Say 2019.")
    assert page.texts(".text")[1] == "2019."


def test_arithmetic_and_ranges_are_not_taken_for_emphasis(page):
    lines = ["2*3*4 and a**2 + b**2", "5~10 and 20~30, or ~5 and ~6", "(a+b)*(c+d)*2 in __init__"]
    ask(page, "Say " + "\n\n".join([*lines, "*a* **b** ~~c~~ 这是**粗**的 (**d**)"]))
    assert page.texts(".text p")[:3] == lines
    assert page.texts(".text :is(em, strong, del)") == ["a", "b", "c", "粗", "d"]


def test_nothing_in_an_answer_is_run_or_fetched(page):
    lines = [MARKUP, "<script>document.title='run'</script>", "a <code><i>b</i></code> <!-- c -->"]
    links = "[one](javascript:alert(1)) ![two](https://example.com/a.png) [three](/metrics)"
    ask(page, "Say " + "\n\n".join([*lines, links]))
    assert page.texts(".text p") == [*lines, "one two three"]
    assert MARKUP in page(".user p").text and page.driver.title == "Glisk"
    assert {each.tag_name for each in page.all(".text *, .user p *")} == {"p", "a"}
    addresses = [link.get_dom_attribute("href") for link in page.all(".text a")]
    assert addresses == [None, "https://example.com/a.png", None]


def test_the_chat_asks_for_greedy_answers(page):
    page.driver.execute_script(NOTE_BODIES)
    ask(page, "Well?")
    assert json.loads(page.driver.execute_script("return window.lastBody"))["temperature"] == 0


def test_reasoning_is_folded_away_from_the_answer(page):
    events = [{"choices": [{"delta": d}]} for d in ({"reasoning": MARKUP}, {"content": "Yes."})]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.driver.execute_script(ANSWER_ONCE, body)
    ask(page, "Well?")
    assert page.texts(".thoughts") + page.texts(".text") == ["Reasoning", "Yes."]
    page(".thoughts summary").click()
    assert page(".thoughts p").text == MARKUP


def test_a_chat_outlasts_a_reload_and_new_chat(page):
    page.give({"a.png": PNG})
    ask(page, "Say One")
    page.type("Half a quest")
    reload(page)
    assert page.texts(".text") == ["One"] and draft(page)[0] == "Half a quest"
    page.wait(".user img")
    page("#clear").click()
    assert page.all(".turn") == []
    ask(page, "Say Other")
    page("#earlier").click()
    page.wait("#chats")
    assert page.texts("#chats .name") == ["Say Other", "Say One"]
    page.button("Say One", "#chats").click()
    page.wait(".text", "One")
    ask(page, "Say Two")
    page.all(".timing summary")[1].click()
    assert "1 part, 1 remembered" in page.texts(".timing")[1]  # The image was sent again.
    page("#earlier").click()
    page.button("Delete", "#chats").click()
    page.driver.switch_to.alert.accept()
    until(lambda: page.texts("#chats .name") == ["Say Other"] and not page.all(".turn"))


def test_a_reload_opens_a_chat_at_its_end(page):
    ask(page, "Say " + "line\n\n" * 60)
    reload(page)
    left = "return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight"
    assert page("main").get_property("scrollTop") > 500 and page.driver.execute_script(left) < 2


def test_a_reload_asks_before_it_loses_a_drafts_files(page):
    assert not page.asks_before_leaving()
    page.give({"a.png": PNG})
    until(page.asks_before_leaving)


def test_an_attached_file_may_be_moved(page, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    page("#picker").send_keys(str(path))
    page.wait("#attached .name")
    path.unlink()
    ask(page, "One")
    ask(page, "Two")
    assert page.texts(".text") == ["Fine."] * 2 and page.texts("#problem") == []


def test_a_picture_is_read_as_it_is_attached_unless_it_is_removed(page, server):
    page.give({"held.png": encoded(picture(64, HELD))})
    until(lambda: not server.is_idle())
    page("#attached button").click()
    until(server.is_idle)
    before = server.metrics()["glisk:pieces_encoded_total"]
    page.give({"new.png": encoded(picture(64, 64, 99))})
    until(lambda: server.metrics()["glisk:pieces_encoded_total"] > before and server.is_idle())
    ask(page, "What?")
    page(".timing summary").click()
    assert "1 part, 1 remembered" in page(".timing").text


def test_an_error_stays_in_its_mode_and_has_plain_words(page):
    page.driver.execute_script(ANSWER_ONCE, "data: <html>\n\n")
    send(page, "Well?")
    page.wait("#problem", "Something went wrong in this page.")
    page.button("Documents").click()
    assert page.texts("#problem") == []
    page.button("Chat").click()
    page.wait("#problem", "Something went wrong")


def test_a_reload_in_the_middle_of_an_answer_keeps_the_question(page):
    page.give({"held.png": encoded(picture(64, HELD))})
    send(page, "Slow?")
    page.wait(".status", "Reading the file")
    until(lambda: page.driver.execute_async_script(SAVED_ANSWERS) == [""])
    reload(page)
    assert page.texts(".user p") == ["Slow?"] and "interrupted" in page(".tools").text
    write(page, "Next")
    page.button("Retry").click()
    page.wait(".status", "Reading the file")
    assert page.texts(".user p") == ["Slow?"] and draft(page) == ("Next", [])
    page("#question").send_keys(Keys.ESCAPE)
    until(lambda: draft(page) == ("Slow?\nNext", ["held.png"]))
    assert page.texts("#problem") == page.all(".turn") == []


@pytest.mark.parametrize("how", ["button", "key"])
def test_a_double_click_asks_once_and_the_answer_streams_until_it_is_stopped(page, server, how):
    write(page, "A story")
    ActionChains(page.driver).click(page("#send")).pause(0.1).click().perform()
    page.wait(".text", "la la la la")
    assert page.texts(".user p") == ["A story"] and page.texts(DONE) == []
    page("#stop").click() if how == "button" else page.type(Keys.ESCAPE)
    page.wait(".tools", "Stopped.")
    until(server.is_idle)


def test_a_key_with_curly_quotes_is_asked_for_again(page):
    page.driver.execute_script("sessionStorage.clear()")
    page.driver.refresh()
    page.wait("#unlock")
    page.type(f"“{KEY}”", Keys.ENTER)
    page.wait("#problem", "That key was not accepted. It has quotation marks")
    page.driver.refresh()
    page.wait("#unlock")
    page.type(KEY, Keys.ENTER)
    page.wait("#model", "tiny")


def test_a_full_context_offers_to_drop_turns_or_start_anew(page):
    for letter in "abc":
        ask(page, letter * 250)
    send(page, "d" * 2000)
    page.button("Drop the oldest turns").click()
    page.wait("#problem", "even alone")
    assert page.all(".dropped") == []
    send(page, "d" * 250)
    page.button("Drop the oldest turns").click()
    until(lambda: len(page.texts(DONE)) == 4)
    reload(page)
    assert page.texts(".dropped .user p") == ["a" * 250, "b" * 250]
    send(page, "e" * 600)
    page.button("Ask in a new chat").click()
    page.wait(".timing")
    assert page.texts(".user p") == ["e" * 600]


def test_an_answer_that_fills_the_context_can_be_asked_again(page):
    ask(page, "a" * 900)
    ask(page, "Fill")
    assert "cut off" in page.texts(".tools")[1]
    cut = page.texts(".text")[1]
    page.button("Drop the oldest turns").click()
    page.wait(".dropped")
    assert page.texts(".user p")[1:] == ["Fill"] and len(page.texts(".text")[1]) > 10 * len(cut)


def test_pasting_text_with_an_image_keeps_both(page):
    page.type("()", Keys.LEFT)
    page.give({"image.png": PNG}, "paste", "some words")
    page.give({"copied.png": PNG}, "paste", "copied.png")  # As a file manager gives it.
    until(lambda: draft(page) == ("(some words)", ["image.png", "copied.png"]))


def test_a_long_pdf_gets_a_choice_of_pages_before_any_is_sent(page):
    page.give({"long.pdf": text_pdf([f"Page {n}" for n in range(150)]), "two.pdf": text_pdf("ab")})
    page.wait("#attached label", "150 pages, about")
    send(page, "Sum up")
    page.wait("#problem", "long.pdf has 150 pages, and this model can read about")
    asked = "return performance.getEntriesByType('resource').some(r => r.name.endsWith('answer'))"
    assert not page.driver.execute_script(asked)
    page.type("200", Keys.ENTER)
    page.wait("#problem", "long.pdf: it has no page 200; its last is 150")
    page.wait(".at-fault input")
    page(".at-fault input").send_keys(Keys.END, Keys.BACKSPACE * 3, "7,149-", Keys.ENTER)
    page.wait(".timing")
    page(".timing summary").click()
    assert "5 parts" in page(".timing").text and "long.pdf, pages 7,149-" in page(".user").text


def test_progress_counts_the_tiles(page):
    heights = [64, 64, HELD, 64, 64]
    scans = {f"{n}.tif": encoded(picture(64, h, 50 + n), "TIFF") for n, h in enumerate(heights)}
    page.give(scans)  # These are not read ahead.
    send(page, "Well?")
    page.wait(".status", "Reading tile 3 of 5")
    assert page(".assistant progress").get_property("value") == pytest.approx(2 / 5)


def test_a_narrow_dark_phone(page):
    light = page("body").value_of_css_property("background-color")
    page.emulate(320, 568, dark=True)
    clip = video([picture(320, 32)] * 2, 2)
    page.give({f"{'a very long name ' * 5}{n}.mp4": clip for n in range(2)})
    page.wait("#attached .name")
    assert not page.scrolls_sideways() and page("#question").rect["width"] > 270
    wide = f"{'x' * 70}\n\n```\n{'y' * 70}\n```\n\n{'| head ' * 12}|\n{'|-' * 12}|"
    ask(page, f"Say {wide}")
    page(".timing summary").click()
    assert len(page.all(".text th")) == 12 and not page.scrolls_sideways()
    assert page("#send").rect["y"] + page("#send").rect["height"] <= 568
    assert page("body").value_of_css_property("background-color") != light
    page("#earlier").click()
    page.wait("#chats .name")
    assert not page.scrolls_sideways()
