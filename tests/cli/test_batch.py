import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import relume
from relume.cli.batch.reading import InputRow
from relume.cli.batch.running import Answerer
from relume.cli.batch.writing import open_output
from relume.cli.options import ChatOptions
from relume.runtime.core import Core
from relume.runtime.properties import Properties
from tests.support.tiny_models import tiny_model

SAMPLES = Path(__file__).parent / "samples"
OPTIONS = ["--max-new-tokens", "6", "--temperature", "1", "--threads", "1"]


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("Hello\nWhy is the sky blue?\nHello\n")
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(relume_command, tiny_llama, prompts, out):
    def run(*options, model=tiny_llama, source=prompts, output=out):
        return relume_command("batch", model, source, "-o", output, *OPTIONS, *options)

    return run


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_answers_are_the_librarys_in_order_and_bad_rows_stand_alone(batch, tiny_llama, tmp_path, out):
    own = [{"role": "system", "content": "Its own."}, {"role": "user", "content": "Hi"}]
    rows = [
        {"id": "x\ud83d", "prompt": "Hi"},
        {"prompt": "long " * 3000},
        {"messages": [5]},
        {"id": 0, "messages": own},
    ]
    (source := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = batch("--system", "Be brief.", "--concurrency", 2, source=source)
    assert done.status == 0 and "4 rows" in done.err and "2 of them" in done.err

    pipe, chats = relume.LLMPipeline(tiny_llama), {0: [{"role": "system", "content": "Be brief."}, own[1]], 3: own}
    texts = {
        seed: str(pipe.generate(chat, max_new_tokens=6, do_sample=True, rng_seed=seed)) for seed, chat in chats.items()
    }
    written = records(out)
    assert [(each["id"], each["text"]) for each in written] == [
        ("x\ud83d", texts[0]),
        (2, None),
        (3, None),
        (0, texts[3]),
    ]
    assert [each["error"] is None for each in written] == [True, False, False, True]
    assert "2048" in written[1]["error"]


def test_a_schema_from_a_file_and_a_bad_one(batch, tmp_path, out):
    (schema := tmp_path / "schema.json").write_text('{"type": "nonsense"}')
    assert batch("--json-schema", schema).status == 1 and not records(out)
    schema.write_text('{"enum": [1, 2]}', encoding="utf-8-sig")
    assert batch("--json-schema", schema).status == 0
    assert [json.loads(each["text"]) in (1, 2) for each in records(out)] == [True] * 3


def test_an_input_without_prompts_leaves_no_output(batch, tmp_path, out):
    (source := tmp_path / "rows.jsonl").write_text('{"question": "Why?"}')
    done = batch(source=source)
    assert done.status == 1 and "--column" in done.err and not out.exists()
    assert batch("--column", "question", source=source).status == 0


def test_it_goes_on_from_any_byte(batch, out):
    batch()
    whole = out.read_bytes()
    end = whole.index(b"\n")
    for cut in (0, 1, 20, end, end + 1, end + 5, len(whole) - 1, len(whole)):
        for tail in (b"", b"\0" * 9) if cut else (b"",):
            out.write_bytes(whole[:cut] + tail)
            assert (batch("--concurrency", 1).status, out.read_bytes()) == (0, whole)


def test_a_random_seed_gives_other_answers_and_still_goes_on(batch, out, tmp_path):
    options, other = ("--seed", -1, "--temperature", 2), tmp_path / "other.jsonl"
    assert batch(*options).status == batch(*options, output=other).status == batch(*options).status == 0
    assert records(out) != records(other)


def test_rows_added_to_the_input_are_answered(batch, prompts, out):
    batch()
    before = out.read_bytes()
    prompts.write_bytes(prompts.read_bytes().replace(b"\n", b"\r\n") + b"One more")
    assert "3 of 4" in batch().err
    assert out.read_bytes().startswith(before) and len(records(out)) == 4


def test_a_killed_run_loses_and_doubles_no_row(batch, tiny_llama, prompts, out, tmp_path):
    prompts.write_text("".join(f"Count to {number}\n" for number in range(300)))
    command = [sys.executable, "-m", "relume", "batch", tiny_llama, prompts, "-o", out, "--concurrency", "1", *OPTIONS]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.001)
        process.kill()
    assert batch().status == batch(output=tmp_path / "unbroken.jsonl").status == 0
    assert out.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


def test_it_refuses_to_go_on_with_anything_else(batch, prompts, out, tmp_path):
    batch()
    whole = out.read_bytes()
    lines = whole.splitlines(keepends=True)

    def refusal(content, *options, **paths):
        out.write_bytes(content)
        done = batch(*options, **paths)
        assert (done.status, out.read_bytes()) == (1, content)
        return done.err

    torn = whole[:-9]
    assert "other options" in refusal(torn, "--seed", 1)
    assert "other options" in refusal(torn, "--kv-cache-type", "u8")
    assert "other options" in refusal(torn, "--system", "Be brief.")
    assert "other options" in refusal(torn, "--reasoning-effort", "low")
    assert "another model" in refusal(torn, model=tiny_model(seed=1).save(tmp_path / "other"))
    assert "lost or gained rows" in refusal(lines[0] + lines[2])
    assert "damaged after row 1" in refusal(lines[0] + b"oops\n" + lines[2])
    assert "upgrade" in refusal(whole.replace(b'"relume_batch":1', b'"relume_batch":2'))
    for foreign in (b"My notes", b'{"id": 1}\n', b"[1]\n", b"\xff\xd8\xff", b"\0\0\0"):
        assert "not the output of a batch" in refusal(foreign)
    with open_output(out, "", ""):
        assert "another batch is writing" in refusal(whole)
    prompts.write_text("Hello\nChanged\nHello\n")
    assert "row 2 differs" in refusal(whole)
    prompts.write_text("Hello\n")
    assert "more rows than the input" in refusal(whole)
    assert batch(output=prompts).status == 1 and prompts.read_text() == "Hello\n"


def test_a_file_of_format_1_is_still_recognised(relume_command, tmp_path, out):
    """The sample must never change. With all its rows there, the model is only hashed and can be a stand-in."""
    (model := tmp_path / "model.gguf").write_bytes(b"weights")
    shutil.copy(SAMPLES / "batch-1-output.jsonl", out)
    options = [
        "--system",
        "Be brief.",
        "--max-new-tokens",
        24,
        "--temperature",
        0.5,
        "--stop",
        "END",
        "--quantize",
        "q8_0",
    ]
    options += ["--json-schema", '{"type": "string", "maxLength": 30}']
    done = relume_command("batch", model, SAMPLES / "batch-1-input.jsonl", "-o", out, *options)
    assert done.status == 0 and "already holds 3 of 3 rows" in done.err


def test_only_a_bounded_number_of_rows_is_read_ahead(tiny_llama):
    answerer = Answerer(Core.load(tiny_llama, Properties()), {"max_new_tokens": 20}, ChatOptions(), raw=False)
    rows = iter([InputRow(1, 1, "Hello"), *(InputRow(number, number, None, "bad") for number in range(2, 1000))])
    first, _ = next(answerer.answers(rows, concurrency=2))
    assert (first.number, next(rows).number) == (1, 33)
