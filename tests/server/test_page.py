"""The chat page, in headless Chromium."""

import hashlib
import re
import threading
from contextlib import contextmanager
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from relume.loading.options import LoadOptions
from relume.runtime.core import Core
from relume.runtime.properties import Properties
from relume.server.app import Service
from relume.server.cards import ModelCard
from relume.server.catalog import Listed
from tests.support.browser import CHROMIUM, DRIVER, Page, PausingActor, chromium
from tests.support.server import core_of, make_tokenizer, running, until
from tests.support.tiny_tokenizer import CHAT_TEMPLATE
from tests.support.tiny_vlms import tiny_vlm

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
QUESTIONS, ANSWERS = ".user .text", ".assistant .text"
CONTEXT = 600


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (CHROMIUM and DRIVER):
        pytest.skip("needs chromium and chromedriver")
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@contextmanager
def serve(tokenizer, *others, api_key=None, max_queue=8):
    actor = PausingActor(tokenizer)
    actor.context_length = CONTEXT
    models = [Listed(ModelCard("fake", CONTEXT, CHAT_TEMPLATE), lambda: core_of(actor)), *others]
    with running(Service(models, api_key, max_queue, 2**31), api_key) as server:
        server.actor = actor
        try:
            yield server
        finally:
            actor.go_to_the_end()


@pytest.fixture(scope="module")
def site(tokenizer, tmp_path_factory):
    """A scripted model, a tiny one that sees, and one that cannot chat."""
    folder, may_load = tiny_vlm("idefics3").save(tmp_path_factory.mktemp("vlm") / "model"), threading.Event()
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')  # or it may stop by chance

    def load_seer():
        may_load.wait(60)
        return Core.load(folder, Properties(load=LoadOptions(threads=1, max_context=256)))

    seer = Listed(ModelCard("seer", 256, CHAT_TEMPLATE, reads_pictures=True), load_seer)
    with serve(tokenizer, seer, Listed(ModelCard("base", 256), load_seer)) as server:
        server.may_load = may_load
        yield server


@pytest.fixture
def actor(site):
    return site.actor


@pytest.fixture
def blank(browser, site):
    """The browser, before it has opened the page."""
    page = Page(browser)
    yield page
    site.actor.go_to_the_end()
    # A script's error, or something that the security policy had to stop.
    log = browser.get_log("browser")
    errors = [entry["message"] for entry in log if entry["source"] not in ("network", "intervention")]
    browser.get(site.url + "/health")
    page.run("sessionStorage.clear()")
    page.devtools("Storage.clearDataForOrigin", origin=site.url, storageTypes="indexeddb")
    site.until_idle()
    assert errors == []


@pytest.fixture
def page(blank, site):
    blank.open(site.url)
    return blank


def exchange(page, actor, question, answer):
    actor.learn(answer)
    page.ask(question)
    page.until_answered()


def noise(path, side):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)).save(path, compress_level=0)
    return str(path)


def test_the_libraries_are_the_files_that_their_note_names():
    vendor = files("relume.server.page") / "vendor"
    noted = dict(re.findall(r"^\| `(\S+)` .* `(\w{64})` \|$", (vendor / "README.md").read_text(), re.MULTILINE))
    scripts = [file for file in vendor.iterdir() if file.name.endswith("js")]
    assert noted == {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in scripts}


def test_markdown_is_shown_but_markup_stays_text(page, actor, site):
    links = "[a](javascript:alert(1)) [b](data:text/html,x) [c](/health) ![d](http://127.0.0.1/d.png) main.py"
    code = "if a < b:\n\tprint('**')"
    answer = f"{MARKUP}\n\n{links}\n\n3. *one*\n4. two\n\n|x|\n|-:|\n|1|\n\n```python\n{code}\n```"
    exchange(page, actor, MARKUP, f"<think>{MARKUP}?</think>{answer}")
    page["#log summary"].click()
    assert page.texts(".user .text, .thought, .text > p:first-child") == [MARKUP, MARKUP + "?", MARKUP]
    assert (page.texts("#log img, #log b"), page.browser.title) == ([], "Relume")
    assert page.texts("#log a") == ["Picture: d"]
    assert page.texts("ol[start='3'] li, em, td.align-right") == ["one", "one", "two", "1"]
    tokens = len(actor.tokenizer.encode_ids(f"<think>{MARKUP}?</think>{answer}")) + 1
    assert page[".speed"].text.startswith(f"fake · {tokens} tokens · ")
    loaded = page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert loaded and all(name.startswith(site.url) for name in loaded)

    page[".copy-code"].click()
    page.until_texts(".copy-code", "Copied")
    page["#text"].send_keys(Keys.CONTROL, "v")
    assert page.draft == code


def test_a_text_that_grows_looks_at_each_step_as_if_it_had_come_whole(page):
    text = "Hi **you**\r\n===\r\n\r\n1. a\n\n2. b\n   - c\n\n10. d\n\n~~~\nx\n\ny\n~~~\n|a|b|\n|-|-|\n|1|2|\n\n"
    text += "> q\nr\n\n[unused]: http://127.0.0.1/\n'title'\n\nword\n\n"
    text += "    code\n\n    more\n\n---\n\nhttp://127.0.0.1/a_b `c`\n\n#\n\n#hash\n\n- x\n\n-y\n\nend"
    script = """
        const [text] = arguments;
        return import("./scripts/markdown-view.js").then(({ MarkdownView }) => {
          const growing = new MarkdownView(document.createElement("div"));
          return [...text].map((_, at) => text.slice(0, at + 1)).filter((part) => {
            const whole = new MarkdownView(document.createElement("div"));
            growing.show(part, true);
            whole.show(part, false);
            return !(whole.node.hasChildNodes() && whole.node.isEqualNode(growing.node));
          });
        });"""
    assert page.run(script, text) == []


def test_streaming_keeps_the_selection_and_the_place_scrolled_to(page, actor):
    actor.learn("a\n\n" * 30 + "- pick me", " too\n\n- next\n\n" + "b\n\n" * 5 + "end", "\n\nc" * 5)
    page.ask("Go")
    page.until_texts("#log li", "pick me")
    to_the_end = "const s = document.getElementById('scroller'); return s.scrollHeight - s.clientHeight - s.scrollTop"
    assert page.run(to_the_end) < 2
    select = "const t = document.querySelector('#log li p').firstChild; getSelection().setBaseAndExtent(t, 0, t, 7);"
    page.run(select + "return new Promise((done) => document.onselectionchange = () => done())")
    top = page["#scroller"].get_property("scrollTop")
    actor.go_on()
    page.until_says(ANSWERS, "end")
    assert page.run("return String(getSelection())") == "pick me"
    assert page["#scroller"].get_property("scrollTop") == top > 0
    page.until_texts("#latest", "Jump to the end")
    page["#latest"].click()
    assert page.run(to_the_end) < 2

    top = page.run("return document.getElementById('scroller').scrollTop -= 20")
    actor.go_on()
    page.until_answered()
    assert page["#scroller"].get_property("scrollTop") == top


def test_a_double_click_sends_once_and_a_stopped_answer_can_be_retried(page, actor, site):
    cancelled = site.metric("requests_total", outcome="cancelled")
    actor.learn("", "Half", " and more" * 20)
    page.type("Go")
    ActionChains(page.browser).double_click(page["#send"]).perform()
    page.until_says(".progress", "Reading the chat")
    assert (page.texts(QUESTIONS), page.draft, page.focused) == (["Go"], "", "text")
    actor.go_on()
    page.until_texts(ANSWERS, "Half")
    page["#stop"].click()
    page.until_texts(".ending", "You stopped this answer.")
    assert page.focused == "text"
    actor.go_on()
    until(lambda: site.metric("requests_total", outcome="cancelled") == cancelled + 1)

    actor.learn("Whole")
    page[".retry"].click()
    page.until_answered()
    assert (page.texts(f"{ANSWERS}, .ending, .next"), "Half" in actor.heard()) == (["Whole", "Answer 2 of 2"], False)
    page[".next"].click()
    assert page.texts(ANSWERS) == ["Half"]


def test_enter_does_not_send_in_a_composition_or_on_a_phone(page):
    page.devtools("Input.imeSetComposition", text="に", selectionStart=1, selectionEnd=1)
    page.devtools("Input.dispatchKeyEvent", type="rawKeyDown", key="Enter", windowsVirtualKeyCode=13)
    page.devtools("Input.insertText", text="日")
    page["#text"].send_keys(Keys.SHIFT, Keys.ENTER)
    page.devtools("Emulation.setTouchEmulationEnabled", enabled=True)
    try:
        page["#text"].send_keys("a", Keys.ENTER, "b")
    finally:
        page.devtools("Emulation.setTouchEmulationEnabled", enabled=False)
    assert (page.draft, page.texts(QUESTIONS)) == ("日\na\nb", [])


def test_chats_and_drafts_outlast_reload_and_back_until_they_are_deleted(page, actor, site):
    page["#settings summary"].click()
    page["#system"].send_keys("Be brief")
    actor.learn("Half", " more")
    page.ask("First")
    page.until_texts(ANSWERS, "Half")
    page.type("A draft")
    page.reload()
    actor.go_on()
    site.until_idle()
    assert (page.texts(f"{QUESTIONS}, {ANSWERS}"), page.draft) == (["First", "Half"], "A draft")
    assert page[".ending"].text.startswith("Cut off: the page was closed or reloaded")

    page["#new-chat"].click()
    assert (page.texts("#log *"), page.draft) == ([], "")
    exchange(page, actor, "Second", "Two")
    assert actor.heard() == "user\nSecond\nassistant\n"
    page.browser.back()
    page.until_texts(QUESTIONS, "First")
    exchange(page, actor, "", "Three")
    assert actor.heard() == "system\nBe brief\nuser\nFirst\nassistant\nHalf\nuser\nA draft\nassistant\n"

    page.browser.get(site.url + "/health")
    page.browser.back()
    page.until_texts("#chats a", "First", "Second")
    page["#chats a"].click()
    page.until_texts(ANSWERS, "Two")
    page["#chats .delete"].click()
    page["button[value=delete]"].click()
    page.until_texts("#chats a, #log article", "First")
    page.reload()
    assert page.texts("#chats a") == ["First"]


def test_two_tabs_share_a_chat(page, actor, site):
    browser, first = page.browser, page.browser.current_window_handle
    actor.learn("One", " more")
    page.ask("First")
    page.until_texts(ANSWERS, "One")
    browser.switch_to.new_window("tab")
    try:
        page.open(site.url)
        page.until_texts(f"{ANSWERS}, .progress, .ending", "One", "Being written in another tab…")
        actor.go_on()
        page.until_texts(f"{ANSWERS}, .progress, .ending", "One more")
        exchange(page, actor, "Second", "Two")
        page.type("A draft")
    finally:
        browser.close()
        browser.switch_to.window(first)
    page.until_texts(ANSWERS, "One more", "Two")
    until(lambda: page.draft == "A draft")


def test_a_tab_that_comes_back_does_not_undo_what_another_did_meanwhile(page, actor, site):
    browser, first = page.browser, page.browser.current_window_handle
    actor.learn("Half", " more")
    page.ask("First")
    page.until_texts(ANSWERS, "Half")
    browser.get(site.url + "/health")
    actor.go_on()
    site.until_idle()
    browser.switch_to.new_window("tab")
    try:
        page.open(site.url)
        actor.learn("Whole")
        page[".retry"].click()
        page.until_says(".speed", "tokens")
    finally:
        browser.close()
        browser.switch_to.window(first)
    page.open(site.url)
    assert page.texts(ANSWERS) == ["Whole"]


def test_pictures_go_only_to_a_model_that_sees(page, actor, site, tmp_path):
    picker = Select(page["#model"])
    assert [option.get_property("value") for option in picker.options] == ["fake", "seer"]
    assert page.texts("#attach") == []
    picker.select_by_value("seer")
    assert page.texts("#attach") == ["Add a picture"]
    (tmp_path / "broken.png").write_text("no picture")
    chosen = noise(tmp_path / "large.png", 1100), noise(tmp_path / "small.png", 20), str(tmp_path / "broken.png")
    page["#files"].send_keys("\n".join(chosen))
    page.until_texts("#draft-notice", "broken.png cannot be read as a picture.")
    page["[aria-label='Remove small.png']"].send_keys(Keys.ENTER)
    page["#new-chat"].click()
    assert page.texts("#attached li") == []
    page.browser.back()
    until(lambda: len(page.texts("#attached li")) == 1)
    picker.select_by_value("fake")
    page.ask("What is this?")
    page.until_says("#draft-notice", "fake cannot see pictures")
    picker.select_by_value("seer")
    page.ask("")
    page.until_says(".progress", "Loading seer")
    site.may_load.set()
    page.until_answered()
    assert page.texts(".ending") == ["Cut off: the answer reached the model's length limit."]

    page.reload()
    until(lambda: page.run("return [...document.images].map((image) => image.naturalWidth)") == [1100])
    Select(page["#model"]).select_by_value("fake")
    assert "gets only the text" in page["#model-note"].text
    exchange(page, actor, "And now?", "Words")
    assert (page.texts(ANSWERS)[-1], actor.heard()[:19]) == ("Words", "user\nWhat is this?\n")


def test_a_full_storage_is_told_of_and_saving_goes_on_when_there_is_room(blank, tokenizer):
    page = blank
    with serve(tokenizer) as server:  # a new origin, since Chromium remembers how much room one had
        page.devtools("Storage.overrideQuotaForOrigin", origin=server.url, quotaSize=1)
        page.open(server.url)
        exchange(page, server.actor, "First", "One")
        page.until_says("#storage-notice", "storage is full")
        assert page.texts(ANSWERS) == ["One"]
        page.devtools("Storage.overrideQuotaForOrigin", origin=server.url)
        page.type("A draft")
        page.until_texts("#storage-notice")
        page.reload()
        assert (page.texts(ANSWERS), page.draft) == (["One"], "A draft")


def test_chats_of_a_later_format_are_left_alone_and_the_page_works_without_them(page, actor):
    upgrade = (
        "return new Promise((done) => indexedDB.open('relume', 2).onsuccess = (e) => done(e.target.result.close()))"
    )
    page.run(upgrade)
    exchange(page, actor, "First", "One")
    page.until_says("#storage-notice", "from a newer Relume")
    page.reload()
    assert page.texts(f"{QUESTIONS}, {ANSWERS}") == ["First", "One"]


def test_a_full_context_has_a_way_on(page, actor):
    page.ask("x" * 2 * CONTEXT)
    page.until_says(".ending", "This message, with any system prompt, is too long")
    page[".edit"].click()
    assert (page.draft, page.texts("#log *")) == ("x" * 2 * CONTEXT, [])
    page["#text"].send_keys(Keys.CONTROL, "a")
    for letter in "xz":
        exchange(page, actor, letter * 250, "Yes")
    exchange(page, actor, "q" * 100, "Fits")
    assert page.texts(".ending") == ["This chat has grown too long for the model."]
    page[".less"].click()
    page.until_texts(ANSWERS, "Yes", "Yes", "Fits")
    assert ("xx" in actor.heard(), "zz" in actor.heard(), len(page.texts(".divider"))) == (False, True, 1)

    page.until_answered()
    page[".divider:not([hidden]) .undo"].click()
    exchange(page, actor, "Hi", "Hello")
    page[".fresh"].click()
    page.until_texts(f"{QUESTIONS}, {ANSWERS}", "Hi", "Hello")


def test_a_wrong_key_a_busy_server_and_a_dead_one_are_put_plainly(blank, tokenizer):
    page = blank
    with serve(tokenizer, api_key="sésame", max_queue=1) as server:
        page.open(server.url)
        assert page.focused == "key"
        page["#key"].send_keys("wrong", Keys.ENTER)
        page.until_says("#server-notice", "That API key is not the server's")
        page["#key"].send_keys("sésame", Keys.ENTER)
        page.until_texts("#server-notice")
        page.reload()
        assert page.run("return [localStorage.length, document.cookie]") == [0, ""]

        server.actor.learn("Half", " more")
        page.ask("First")
        page.until_texts(ANSWERS, "Half")
        page["#new-chat"].click()
        page.ask("Second")
        page.until_says(".ending", "The server is busy")
        page.browser.back()
        page.until_texts(ANSWERS, "Half")
        page.run("window.stop()")  # which breaks the connection
        page.until_says(".ending", "The connection to the server broke")
    page.ask("Third")
    page.until_says(".ending", "The server cannot be reached")
    assert page.texts(QUESTIONS) == ["First", "Third"]
