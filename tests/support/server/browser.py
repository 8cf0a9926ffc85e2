"""Headless Chromium that can reach loopback and nothing else."""

import contextlib
import mimetypes
import os
import shutil

import pytest
from selenium import webdriver

from support.server.serving import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
GIVE_FILES = """
const [kind, files, text] = arguments, data = new DataTransfer();
for (const [name, type, bytes] of files) {
  data.items.add(new File([new Uint8Array(bytes)], name, {type}));
}
if (text) data.setData("text/plain", text);
const options = {dataTransfer: data, clipboardData: data, bubbles: true, cancelable: true};
const event = new (kind == "drop" ? DragEvent : ClipboardEvent)(kind, options);
document.activeElement.dispatchEvent(event);
"""
TEXTS = """
const shown = [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility());
return shown.map(e => e.innerText.trim());
"""
BUTTON = """
const [selector, label] = arguments, all = [...document.querySelectorAll(selector)];
return all.find(e => e.checkVisibility() && e.innerText.includes(label));
"""
WIDTHS = """
const parts = document.querySelectorAll("html, main, footer, #attached, dialog[open]");
return [...parts].map(e => e.scrollWidth - e.clientWidth);
"""

needs_browser = pytest.mark.skipif(
    not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver"
)


class Page:
    def __init__(self, driver):
        self.driver = driver

    def __call__(self, selector):
        return self.driver.find_element("css selector", selector)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def type(self, *keys):
        """Into whatever has the focus."""
        self.driver.switch_to.active_element.send_keys(*keys)

    def texts(self, selector):
        """Of the visible elements, at one instant."""
        return self.driver.execute_script(TEXTS, selector)

    def wait(self, selector, text=""):
        """Waits for a visible element that has this text in it."""
        until(lambda: any(text in each for each in self.texts(selector)), 60)

    def button(self, label, within="body"):
        """Waits for a visible button that has this text in it, and returns it."""
        return until(lambda: self.driver.execute_script(BUTTON, f"{within} button", label), 60)

    def give(self, files, how="drop", text=""):
        """Drops or pastes files, given as their contents by their names."""
        listed = [(n, mimetypes.guess_type(n)[0] or "", list(c)) for n, c in files.items()]
        self.driver.execute_script(GIVE_FILES, how, listed, text)

    def clipboard(self):
        self.driver.set_permissions("clipboard-read", "granted")
        return self.driver.execute_async_script("navigator.clipboard.readText().then(arguments[0])")

    def download(self, label, path):
        """Presses a button that saves a file of this name, and returns the file's text."""
        saving = {"behavior": "allow", "downloadPath": str(path.parent)}
        self.driver.execute_cdp_cmd("Browser.setDownloadBehavior", saving)
        self.button(label).click()
        return until(lambda: path.exists() and path.read_text())

    def asks_before_leaving(self):
        leaving = "return !dispatchEvent(new Event('beforeunload', {cancelable: true}))"
        return self.driver.execute_script(leaving)

    def scrolls_sideways(self):
        return any(excess > 0 for excess in self.driver.execute_script(WIDTHS))

    def emulate(self, width, height, *, dark=False, scale=1):
        screen = {
            "width": width,
            "height": height,
            "deviceScaleFactor": scale,
            "mobile": width < 600,
        }
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})


@contextlib.contextmanager
def browser(*flags):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in [*FLAGS, *flags] + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        page = Page(driver)
        page.emulate(1100, 800)
        yield page
