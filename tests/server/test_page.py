"""The chat page, in headless Chromium."""

import os
import shutil
import threading

import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver import Keys

from tests.support.server import make_tokenizer, scripted, until

CHROMIUM, DRIVER = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "disable-dev-shm-usage", "window-size=900,700"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"user-data-dir={tmp_path_factory.mktemp('profile')}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # it will not start as root otherwise
    for flag in flags:
        options.add_argument("--" + flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


class Page:
    def __init__(self, browser, server):
        self.browser, self.server = browser, server
        browser.get(server.url)

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        return [element.text for element in self.browser.find_elements("css selector", selector)]

    def ask(self, text):
        self["#text"].send_keys(text, Keys.ENTER)

    def until_answered(self):
        until(self["#send"].is_displayed)


@pytest.fixture
def page(browser, tmp_path):
    with scripted(make_tokenizer(tmp_path), api_key="sesame") as server:
        page = Page(browser, server)
        until(page["#key"].is_displayed)
        page["#key"].send_keys("sesame", Keys.TAB)
        until(lambda: page["#model"].text == "fake")
        yield page


def test_a_chat_in_which_all_text_stays_text(page):
    page.server.actor.learn(f"<think>{MARKUP}?</think>{MARKUP}!")
    page.ask(MARKUP)
    page.until_answered()
    assert page.texts("#log .text, .thought") == [MARKUP, MARKUP + "?", MARKUP + "!"]
    assert (page.texts("#log img, #log b"), page.browser.title) == ([], "Relume")
    assert page[".speed"].text.endswith(" tokens/s")
    page.server.actor.learn("Again")
    page.ask("More")
    page.until_answered()
    assert page.server.core.tokenizer.decode(page.server.actor.prompt).count(MARKUP) == 2
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert loaded and all(name.startswith(page.server.url) for name in loaded)
    page["#clear"].click()
    assert page.texts("#log *") == []


def test_an_answer_shows_as_it_comes_and_can_be_stopped(page):
    actor, go_on = page.server.actor, threading.Event()
    actor.learn("x" * 3000)
    actor.before_pass = lambda: len(actor.batches) < 5 or go_on.wait(60)
    page.ask("Go")
    until(lambda: page.texts(".assistant .text") == ["xxxxx"])
    page["#stop"].click()
    page.until_answered()
    go_on.set()
    until(lambda: page.server.metric("requests_total", outcome="cancelled") == 1)
    assert (page[".assistant .text"].text, page["#problem"].text) == ("xxxxx", "")


def test_a_picture_is_sent_and_a_refused_question_comes_back(page, tmp_path):
    Image.new("RGB", (30, 20), "teal").save(path := tmp_path / "picture.png")
    page["#files"].send_keys(str(path))
    until(lambda: page.texts("#attached img"))
    page.ask("What is this?")
    until(lambda: "reads no pictures" in page["#problem"].text)
    assert (page["#text"].get_property("value"), page.texts("#log *")) == ("What is this?", [])
    page["#attached img"].click()
    page.ask("")
    page.until_answered()
    assert (page[".user"].text, page["#problem"].text) == ("What is this?", "")
