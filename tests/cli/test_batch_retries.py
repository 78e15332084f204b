"""`--retry-errors`: a change to the input costs only the rows that it touches."""

import json

import pytest

from relume.cli.batch import realigning
from relume.cli.batch.records import RowResult
from relume.cli.batch.running import Answerer
from relume.cli.batch.writing import OutputFile

RETRY = "--retry-errors"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(relume_command, tiny_llama, tmp_path, out, monkeypatch):
    """A row is a letter, which is its prompt; "!" has none. `asked` lists the rows that went to the model."""

    def run(letters, *options, output=out, ids=False, failing="", limit=3):
        rows = [{"prompt": None if each == "!" else each} | ({"id": each.lower()} if ids else {}) for each in letters]
        (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        asked, start = [], Answerer._start

        def spy(self, row):
            asked.append(row.prompt or "!")
            return RowResult(error="out of memory") if asked[-1] in failing else start(self, row)

        with monkeypatch.context() as patch:
            patch.setattr(Answerer, "_start", spy)
            short = "--max-new-tokens", limit, "--threads", 1, "--concurrency", 1
            done = relume_command("batch", tiny_llama, source, "-o", output, *short, *options)
        done.asked = "".join(asked)
        return done

    return run


@pytest.fixture
def afresh(batch, tmp_path):
    def run(*arguments, **options):
        assert batch(*arguments, output=tmp_path / "afresh.jsonl", **options).status == 0
        return (tmp_path / "afresh.jsonl").read_bytes()

    return run


def test_failed_rows_are_tried_again_only_on_request(batch, afresh, out):
    sampled = "--temperature", 1
    batch("abcd", *sampled, failing="bd")
    again = batch("abcd", *sampled)
    assert again.asked == "" and "2 of them failed" in again.err
    done = batch("abcde", *sampled, RETRY)
    assert done.asked == "bde" and "them failed" not in done.err and out.read_bytes() == afresh("abcde", *sampled)


def test_a_mended_row_is_answered_without_any_option(batch, afresh, out):
    batch("a!c")
    out.chmod(0o600)
    assert batch("abc").asked == "b" and out.read_bytes() == afresh("abc")
    assert out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize(
    ("letters", "asked", "gone"),
    [
        pytest.param("abac", "", None, id="failed row deleted"),
        pytest.param("xabyacz", "xyz", None, id="inserted"),
        pytest.param("cbaa", "", None, id="sorted"),
        pytest.param("aabac", "a", None, id="copied"),
        pytest.param("aa", "", "rows 2, 5", id="deleted"),
        pytest.param("aB!ac", "B!", "row 2", id="edited"),
    ],
)
def test_a_change_costs_only_its_rows(batch, afresh, out, ids, letters, asked, gone):
    batch("ab!ac", ids=ids)
    before = out.read_bytes()
    refused = batch(letters, ids=ids)
    assert (refused.status, out.read_bytes()) == (1, before) and RETRY in refused.err
    done = batch(letters, RETRY, ids=ids)
    assert (done.status, done.asked) == (0, asked) and out.read_bytes() == afresh(letters, ids=ids)
    assert [copy.read_bytes() for copy in out.parent.glob("out-before-*.jsonl")] == ([before] if gone else [])
    assert not gone or f"changed or deleted what was {gone}." in done.err


def test_a_retry_refuses_another_input_and_other_options(batch, out, monkeypatch):
    batch("ab!")
    before = out.read_bytes()
    assert "no row of" in batch("xy!", RETRY).err
    assert "other options" in batch("ab!", RETRY, "--system", "Be brief.").err
    assert "other options" in batch("ab!", RETRY, limit=2).err
    monkeypatch.setattr(realigning, "_MAX_TRIALS", 3)
    assert "too many rows" in batch("xab", RETRY).err
    assert out.read_bytes() == before
    out.write_bytes(before.replace(b'"row":2,', b""))
    assert "damaged after row 1" in batch("ab!", RETRY).err


def test_a_higher_limit_finishes_only_the_answers_that_were_cut_off(batch, afresh, out):
    letters, options = "abcdefgh", ("--regex", "x|yz{40}", "--temperature", 5)
    batch(letters, *options)
    records = map(json.loads, out.read_bytes().splitlines())
    cut_off = "".join(each for each, record in zip(letters, records, strict=True) if record["text"] != "x")
    assert 0 < len(cut_off) < len(letters)
    assert f"--max-new-tokens needs {RETRY}" in batch(letters, *options, limit=60).err
    assert batch(letters, *options, RETRY, limit=60).asked == cut_off
    assert out.read_bytes() == afresh(letters, *options, limit=60)


@pytest.mark.parametrize("torn", [b"", b'{"relume_re', b"\0\0"])
def test_a_crash_in_the_middle_of_a_retry_loses_nothing(batch, afresh, out, monkeypatch, torn):
    batch("abcd", failing="bcd")
    before, write = out.read_bytes(), OutputFile.write

    def write_and_crash(self, row, answer):
        write(self, row, answer)
        if row.number == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "write", write_and_crash)
        stopped = batch("abcd", RETRY)
    assert stopped.status == 130 and "same command again" in stopped.err
    journal = out.with_name("out.jsonl.retry")
    assert out.read_bytes() == before
    journal.write_bytes(entries := journal.read_bytes() + torn)
    assert batch("abcd", RETRY).asked == "d" and not journal.exists()
    journal.write_bytes(entries)  # as after a crash just before it was deleted
    assert batch("abcd", RETRY).asked == "" and out.read_bytes() == afresh("abcd")


def test_a_file_that_only_has_the_journals_name_is_left_alone(batch, out):
    (mine := out.with_name("out.jsonl.retry")).write_text("My notes")
    assert "move it away" in batch("a").err and mine.read_text() == "My notes"
