import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relume.answers.formats import HERMES, LLAMA, MARKERS, MISTRAL, MISTRAL_NAME_FIRST, THINK, TOOL_FORMATS
from relume.answers.reader import AnswerReader, Parts
from relume.answers.tools import ToolCall

F, G = ToolCall("f", '{"x": "é</tool_call>"}'), ToolCall("g", "{}")
F_JSON, G_JSON = '{"name": "f", "arguments": {"x": "\\u00e9</tool_call>"}}', '{"name": "g", "parameters": {}}'


def read(form, pieces, names=("f", "g"), thinking=False):
    reader, whole = AnswerReader(form, {name: {} for name in names}, THINK, thinking), Parts()
    for index, piece in enumerate(pieces, 1):
        parts = reader.read(piece, final=index == len(pieces))
        whole = Parts(whole.reasoning + parts.reasoning, whole.content + parts.content, whole.calls + parts.calls)
    return whole


@pytest.mark.parametrize(
    ("form", "text", "parts"),
    [
        (HERMES, f"<tool_call>\n{F_JSON}\n</tool_call>\n<tool_call>{G_JSON}</tool_call>\n", Parts(calls=[F, G])),
        (HERMES, f"Let me see.\n\n<tool_call>{F_JSON}", Parts("", "Let me see.", [F])),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{}"}</tool_call> Done', Parts("", "Done", [G])),
        (HERMES, f"A <tool_call> is <tool_call>{G_JSON}</tool_call>", Parts("", "A <tool_call> is", [G])),
        (HERMES, f"<think>\n<tool_call>?\n</think>\n\n<tool_call>{G_JSON}</tool_call>", Parts("<tool_call>?", "", [G])),
        (HERMES, "<think>\n\n</think>\n\nHi </think> \n", Parts("", "Hi </think> \n")),
        (HERMES, "<think>cut off </thi", Parts("cut off </thi")),
        (LLAMA, f" {G_JSON}; {F_JSON}", Parts(calls=[G, F])),
        (LLAMA, f"<|python_tag|>{G_JSON}", Parts(calls=[G])),
        (MISTRAL, f"[TOOL_CALLS] [{F_JSON}, {G_JSON}]", Parts(calls=[F, G])),
        (MISTRAL_NAME_FIRST, "Hm[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}", Parts("", "Hm", [G, G])),
    ],
)
def test_parts(form, text, parts):
    assert read(form, [text]) == read(form, [*text, ""]) == parts


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, ' Well\n<tool_call>\n{"name": "f", "arguments": {"x": '),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": ["f"]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        (HERMES, "<tool_call>" + "[" * 2000),
        (HERMES, f"<tool_call>{G_JSON} and more"),
        (HERMES, "Not first: <think>a</think> <tool_ \n"),
        (LLAMA, '\n{"name": "f"}'),
        (LLAMA, f"For example {G_JSON}"),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL, '[TOOL_CALLS][{"name": "g"}, 5]'),
    ],
)
def test_what_does_not_parse_is_text_to_the_letter(form, text):
    assert read(form, [text]) == read(form, [*text, ""]) == Parts(content=text)


def test_words_on_either_side_of_a_call_stay_apart():
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    said = [read(HERMES, [text]).content for text in (f"So.{call}{call}\nDone", f"So.{call}\n", f"{call}\nDone")]
    assert said == ["So.\nDone", "So.", "Done"]


def test_without_tools_a_call_is_text():
    text = f"<tool_call>{G_JSON}</tool_call>"
    assert read(HERMES, [text], names=()) == Parts(content=text)


def test_a_call_comes_out_as_soon_as_it_is_whole():
    reader = AnswerReader(HERMES, {"g": {}}, THINK, thinking=True)
    assert reader.read("\nSo", final=False) == Parts("So")
    assert reader.read(f"</think>Now <tool_call>{G_JSON}", final=False) == Parts(content="Now")
    assert reader.read("</tool_call>", final=False) == Parts(calls=[G])


def test_a_broken_call_is_let_go_as_soon_as_it_ends():
    reader, broken = AnswerReader(HERMES, {"g": {}}, THINK, thinking=False), "<tool_call>{oops}</tool_call>"
    assert reader.read(broken, final=False) == Parts(content=broken)
    assert reader.read(f"<tool_call>{G_JSON}</tool_call>", final=False) == Parts(calls=[G])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from([form for form in TOOL_FORMATS if form.opener]),
    st.lists(st.sampled_from([*MARKERS, F_JSON, G_JSON, *"g{}[], \n;<1", "{}"]), max_size=10).map("".join),
    st.integers(1, 9),
    st.booleans(),
)
def test_the_parts_do_not_depend_on_the_pieces(form, text, size, thinking):
    pieces = [text[start : start + size] for start in range(0, len(text) + 1, size)]
    assert read(form, pieces, thinking=thinking) == read(form, [text], thinking=thinking)
