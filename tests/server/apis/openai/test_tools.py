"""Tools and thinking from end to end, with models that say what a test wants unless a grammar stops them."""

from typing import NamedTuple

import pytest
from openai import BadRequestError
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.server import HELLO, make_tokenizer, scripted
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

CITY = {"$ref": "#/$defs/city"}
WEATHER = {"type": "object", "properties": {"city": CITY}, "required": ["city"], "additionalProperties": False}
WEATHER["$defs"] = {"city": {"enum": ["Oslo"]}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
OSLO = ("weather", '{"city": "Oslo"}')
YES = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": {"ok": True}}}}


def template(call):
    """Shows tools, and writes each past call as `call` does with NAME and ARGUMENTS."""
    call = call.replace("NAME", "{{ c.function.name }}").replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
    calls = "{% for c in message.tool_calls %}" + call + "{% endfor %}"
    return "{% if tools %}{{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE.replace("<|im_end|>", calls + "<|im_end|>")


class Family(NamedTuple):
    call: str
    added: tuple = ()
    control: tuple = ()
    knows_tools: bool = True

    def says(self, name, arguments):
        return self.call.replace("NAME", name).replace("ARGUMENTS", arguments)


HERMES = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
FAMILIES = {
    "hermes": Family(HERMES, added=("<tool_call>", "</tool_call>")),
    "llama": Family('{"name": "NAME", "parameters": ARGUMENTS}', control=("<|python_tag|>",)),
    "mistral": Family('[TOOL_CALLS][{"name": "NAME", "arguments": ARGUMENTS}]', control=("[TOOL_CALLS]",)),
    "mistral, name first": Family("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", added=("[ARGS]",), control=("[TOOL_CALLS]",)),
    "no tools": Family('<tool_call>[{"name": "NAME", "arguments": ARGUMENTS}]</tool_call>', knows_tools=False),
}


@pytest.fixture(scope="module", params=FAMILIES)
def server(request, tmp_path_factory):
    family = FAMILIES[request.param]
    text = template(family.call) if family.knows_tools else CHAT_TEMPLATE
    with scripted(make_tokenizer(tmp_path_factory.mktemp("tools"), text, family.added, family.control)) as running:
        running.family = family
        yield running


def answer(server, line, messages=HELLO, **fields):
    """Reasoning, content, calls and finish reason, which must be the same whole and streamed."""
    server.actor.learn(line)
    whole = server.chat(messages, temperature=0, max_tokens=200, **fields).choices[0]
    state = ChatCompletionStreamState()
    for chunk in server.chat(messages, temperature=0, max_tokens=200, stream=True, **fields):
        state.handle_chunk(chunk)
    views = []
    for choice in (whole, state.current_completion_snapshot.choices[0]):
        message, calls = choice.message, choice.message.tool_calls or []
        assert len({call.id for call in calls if len(call.id) == 9 and call.id.isalnum()}) == len(calls)
        made = [(call.function.name, call.function.arguments) for call in calls]
        views.append((getattr(message, "reasoning_content", ""), message.content or "", made, choice.finish_reason))
    assert views[0] == views[1]
    return views[0]


def test_a_call_and_its_result_make_a_round_trip(server):
    line = server.family.says(*OSLO)
    assert answer(server, line, tools=TOOLS) == ("", "", [OSLO], "tool_calls")
    asked = server.chat(tools=TOOLS).choices[0].message
    assert asked.content is None
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Rain"}
    assert answer(server, "It rains.", [*HELLO, asked, result], tools=TOOLS) == ("", "It rains.", [], "stop")
    prompt = server.core.tokenizer.decode(server.actor.prompt, skip_special_tokens=False)
    assert prompt.index("Looks outside.") < prompt.index("Hello there") < prompt.index(line) < prompt.index("Rain")


def test_a_broken_call_is_text(server):
    line = server.family.says("weather", '{"city": ')
    assert answer(server, line, tools=TOOLS) == ("", line, [], "stop")


def test_tool_choice_none_hides_the_tools(server):
    assert answer(server, server.family.says(*OSLO), tools=TOOLS, tool_choice="none")[2] == []
    assert "weather" not in server.core.tokenizer.decode(server.actor.prompt)


def test_a_required_or_named_call_is_enforced(server):
    assert answer(server, "I would rather not.", tools=TOOLS, tool_choice="required")[1:] in [
        ("", [call], "tool_calls") for call in (OSLO, ("time", "{}"))
    ]
    named = {"type": "function", "function": {"name": "weather"}}
    assert answer(server, server.family.says("time", "{}"), tools=TOOLS, tool_choice=named)[2] == [OSLO]


def test_strict_tools_hold_a_call_to_its_schema_but_allow_text(server):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    wrong = server.family.says("weather", '{"city": "Rome"}')
    assert answer(server, wrong, tools=TOOLS)[2] == [("weather", '{"city": "Rome"}')]
    assert answer(server, wrong, tools=strict)[2] == [OSLO]
    assert answer(server, "No need.", tools=strict) == ("", "No need.", [], "stop")


def test_tools_beside_a_response_format(server):
    assert answer(server, server.family.says(*OSLO), tools=TOOLS, response_format=YES)[2] == [OSLO]
    assert answer(server, '{"ok": 0', tools=TOOLS, response_format=YES)[1] == '{"ok": true}'


def test_parallel_calls_unless_they_are_turned_off(server):
    line = server.family.says(*OSLO) + "\n" + server.family.says("time", "{}")
    assert answer(server, line, tools=TOOLS)[2] == [OSLO, ("time", "{}")]
    assert answer(server, line, tools=TOOLS, parallel_tool_calls=False)[2] == [OSLO]


THINKS = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>\n{% elif begun %}<think>\n{% endif %}"


@pytest.mark.parametrize("markers", [{}, {"added": ("<think>", "</think>")}, {"control": ("<think>", "</think>")}])
def test_thinking_is_set_apart_and_grammars_apply_after_it(tmp_path, markers):
    with scripted(make_tokenizer(tmp_path, THINKS, **markers)) as server:
        for opening, variables in (("<think>\n", {}), ("", {"begun": True})):
            line, fields = opening + "Hm, {so}.\n</think>\n\nYes.", {"extra_body": {"chat_template_kwargs": variables}}
            assert answer(server, line, **fields) == ("Hm, {so}.", "Yes.", [], "stop")
            assert answer(server, line, response_format=YES, **fields) == ("Hm, {so}.", '{"ok": true}', [], "stop")
            assert answer(server, line, tools=TOOLS[:1], tool_choice="required", **fields)[:3] == (
                "Hm, {so}.",
                "",
                [OSLO],
            )
        assert answer(server, "<think>Hm", response_format=YES, reasoning_effort="none")[:2] == ("", '{"ok": true}')


def test_a_tool_is_closed_and_a_lookahead_is_passed_over_unless_it_is_strict(tmp_path):
    properties = {"user": {"type": "string", "pattern": "^(?!root)"}, "loud": {"const": True}}
    parameters = {"properties": properties, "required": ["user", "loud"]}
    function, family = {"name": "greet", "parameters": parameters}, FAMILIES["hermes"]
    with scripted(make_tokenizer(tmp_path, template(family.call), family.added)) as server:
        tools = [{"type": "function", "function": function}]
        line = family.says("greet", '{"user": "Ada", "loud": true, "age": 36}')
        calls = answer(server, line, tools=tools, tool_choice="required", parallel_tool_calls=False)[2]
        assert calls == [("greet", '{"user": "Ada", "loud": true}')]
        function["strict"] = True
        with pytest.raises(BadRequestError, match="cannot be enforced"):
            server.chat(tools=tools)
