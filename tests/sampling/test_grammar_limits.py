"""No schema, regex or grammar crashes the process, or holds up others for long."""

import itertools
import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from relume.sampling import grammar as grammar_module
from relume.sampling.grammar import Grammar, GrammarCompiler
from relume.sampling.structure import limits, trial
from relume.sampling.structure.source import translate
from relume.sampling.structure.stacks import on_stack
from relume.text.tokenizer import Tokenizer
from relume.types.abandonment import run_unless_abandoned
from relume.types.errors import BusyError, ConfigError, RelumeError
from relume.types.structured_output import StructuredOutputConfig as Structure
from tests.support.tiny_tokenizer import VOCAB_SIZE


@pytest.fixture
def compiler(tiny_llama):
    return GrammarCompiler(Tokenizer(tiny_llama))


def chained(length):
    links = [{"type": "object", "properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(length)]
    return {"$ref": "#/$defs/0", "$defs": dict(enumerate([*links, {"type": "null"}]))}


def terminals(length, rule):
    lines = [f"T{n}: {rule.replace('@', f'T{n + 1}')}" for n in range(length)]
    return "\n".join(["start: T0", *lines, f'T{length}: "z"'])


ON_A_SMALL_STACK = """
import json, sys, threading, numpy, relume
from relume.sampling.grammar import GrammarCompiler

def run():
    for fields in json.load(sys.stdin):
        try:
            compiler.compile(relume.StructuredOutputConfig(**fields)).mask(numpy.zeros(300, numpy.float32), [])
            print("ran")
        except relume.ConfigError as error:
            print(error)

compiler = GrammarCompiler(relume.Tokenizer(sys.argv[1]))
threading.stack_size(2**17)
thread = threading.Thread(target=run)
thread.start()
thread.join()
"""


def test_what_is_deep_is_run_or_refused_even_on_a_small_stack(tiny_llama):
    cases = [
        ({"json_schema": json.dumps(chained(1500))}, "ran"),
        ({"json_schema": '{"items": ' * 150 + "true" + "}" * 150}, "ran"),
        ({"json_schema": '{"items": ' * 5000 + "true" + "}" * 5000}, "nested more than 200 levels"),
        ({"json_schema": '{"anyOf": [{"$ref": "#"}, {"type": "null"}]}'}, "ran"),
        ({"regex": "(" * 100 + "a" + ")b?" * 100}, "ran"),
        ({"regex": "(" * 5000 + "a" + ")" * 5000}, "nested parentheses"),
        ({"grammar": terminals(1000, "@")}, "ran"),
        ({"grammar": terminals(50_000, "@")}, "64 MiB of stack"),
        ({"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000}, "nested too deeply"),
    ]
    command = [sys.executable, "-c", ON_A_SMALL_STACK, str(tiny_llama)]
    done = subprocess.run(command, input=json.dumps([case for case, _ in cases]), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (_, expected) in zip(done.stdout.splitlines(), cases, strict=True):
        assert expected in line


def test_a_dict_that_holds_itself_is_refused():
    schema = {}
    schema["items"] = schema["contains"] = schema
    with pytest.raises(ConfigError, match="nested more than 200 levels"):
        Structure(json_schema=schema)


NAMES = [f"p{number}" for number in range(8000)]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": dict.fromkeys(NAMES, True)}, "8,000 optional properties, but the limit is 2,400"),
        ({"properties": dict.fromkeys(NAMES, True), "required": NAMES}, "8,000 properties, but the limit is 5,000"),
        ({"patternProperties": dict.fromkeys(NAMES, True)}, "8,000 patternProperties, but the limit is 100"),
        ({"minItems": 10**9}, "minItems is 1000000000, but the limit is 100,000"),
        ({"enum": list(range(200_000))}, "more than 100,000 subschemas and enum values"),
        ({"allOf": [{"anyOf": [{"required": [name]}, {"minLength": 1}]} for name in NAMES[:40]]}, "more than 100,000"),
    ],
    ids=["optional", "required", "patterns", "items", "enum", "allOf of anyOf"],
)
def test_a_large_schema_is_refused_before_it_is_compiled(schema, cause):
    for kind, text in (("json_schema", json.dumps(schema)), ("grammar", f"start: %json {json.dumps(schema)}")):
        with pytest.raises(ValueError, match=cause):
            translate(kind, text)


def test_a_long_text_is_refused(compiler):
    with pytest.raises(ConfigError, match="4,194,305 characters, but the limit is 4,194,304"):
        compiler.compile(Structure(regex="a" * (2**22 + 1)))


SLOW = Structure(grammar=terminals(1500, "@ @"))  # it would take minutes


def test_a_slow_one_is_stopped_and_not_tried_again(compiler, monkeypatch):
    monkeypatch.setattr(limits, "QUICK_SECONDS", 0.01)
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.02)
    trials, run = [], trial._run
    monkeypatch.setattr(trial, "_run", lambda request: trials.append(request) or run(request))
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"takes more than 0\.02 seconds"):
            compiler.compile(SLOW)
    assert len(trials) == 2  # a quick and a slow one


def test_only_slow_ones_wait_for_a_slow_one(compiler, monkeypatch):
    monkeypatch.setattr(limits, "WAIT_SECONDS", 0)
    with trial._lanes(os.getpid())[1]:
        assert not compiler.compile(Structure(regex="a")).exhausted
        monkeypatch.setattr(limits, "QUICK_SECONDS", 0.01)
        with pytest.raises(BusyError, match="try again"):
            compiler.compile(SLOW)


def test_one_whose_request_has_ended_is_not_tried_nor_remembered_as_refused(compiler, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RelumeError, match="has ended"):
        patch.setattr(trial, "_run", lambda request: pytest.fail("it was tried"))
        run_unless_abandoned(lambda: compiler.compile(Structure(regex="a")), lambda: True)
    assert not compiler.compile(Structure(regex="a")).exhausted


def test_requests_with_one_grammar_do_not_share_their_place_in_it(compiler):
    (a,) = compiler._tokenizer.encode_ids("a", False)
    first = compiler.compile(Structure(regex="a"))
    first.advance(a)
    assert first.exhausted and not compiler.compile(Structure(regex="a")).exhausted


def test_without_a_python_to_start_it_is_compiled_here_with_a_warning(compiler, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    assert not compiler.compile(Structure(regex="a")).exhausted
    assert "compiled without limits" in caplog.text


def test_masks_that_stay_slow_end_their_request(compiler, monkeypatch):
    grammar, clock = compiler.compile(Structure(regex=".*")), itertools.count(step=0.225)
    monkeypatch.setattr(grammar_module, "thread_time", lambda: next(clock))
    for _ in range(9):
        grammar.copy().mask(np.zeros(VOCAB_SIZE, np.float32), [])
    assert grammar.mask_seconds == pytest.approx(0.225 * (1 - 0.75**9))
    with pytest.raises(ConfigError, match="more than 25 ms a token"):
        grammar.mask(np.zeros(VOCAB_SIZE, np.float32), [])


def test_the_step_gives_up_on_a_mask_that_does_not_come(compiler, monkeypatch):
    release = threading.Event()

    class Stuck:
        def is_accepting(self):
            return False

        def compute_bitmask(self):
            while not release.is_set():
                pass

    monkeypatch.setattr(limits, "LONGEST_MASK_SECONDS", 0.01)
    source = translate("json_schema", '{"pattern": "((a{99}){99}){99}"}')
    grammar = Grammar(Stuck(), compiler._vocabulary, source)
    try:
        with pytest.raises(ConfigError, match="one token takes more than"):
            grammar.mask(np.zeros(VOCAB_SIZE, np.float32), [])
    finally:
        release.set()


@pytest.mark.skipif(sys.platform == "darwin", reason="a thread's clock cannot be read from another")
def test_a_mask_is_not_charged_for_the_work_of_other_threads():
    def keep_busy():
        while time.thread_time() < 0.2:
            pass

    def wait_for_a_busy_thread():
        (busy := threading.Thread(target=keep_busy)).start()
        busy.join()
        return "mask"

    assert on_stack(2**20, wait_for_a_busy_thread, seconds=0.05) == "mask"
