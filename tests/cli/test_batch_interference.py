"""What happens to a batch's files while it runs."""

import os
import subprocess
import sys

import pytest

from relume.cli.batch.writing import OutputFile

ROWS = "".join(f"Question {number} {'é' * 40}\n" for number in range(6))


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "prompts.txt").write_text(ROWS, encoding="utf-8")
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(relume_command, tiny_llama, source, out, monkeypatch):
    def run(event=None, after=2, output=out):
        write = OutputFile.write

        def write_and_interfere(self, row, answer):
            write(self, row, answer)
            if event and row.number == after:
                event()

        with monkeypatch.context() as patch:
            patch.setattr(OutputFile, "write", write_and_interfere)
            options = ["--max-new-tokens", 2, "--threads", 1, "--concurrency", 1]
            return relume_command("batch", tiny_llama, source, "-o", output, *options)

    return run


@pytest.fixture
def whole(batch, tmp_path):
    assert batch(output=tmp_path / "whole.jsonl").status == 0
    return (tmp_path / "whole.jsonl").read_bytes()


def replace(path, data):
    (new := path.with_suffix(".new")).write_bytes(data)
    new.replace(path)


INPUT_EVENTS = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut in a character": lambda path: os.truncate(path, path.stat().st_size - 2),
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b"5", b"7")),
    "added to": lambda path: path.write_bytes(path.read_bytes() + b"More\n"),
    "replaced": lambda path: replace(path, b"Other\n"),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("after", [2, 6])
@pytest.mark.parametrize("event", INPUT_EVENTS)
def test_a_changed_input_stops_the_run_which_can_go_on(batch, whole, source, out, event, after):
    stopped = batch(lambda: INPUT_EVENTS[event](source), after)
    assert stopped.status == 1 and f"{source} " in stopped.err and "while the batch ran" in stopped.err
    assert out.read_bytes().count(b"\n") >= after
    source.write_text(ROWS, encoding="utf-8")
    assert batch().status == 0 and out.read_bytes() == whole


def test_an_input_that_is_saved_again_unchanged_does_no_harm(batch, whole, source, out):
    assert batch(lambda: replace(source, source.read_bytes())).status == 0 and out.read_bytes() == whole


@pytest.mark.parametrize("after", [2, 6])
@pytest.mark.parametrize("event", [os.unlink, lambda path: replace(path, b"Mine")], ids=["deleted", "replaced"])
def test_the_rows_of_a_lost_output_are_rescued(batch, whole, out, event, after):
    stopped = batch(lambda: event(out), after)
    (rescued,) = out.parent.glob("out-rescued-*.jsonl")
    assert stopped.status == 1 and f"saved in {rescued}" in stopped.err
    assert rescued.read_bytes().count(b"\n") >= after
    assert not out.exists() or out.read_bytes() == b"Mine"
    assert batch(output=rescued).status == 0 and rescued.read_bytes() == whole


def test_an_output_that_is_cut_or_edited_stops_the_run(batch, whole, out):
    stopped = batch(lambda: os.truncate(out, 30))
    assert stopped.status == 1 and f"{out} was changed by another program" in stopped.err
    assert batch().status == 0 and out.read_bytes() == whole
    out.unlink()
    assert batch(lambda: out.write_bytes(out.read_bytes().replace(b"text", b"TEXT"))).status == 1


def test_a_nul_is_called_by_its_name(batch, source, relume_command, tiny_llama):
    source.write_bytes(b"messages\nb\0c\n")
    assert "has a NUL character in line 2" in batch().err
    assert "has a NUL character" in relume_command("generate", tiny_llama, stdin=b"a\0b").err
    assert "has a NUL character" in relume_command("generate", tiny_llama, "Hi", "--chat-template", source).err


def test_a_file_that_cannot_grow_is_named(batch, whole, tiny_llama, source, out):
    limited = "import resource, sys; from relume.cli.main import main; "
    limited += "resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600)); sys.exit(main())"
    arguments = ["batch", tiny_llama, source, "-o", out, "--max-new-tokens", "2", "--no-cache"]
    done = subprocess.run([sys.executable, "-B", "-c", limited, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, f"error: {out}: File too large\n")
    assert batch().status == 0 and out.read_bytes() == whole


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a device that is always full")
def test_a_full_standard_output_is_named():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run([sys.executable, "-m", "relume", "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"error: standard output: No space left on device\n")
