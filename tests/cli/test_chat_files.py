"""`/system`, `/save` and `/load`."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import relume
from relume.cli.chat import keyboard, saving

SAMPLE = Path(__file__).parent / "samples" / "chat-1.json"
SHORT = ("--max-new-tokens", 6, "--threads", 1)


@pytest.fixture
def chat(relume_command, tiny_llama, tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    return lambda *lines: relume_command("chat", tiny_llama, *SHORT, stdin="\n".join(lines).encode())


def contents(name):
    return [message["content"] for message in json.loads(Path(name).read_bytes())["messages"]]


def test_the_system_message_changes_and_the_turns_stay(chat, tiny_llama):
    done = chat("One", '/system """Be', 'brief."""', "Two", "/system", "/save a", '/system ""', "/save b")
    system, one, first, two, second = contents("a")
    assert (system, one, two) == ("Be\nbrief.", "One", "Two") and contents("b") == [one, first, two, second]
    asked = json.loads(Path("a").read_bytes())["messages"][:-1]
    assert str(relume.LLMPipeline(tiny_llama, threads=1).generate(asked, max_new_tokens=6)) == second
    assert "The system message is: Be brief." in done.err


@pytest.mark.parametrize("typed", ["~/Ann's old chat", '"~/Ann\'s old chat"', r"Ann\'s\ old\ chat"])
def test_a_loaded_chat_goes_on_as_the_saved_one_would(chat, typed):
    whole = chat("/system Be brief.", "One", f"/save {typed}", "Two", "/save whole")
    assert contents("Ann's old chat") == contents("whole")[:3]
    assert chat(f"/load {typed}", "Two", "/save").status == whole.status == 0
    assert contents("Ann's old chat") == contents("whole")


def test_the_first_format_is_read_and_written(tmp_path):
    conversation = saving.load(SAMPLE)
    first, second = conversation.turns
    picture, text = first.question["content"]
    assert np.array_equal(picture["image"].image, np.arange(18).reshape(2, 3, 3))
    assert (conversation.system, text["text"]) == ("Be brief.", "What is this?")
    assert first.answer == {
        "role": "assistant",
        "content": "A dark square.",
        "reasoning_content": "It is nearly black.",
    }
    assert (second.question["content"], second.answer["content"]) == ("Und größer?\n東京", "<think>Hm.</think>No.")
    saving.save(conversation, tmp_path / "again")
    again = saving.load(tmp_path / "again")
    assert again.turns[0].question["content"].pop(0)["image"].digest == first.question["content"].pop(0)["image"].digest
    assert again == conversation


def test_a_bad_file_loses_nothing_of_the_chat(chat):
    sample = SAMPLE.read_text(encoding="utf-8")
    files = {
        "is not valid JSON": sample[:200],
        "is not a saved chat": '{"messages": []}',
        "has version 2": sample.replace('"relume_chat": 1', '"relume_chat": 2'),
        "message 3: it must be an answer": sample.replace('"A dark square."', "7"),
        "message 2: each part must be": sample.replace("data:image/png;base64,", "cat.png#"),
        "base64 is damaged": sample.replace("base64,", "base64,!"),
        "no use for 'tool_calls'": sample.replace('"reasoning_content"', '"tool_calls"'),
        "has no answer": '{"relume_chat": 1, "messages": [{"role": "user", "content": "Hi"}]}',
        "has no vision tower": sample,
        "system message alone fills": json.dumps(
            {"relume_chat": 1, "messages": [{"role": "system", "content": "word " * 9000}]}
        ),
    }
    for number, text in enumerate(files.values()):
        Path(str(number)).write_text(text, encoding="utf-8")
    os.mkfifo("pipe")
    done = chat("One", "/save a", *(f"/load {name}" for name in (*range(len(files)), "pipe", "absent", "")), "/save b")
    errors = [line for line in done.err.splitlines() if line.startswith("error")]
    for message, error in zip([*files, "is not a file", "No such file", "needs a path"], errors, strict=True):
        assert message in error
    assert done.status == 1 and contents("b") == contents("a") and len(contents("a")) == 2


def test_saving_destroys_no_other_file(chat, monkeypatch):
    Path("notes").write_text("Mine")
    chat("Old", "/save old")
    Path("old").chmod(0o600)
    done = chat("New", "/save notes", "/save old")
    assert "notes exists" in done.err and "old holds another chat" in done.err
    assert (Path("notes").read_text(), contents("old")[0]) == ("Mine", "Old")
    assert "in place of the chat that it held" in chat("New", "/save old").err
    assert (contents("old")[0], Path("old").stat().st_mode & 0o777) == ("New", 0o600)
    monkeypatch.setattr(keyboard, "is_terminal", lambda stream: True)
    for reply, kept in (("", "New"), ("y", "Newer")):
        assert "Replace it?" in chat("Newer", "/save old", reply, "/exit").out
        assert contents("old")[0] == kept


def test_a_file_that_another_chat_wrote_since_is_asked_about(chat, monkeypatch):
    def another_chat_saves(text):
        if text.startswith("Saved"):
            Path("a").write_bytes(SAMPLE.read_bytes())
            os.utime("a", (0, 0))

    monkeypatch.setattr(keyboard, "is_terminal", lambda stream: True)
    monkeypatch.setattr("relume.cli.chat.session.note", another_chat_saves)
    assert "Replace it?" in chat("One", "/save a", "/save", "n").out
    assert Path("a").read_bytes() == SAMPLE.read_bytes()


def test_loading_asks_before_it_drops_unsaved_turns(chat, monkeypatch):
    chat("Old", "/save old")
    monkeypatch.setattr(keyboard, "is_terminal", lambda stream: True)
    done = chat("New", "/load old", "n", "/save new", "/load old", "More", "/load old", "y", "/save last")
    assert done.out.count("Drop it?") == 2
    assert contents("new")[0] == "New" and contents("last") == contents("old")


def test_a_full_disk_leaves_the_last_save_whole(chat, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    chat("One", "/save a")
    monkeypatch.setattr(os, "fsync", fail)
    assert "a: No space left" in chat("/load a", "Two", "/save").err
    assert len(contents("a")) == 2 and [path.name for path in Path().iterdir()] == ["a"]
