"""Each family's calls: slips that are forgiven, text that is no call, types, and what a grammar lets through."""

import random

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from relume.answers.parameters import Parameters
from relume.answers.tools import Tool
from relume.types.errors import InputError
from tests.answers.conftest import Model
from tests.answers.families import FAMILIES, GEMMA, GLM, GRANITE, HARMONY, HERMES, LFM, MINISTRAL, QWEN
from tests.support.server import make_tokenizer
from tests.support.work import assert_linear


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WEATHER = [Tool("weather", closed(city={"type": "string"}, days={"type": "integer"}))]
OSLO = ("weather", {"city": "Oslo", "days": 2})
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
own_notations = pytest.mark.parametrize("family", [QWEN, GLM, GEMMA, LFM], ids=["Qwen", "GLM", "Gemma", "LFM"])


@every_family
def test_a_thought_and_a_call_with_a_raw_tab_and_newline(model_of, family):
    text = family.thought + family.says(text="a\tb\nc")
    assert model_of(family).read(text, WEATHER) == ("Hm.", "", [("weather", {"city": "a\tb\nc", "days": 2})])


@every_family
def test_an_unknown_tool_or_a_call_cut_off_is_text(model_of, family):
    call = family.says(number="25")
    for text in (family.says("other"), call[: call.index("Oslo") + 2], call[: call.index("25") + 1]):
        assert model_of(family).read(text, WEATHER, stopped=False) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "right", "slip"),
    [
        (HERMES, "2}}", "2,},}"),
        (HERMES, "2}}", "2}"),
        (HERMES, "2}}", "2}}}"),
        (HERMES, '"', "'"),
        (HERMES, "}\n</tool_call>", ""),
        (QWEN, "Oslo\n</parameter>", "Oslo"),
        (QWEN, "2\n</parameter>", "2"),
        (QWEN, "\n</parameter>\n</function>", ""),
        (QWEN, "</function>\n", ""),
        (QWEN, "\n</tool_call>", ""),
        (QWEN, "<tool_call>\n", ""),
        (QWEN, "\n", ""),
        (QWEN, "<tool_call>", "<think><tool_call>"),
        (GLM, "</tool_call>", ""),
        (GLM, "2</arg_value>", "2"),
        (GLM, "<arg_", "\n<arg_"),
        (GEMMA, "2}", "2,}"),
        (GEMMA, "2}", "2"),
        (GEMMA, "<tool_call|>", ""),
        (GEMMA, '<|"|>', '"'),
        (LFM, "2)", "2, ),"),
        (LFM, ")]<|tool_call_end|>", ""),
        (LFM, '"', "'"),
        (HARMONY, "2}", "2,}<|end|>"),
        (HARMONY, "commentary", "analysis"),
        (HARMONY, "functions.", ""),
        (GRANITE, "}]", "}"),
        (GRANITE, "<|tool_call|>", ""),
        (MINISTRAL, "[ARGS]", ""),
    ],
)
def test_a_slip_loses_no_call(model_of, family, right, slip):
    assert right in family.says()
    assert model_of(family).read(family.says().replace(right, slip), WEATHER) == ("", "", [OSLO])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (QWEN, "a </parameter> b </tool_call> c"),
        (QWEN, f"Write:\n{QWEN.says()}\nThat is all."),
        (GLM, "a </arg_value> b"),
        (GEMMA, 'a"}<tool_call|>\\n'),
        (LFM, 'print("a", end="b")'),
    ],
)
def test_a_value_may_hold_the_tags_of_its_format(model_of, family, text):
    assert model_of(family).read(family.says(text=text), WEATHER)[2] == [("weather", {"city": text, "days": 2})]


def test_a_draft_of_a_call_stays_in_the_thought(model_of):
    for draft in (QWEN.says(text="Rome"), QWEN.says()[:50]):
        assert model_of(QWEN).read(f"<think>{draft}</think>So{QWEN.says()}", WEATHER) == (draft, "So", [OSLO])


def test_a_misplaced_call_counts_only_where_no_grammar_was_to_check_it(model_of):
    untagged = HERMES.says().splitlines()[1]
    for text in (untagged, f"```json\n{untagged}\n```"):
        assert model_of(HERMES).read(text, WEATHER) == ("", "", [OSLO])
        assert model_of(HERMES).read(text, WEATHER, enforced=True) == ("", text, [])
        assert model_of(HERMES).read(text + " is one way.", WEATHER) == ("", text + " is one way.", [])


def test_granite_s_tags_around_its_answer_are_dropped(model_of):
    model = model_of(GRANITE._replace(thought="<think></think> <response></response>"))
    assert model.read("<think>Hm.</think>\n<response>So.\n</response>", []) == ("Hm.", "So.", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "[1]", "[1]"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None,]", ["a", None]),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/number"}, "1e3", 1000),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": 5}, "words", "words"),
    ],
)
def test_a_bare_value_is_typed_by_the_schema(schema, text, value):
    typed = Parameters({"properties": {"x": schema}, "$defs": {"number": {"type": "number"}}}).typed("x", text)
    assert (typed, isinstance(typed, bool)) == (value, isinstance(value, bool))


@every_family
@pytest.mark.parametrize("has_tokens", [True, False])
def test_grammars(model_of, family, has_tokens):
    model, strict = model_of(family, has_tokens=has_tokens), [WEATHER[0]._replace(strict=True)]
    said = "<|channel|>final<|message|>" * (family is HARMONY)
    answers = [family.says(), family.says(number="2.5"), family.says("other"), said + "No.", said + "[7]"]
    for grammar, expected in [
        (model.grammar(WEATHER, required=True), [True, False, False, False, False]),
        (model.grammar(strict), [True, False, False, True, True]),
        (model.grammar(WEATHER, schema={"const": [7]}), [True, False, False, False, True]),
    ]:
        for thought in ("", family.thought):
            assert [model.accepts(grammar, thought + each) for each in answers] == expected


def test_without_a_format_of_its_own_a_model_may_write_a_list_or_as_hermes_does(tmp_path):
    model, call = Model(make_tokenizer(tmp_path)), HERMES.says().splitlines()[1]
    for text in (f"<tool_call>[\n{call},\n{call}\n]</tool_call>", f"{HERMES.says()}\n{HERMES.says()}"):
        assert model.read(text, WEATHER) == ("", "", [OSLO, OSLO])
        assert model.accepts(model.grammar(WEATHER, required=True), text)
        assert not model.accepts(model.grammar(WEATHER, parallel=False), text)


def test_a_strict_call_of_qwen_is_checked_also_without_its_opener(model_of):
    model, late = model_of(QWEN), "So: " + QWEN.says().removeprefix("<tool_call>\n")
    grammar = model.grammar([WEATHER[0]._replace(strict=True)])
    assert model.accepts(grammar, late)
    assert not model.accepts(grammar, late.replace("2", "two"))


_TREE = {"type": "object", "properties": {"v": {"type": "boolean"}, "next": {"$ref": "#/$defs/tree"}}}
VARIED = closed(
    text={"type": "string", "minLength": 2, "maxLength": 5},
    code={"type": "string", "pattern": r"^[A-C]\d/x$"},
    day={"type": "string", "format": "date"},
    size={"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"enum": ["big", None]}]},
    pair={"type": "array", "items": {"enum": ["a'b", 1, {"k": [True]}]}, "minItems": 2, "maxItems": 3},
    tree={"$ref": "#/$defs/tree"},
) | {"$defs": {"tree": _TREE}}


@own_notations
@pytest.mark.parametrize("has_tokens", [True, False])
def test_whatever_the_grammar_lets_through_is_read_as_a_valid_call(model_of, family, has_tokens):
    model, tools = model_of(family, has_tokens=has_tokens), [Tool("f", VARIED, strict=True)]
    validator = Draft202012Validator(VARIED, format_checker=Draft202012Validator.FORMAT_CHECKER)
    start = model.grammar(tools, prompt := model.encode(family.thought), required=True, parallel=False)
    for seed in range(3):
        grammar, tokens, choose = start.for_request(), [], random.Random(seed).choice
        while not grammar.exhausted:
            grammar.mask(row := np.zeros(model.tokenizer.vocab_size, np.float32), [])
            tokens.append(int(choose(np.flatnonzero(row == 0))))
            grammar.advance(tokens[-1])
        ((_, arguments),) = model.read(model.tokenizer.decode(tokens, skip_special_tokens=False), tools, prompt)[2]
        validator.validate(arguments)


@own_notations
def test_what_cannot_be_enforced_is_refused_only_for_a_strict_tool(model_of, family):
    model, tool = model_of(family), Tool("weather", closed(city={"type": "string", "pattern": r"\bO"}, days={}))
    assert model.accepts(model.grammar([tool], required=True), family.says())
    with pytest.raises(InputError, match=r"parameters of weather .* cannot be enforced"):
        model.grammar([tool._replace(strict=True)])


@pytest.mark.parametrize("family", [QWEN, GEMMA, LFM, HARMONY], ids=["Qwen", "Gemma", "LFM", "Harmony"])
def test_reading_is_linear(model_of, family):
    form, (head, tail) = model_of(family).form, family.says().split("Oslo")
    assert form.tool_format  # found before the work is counted
    for start, repeated in [(head, "a, b) "), (head, tail[:14] + "x"), ("", head), ("<think>", family.says() + "x")]:
        for size in (5, 10**6):

            def read(count, start=start, repeated=repeated, size=size):
                reader, text = form.reader((), WEATHER), start + repeated * count
                for at in range(0, len(text), size):
                    reader.read(text[at : at + size], final=False)
                reader.read("", final=True)

            assert_linear(read, "answers", size=6)
