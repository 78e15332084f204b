"""`--chat-template`, and what the commands do for a model that has none."""

import json
from dataclasses import replace

import pytest

from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

SHORT = ("--max-new-tokens", 6)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """`tiny_llama_gguf` without its template."""
    return replace(to_gguf(tiny_model()), chat_template="").save(tmp_path_factory.mktemp("bare") / "bare.gguf")


@pytest.fixture
def template(tmp_path):
    (file := tmp_path / "template.jinja").write_text(CHAT_TEMPLATE)
    return file


def test_going_raw_is_said_unless_it_was_asked_for(relume_command, bare, tiny_llama_gguf):
    ran, raw = (relume_command("generate", bare, "Hi", *SHORT, *flags) for flags in ([], ["--raw"]))
    assert (ran.out, "has no chat template" in ran.err, "template" in raw.err) == (raw.out, True, False)
    assert "template" not in relume_command("generate", tiny_llama_gguf, "Hi", *SHORT).err
    assert "leave out --system, or give --chat-template" in relume_command("generate", bare, "Hi", "--system", "x").err


@pytest.mark.parametrize(
    "content",
    [
        CHAT_TEMPLATE.encode(),
        (CHAT_TEMPLATE + "\n\n  \n").replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps({"chat_template": CHAT_TEMPLATE}, indent=2).encode(),
        json.dumps(CHAT_TEMPLATE).encode(),
    ],
    ids=["plain", "windows", "json", "copied out of json"],
)
def test_a_file_serves_as_the_models_own_template(relume_command, bare, tiny_llama_gguf, template, content):
    template.write_bytes(content)
    expected = relume_command("generate", tiny_llama_gguf, "Hi", *SHORT).out
    assert expected != relume_command("generate", bare, "Hi", *SHORT).out
    assert relume_command("generate", bare, "Hi", *SHORT, "--chat-template", template).out == expected
    assert relume_command("chat", bare, *SHORT, "--chat-template", template, stdin=b"Hi\n").out == expected


def test_a_batch_goes_on_only_with_the_same_template(relume_command, bare, tiny_llama_gguf, template, tmp_path):
    def run(model, name, *options):
        return relume_command("batch", model, prompts, "-o", tmp_path / name, *SHORT, *options)

    (prompts := tmp_path / "prompts.txt").write_text("Hi\n")
    assert "has no chat template" in run(bare, "raw").err
    run(tiny_llama_gguf, "own")
    run(bare, "given", "--chat-template", template)
    raw, own, given = (json.loads((tmp_path / name).read_text())["text"] for name in ("raw", "own", "given"))
    assert raw != own == given
    template.write_text(CHAT_TEMPLATE + "Well,")
    assert "other options" in run(bare, "given", "--chat-template", template).err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "takes a file"),
        (b"", "never uses `messages`"),
        (b"{{ if .System }}{{ .System }}{{ end }}", "never uses `messages`"),
        (b"\n{% for message in messages %}{% endif %}", "not valid Jinja (line 2"),
        (CHAT_TEMPLATE.encode("utf-16"), "not UTF-8"),
        (b'"chat_template": "{{ messages }}",', "not valid JSON"),
        (b"```jinja\n{{ messages }}\n```", "Markdown"),
        (b"<!DOCTYPE html><pre>{{ messages }}</pre>", "web page"),
        (b'{"messages": []}', 'no single "chat_template"'),
        (b'{"chat_template": "messages', "not valid JSON"),
    ],
)
def test_a_bad_file_costs_no_load(relume_command, tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    ran = relume_command("generate", "./absent.gguf", "Hi", "--chat-template", tmp_path / "file")
    assert (ran.status, ran.err.count("\n"), message in ran.err) == (1, 1, True)


def test_raw_takes_no_template(relume_command, bare, template):
    assert "not both" in relume_command("generate", bare, "Hi", "--raw", "--chat-template", template).err
