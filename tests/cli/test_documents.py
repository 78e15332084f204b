"""`relume generate --file`, and standard input that is left unread."""

import os
from contextlib import ExitStack

import pytest

import relume
from relume.cli import documents
from relume.cli.main import main

SHORT = ("--max-new-tokens", 8, "--threads", 1)


@pytest.fixture(scope="module")
def pipe(tiny_llama):
    return relume.LLMPipeline(tiny_llama, threads=1, generation_config=relume.GenerationConfig(max_new_tokens=8))


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        (["Why?", "--file", "a b.txt"], "One\nTwo\n\nWhy?"),
        (["--file", "~/a b.txt"], "One\nTwo"),
        (["Why?", "--file", "-"], "Piped\n\nWhy?"),
        (["Why?", "--file", "-", "--file", "a b.txt"], "standard input:\nPiped\n\na b.txt:\nOne\nTwo\n\nWhy?"),
    ],
)
def test_files_come_before_the_question(relume_command, tiny_llama, pipe, tmp_path, monkeypatch, arguments, prompt):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a b.txt").write_bytes(b"\xef\xbb\xbfOne\r\nTwo\r\n")
    done = relume_command("generate", tiny_llama, *arguments, *SHORT, stdin=b"Piped\n")
    expected = pipe.generate([prompt])
    assert (done.status, done.out) == (0, f"{expected}\n")
    assert f"prompt: {expected.perf_metrics.get_num_input_tokens()} tokens" in done.err


def test_a_document_is_plain_text_even_without_the_template(relume_command, tiny_llama, pipe):
    tokenizer = pipe.get_tokenizer()
    ending = tokenizer.get_eos_token()
    plain = len(tokenizer.encode_with_types([ending])[0])
    assert plain > len(tokenizer.encode_ids(ending))
    done = relume_command("generate", tiny_llama, "--raw", "--file", "-", *SHORT, stdin=ending.encode())
    assert f"prompt: {plain} tokens" in done.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"%PDF-1.4\n1 0 obj", "doc is a PDF"),
        (b"PK\x03\x04\x14\x00", "doc is a Word"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "doc is a Word"),
        (b"\x89PNG\r\n", "--image"),
        (b"caf\xe9", "doc is not UTF-8"),
        ("Hi".encode("utf-16"), "doc is not UTF-8"),
        (b"\x7fELF\0", "NUL"),
        (b" \r\n", "doc is empty"),
        (b"x" * 101, "doc holds over 100 characters"),
        (b"x" * 51, "100 characters in all"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_sought(relume_command, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(documents, "MAX_PROMPT", 100)
    if content:
        (tmp_path / "doc").write_bytes(content)
    done = relume_command("generate", "absent.gguf", "Why?", *("--file", tmp_path / "doc") * 2)
    assert done.status == 1 and message in done.err and done.err.count("\n") == 1


def test_standard_input_is_read_once(relume_command):
    assert "only once" in relume_command("generate", "absent.gguf", "--file", "-", "--file", "-").err


@pytest.fixture
def ask(tiny_llama, monkeypatch, capsys):
    """Returns the notes of a question that is asked with this file or descriptor as standard input."""
    with ExitStack() as stack:

        def run(source, *options):
            monkeypatch.setattr("sys.stdin", source and stack.enter_context(open(source)))  # noqa: PTH123
            assert main(["generate", str(tiny_llama), "Why?", *map(str, (*SHORT, *options))]) == 0
            return capsys.readouterr().err

        yield run


def test_unread_input_is_reported_and_left_for_the_script(ask, tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"next line\n")
    os.close(writer)
    (path := tmp_path / "lines").write_bytes(b"next line\n")
    for descriptor in (reader, os.open(path, os.O_RDONLY)):
        assert ask(os.dup(descriptor)).count("warning: the text on standard input is not read; give --file -") == 1
        assert os.read(descriptor, 100) == b"next line\n"
        assert "--file" not in ask(descriptor)  # now at its end
    assert "--file" not in ask(path, "--file", path) + ask(os.devnull) + ask(None)


def test_a_schema_from_standard_input_counts_as_read(ask, tmp_path):
    schema = '{"type": "boolean"' + " " * 300 + "}"
    (path := tmp_path / "schema").write_text(schema)
    assert "is not read" not in ask(path, "--json-schema", path)
    assert "is not read" in ask(path, "--json-schema", schema)


def test_a_silent_pipe_is_not_waited_for_and_a_late_one_is_noticed(ask, monkeypatch):
    reader, writer = os.pipe()
    notes = ask(os.dup(reader))
    assert "has sent nothing so far" in notes and "warning" not in notes
    monkeypatch.setattr("relume.cli.generate.show_answer", lambda piece: os.write(writer, b"late"))
    assert ask(reader).count("is not read") == 1
    os.close(writer)
