"""The chat page in headless Chromium, and a model that pauses where a test wants to look."""

import os
import shutil
import threading
from contextlib import contextmanager
from itertools import accumulate

from selenium import webdriver
from selenium.webdriver import Keys

from tests.support.server import Actor, until

CHROMIUM, DRIVER = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")


@contextmanager
def chromium(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "disable-dev-shm-usage", "window-size=900,700"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"user-data-dir={profile}"]
    flags += ["force-prefers-reduced-motion"]  # without a GPU, animation costs much CPU time
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # it will not start as root otherwise
    for flag in flags:
        options.add_argument("--" + flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


class PausingActor(Actor):
    """Says its line in parts, and waits for `go_on` before each but the first."""

    def learn(self, *parts):
        encoded = [self.tokenizer.encode_ids(part) for part in parts]
        self._line, self.prompt = [token for part in encoded for token in part], None
        self._pauses = {start: threading.Event() for start in accumulate(map(len, encoded[:-1]))}

    def go_on(self):
        next(pause for pause in self._pauses.values() if not pause.is_set()).set()

    def go_to_the_end(self):
        for pause in self._pauses.values():
            pause.set()

    def heard(self):
        return self.tokenizer.decode(self.prompt)

    def _logits(self, tokens):
        logits = super()._logits(tokens)
        if pause := self._pauses.get(len(tokens) - len(self.prompt)):
            pause.wait(60)
        return logits


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def __getitem__(self, selector):
        """The last element that matches."""
        return self.browser.find_elements("css selector", selector)[-1]

    def devtools(self, command, **parameters):
        return self.browser.execute_cdp_cmd(command, parameters)

    def texts(self, selector):
        """Of those that are shown."""
        shown = "[...document.querySelectorAll(arguments[0])].filter((each) => each.checkVisibility())"
        return self.run(f"return {shown}.map((each) => each.innerText)", selector)

    def until_texts(self, selector, *expected):
        try:
            until(lambda: self.texts(selector) == list(expected), seconds=30)
        except AssertionError:
            raise AssertionError(f"{selector} shows {self.texts(selector)}, not {list(expected)}") from None

    def until_says(self, selector, words):
        until(lambda: any(words in text for text in self.texts(selector)), seconds=30)

    def until_ready(self):
        until(lambda: self.texts("#model, #key"), seconds=30)

    def open(self, url):
        self.browser.get(url)
        self.until_ready()

    def reload(self):
        self.browser.refresh()
        self.until_ready()

    @property
    def draft(self):
        return self["#text"].get_property("value")

    @property
    def focused(self):
        return self.run("return document.activeElement.id")

    def type(self, text):
        self["#text"].click()
        self.devtools("Input.insertText", text=text)

    def ask(self, text):
        self.run("document.getElementById('text').focus()")
        self.devtools("Input.insertText", text=text)
        self["#text"].send_keys(Keys.ENTER)

    def until_answered(self):
        self.until_texts("#stop")
