"""`continue_final_message` and `add_generation_prompt`."""

import pytest
from openai import BadRequestError

from tests.server.apis.openai.test_tools import FAMILIES, OSLO, TOOLS, YES
from tests.support.server import HELLO, make_tokenizer, scripted
from tests.support.templates import template

CONTINUE = {"continue_final_message": True}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    source = template("JSON calls").replace("assistant\n", "assistant\n<think>\n")
    with scripted(make_tokenizer(tmp_path_factory.mktemp("thinker"), source)) as server:
        yield server


def go_on(server, last, line, **fields):
    server.actor.learn(line)
    messages = [*HELLO, {"role": "assistant", **last}]
    return server.chat(messages, extra_body=CONTINUE, temperature=0, max_tokens=200, **fields).choices[0].message


def test_only_the_rest_is_sent_with_its_first_blank(thinker):
    answer = go_on(thinker, {"content": "It is"}, " <think> late.")
    assert (answer.content, answer.model_extra) == (" <think> late.", {})
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert thinker.call("/tokenize", {"messages": messages} | CONTINUE)[1]["tokens"] == thinker.actor.prompt


def test_a_thought_goes_on_and_a_schema_holds_after_it(thinker):
    answer = go_on(thinker, {"reasoning_content": "Let me"}, ' see.</think>{"ok": true}', response_format=YES)
    assert (answer.reasoning_content, answer.content) == (" see.", '{"ok": true}')


def test_a_call_may_follow(thinker):
    answer = go_on(thinker, {"content": "I will"}, " look.\n" + FAMILIES["hermes"].says(*OSLO), tools=TOOLS)
    assert (answer.content, answer.tool_calls[0].function.name) == (" look.", "weather")


def test_a_schema_cannot_begin_in_the_middle(thinker):
    with pytest.raises(BadRequestError, match="cannot be continued"):
        go_on(thinker, {"content": '{"ok"'}, "", response_format=YES)


def test_without_a_generation_prompt(thinker):
    thinker.actor.learn("")
    thinker.chat(extra_body={"add_generation_prompt": False}, max_tokens=1)
    assert thinker.core.tokenizer.decode(thinker.actor.prompt, False) == "<|im_start|>user\nHello there<|im_end|>\n"
