"""Reading an answer takes work in proportion to its length, whatever is held back meanwhile."""

import pytest

from relume.answers.channel_reader import ChannelReader
from relume.answers.formats import HERMES, LLAMA, MISTRAL, THINK
from relume.answers.reader import AnswerReader
from tests.support.work import assert_linear

BLANKS, WORDS = " \n" * 4, "a b } c "
CALL = '{"name": "f", "arguments": {}}'
OPEN_CALL = '{"name": "f", "arguments": {"x": '


def check(make_reader, start, repeated):
    def streamed(count):
        reader = make_reader()
        for piece in (start, *[repeated] * count):
            reader.read(piece, final=False)
        reader.read("", final=True)

    assert_linear(streamed, "answers", size=20)
    assert_linear(lambda count: make_reader().read(start + repeated * count, final=True), "answers", size=20)


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL], ids=lambda form: form.opener)
@pytest.mark.parametrize(
    ("start", "repeated"),
    [(f'OPENER{OPEN_CALL}"', WORDS), (f"OPENER{OPEN_CALL}[", "{}, {}, "), ('OPENERf[ARGS]{"x": "', WORDS)],
)
def test_an_unfinished_call(form, start, repeated):
    check(lambda: AnswerReader(form, {"f": {}}, THINK, False), start.replace("OPENER", form.opener), repeated)


@pytest.mark.parametrize(
    ("form", "start", "repeated"),
    [
        (LLAMA, f'{OPEN_CALL}"', WORDS),
        (HERMES, f"<tool_call>{CALL}", BLANKS),
        (HERMES, f"<tool_call>{CALL}", WORDS),
        (HERMES, "", f"<tool_call>{CALL}</tool_call>"),
        (HERMES, "", "<tool_call>["),
        (HERMES, "", '<tool_call>["'),
        (HERMES, "", '<tool_call>\\"'),
        (HERMES, "", BLANKS),
        (HERMES, "So", BLANKS),
        (HERMES, "<think>So", BLANKS),
        (HERMES, "<think>", WORDS),
    ],
)
def test_blanks_thoughts_and_rows_of_calls(form, start, repeated):
    check(lambda: AnswerReader(form, {"f": {}}, THINK, False), start, repeated)


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("<|channel|>", WORDS),
        ("<|channel|>analysis<|message|>So", BLANKS),
        ("", "<|channel|>final<|message|>So<|end|>"),
    ],
)
def test_channels(start, repeated):
    check(lambda: ChannelReader(AnswerReader(HERMES, {}, THINK, False), {"f": {}}), start, repeated)
