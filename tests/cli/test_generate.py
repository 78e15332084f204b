import re
import signal
import subprocess
import sys

import pytest

import relume
from tests.support.tiny_models import tiny_model

SHORT = ("--max-new-tokens", 8, "--threads", 1)


@pytest.fixture(scope="module")
def pipe(tiny_llama):
    return relume.LLMPipeline(tiny_llama, threads=1, generation_config=relume.GenerationConfig(max_new_tokens=8))


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ([], {}),
        (["--raw"], {"apply_chat_template": False}),
        (["--temperature", 0], {}),
        (["--temperature", 2, "--seed", 5], {"do_sample": True, "temperature": 2, "rng_seed": 5}),
        (["--top-k", 9, "--seed", 0], {"do_sample": True, "top_k": 9}),
        (["--regex", "yes|no"], {"structured_output_config": relume.StructuredOutputConfig(regex="yes|no")}),
        (["--prompt-lookup"], {}),
        (["--no-prompt-lookup"], {}),
    ],
)
def test_the_text_is_the_librarys(relume_command, tiny_llama, pipe, options, fields):
    done = relume_command("generate", tiny_llama, "Hello", *SHORT, *options)
    assert (done.status, done.out) == (0, pipe.generate("Hello", **fields) + "\n")
    assert re.search(r"prompt: \d+ tokens in .* answer: \d+ tokens", done.err)


def test_a_prompt_from_standard_input_as_windows_saves_it(relume_command, tiny_llama, pipe):
    done = relume_command("generate", tiny_llama, "--system", "Be brief.", *SHORT, stdin=b"\xef\xbb\xbfHi\r\nHo\r\n")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\nHo"}]
    assert done.out == f"{pipe.generate(chat)}\n"


def test_the_cache_is_on_by_default_and_says_when_it_writes(relume_command, tiny_llama, private_cache_dir, tmp_path):
    def notes(*options):
        return relume_command("generate", tiny_llama, "Hello", *SHORT, *options).err

    assert "Wrote" not in notes("--no-cache") and not list(private_cache_dir.iterdir())
    assert str(private_cache_dir) in notes()
    assert "Wrote" not in notes()
    assert "cache hit" in notes("--verbose")
    assert str(tmp_path) in notes("--cache-dir", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "message"),
    [
        (["Hi", "--temprature", "1"], b"", 2, "--temperature"),
        (["Hi", "--threads", "0"], b"", 2, "--threads"),
        (["Hi", "--top-p", "nan"], b"", 1, "finite"),
        (["Hi", "--temperature", "0", "--top-p", "0.5"], b"", 1, "need sampling"),
        (["Hi", "--raw", "--system", "x"], b"", 1, "leave out --raw"),
        (["Hi", "--json-schema", "absent.json"], b"", 1, "absent.json: No such file"),
        (["Hi", "--json-schema", "{oops"], b"", 1, "not valid JSON"),
        (["Hi", "--regex", "("], b"", 1, "regex"),
        (["Hi", "--device", "TPU"], b"", 1, "TPU"),
        (["Hi", "--max-context", "4"], b"", 1, "holds 4"),
        (["caf\udce9"], b"", 1, "Unicode|UTF-8|surrogate"),
        ([], b"\n", 1, "empty"),
        ([], b"caf\xe9", 1, "not UTF-8"),
        ([], "Hi".encode("utf-16-le"), 1, "has a NUL character"),
    ],
)
def test_a_mistake_gets_one_line(relume_command, tiny_llama, arguments, stdin, status, message):
    done = relume_command("generate", tiny_llama, "--no-cache", *arguments, stdin=stdin)
    assert (done.status, done.out) == (status, "")
    assert re.fullmatch(f"error: .*({message}).*\n", done.err)


def test_help_and_version(relume_command):
    assert relume_command("--version").out == f"relume {relume.__version__}\n"
    assert all(command in relume_command().out for command in ("generate", "chat", "batch", "info", "cache"))


@pytest.mark.parametrize(
    ("act", "status"),
    [(lambda process: process.stdout.close(), 141), (lambda process: process.send_signal(signal.SIGINT), 130)],
    ids=["closed pipe", "ctrl-c"],
)
def test_being_cut_off_is_quiet(tmp_path, act, status):
    model = tiny_model(max_position_embeddings=100_000).save(tmp_path / "model")
    command = [sys.executable, "-m", "relume", "generate", model, "Hi", "--no-cache", "--regex", "[a-z]{90000}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        act(process)
        assert (process.stderr.read().strip(), process.wait()) == (b"", status)


def test_thinking_cannot_be_set_where_it_would_do_nothing(relume_command, tiny_llama):
    for flags, words in (([], "has no switch for thinking"), (["--raw"], "leave out --raw")):
        done = relume_command("generate", tiny_llama, "Hi", "--no-thinking", *flags)
        assert (done.status, done.out) == (1, "")
        assert words in done.err


def test_the_reasoning_effort_reaches_the_template(relume_command, tiny_llama, pipe, tmp_path):
    (template := tmp_path / "effort.jinja").write_text("{{ reasoning_effort }}: {{ messages[0].content }}")
    options = ("--reasoning-effort", "high", *SHORT)
    expected = pipe.generate("high: Hi", apply_chat_template=False) + "\n"
    for command in ("generate", "chat"):
        assert relume_command(command, tiny_llama, "--chat-template", template, *options, stdin=b"Hi").out == expected
        assert "takes no reasoning effort" in relume_command(command, tiny_llama, *options, stdin=b"Hi").err
