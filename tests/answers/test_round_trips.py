"""Calls as the published templates write them are read back, pass the grammar, and return to the next prompt."""

import json

import pytest

from relume.answers.tools import Tool
from relume.loading.generation_defaults import with_stop_tokens
from relume.prompts.prompter import Prompter
from relume.types.chat_history import ChatHistory
from tests.answers.families import FAMILIES, GRANITE, HARMONY, LFM
from tests.support.server import HELLO, Actor, core_of, hosting

_POINT = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "string"}}, "required": ["x"]}
_PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "digits": {"type": "string"},
    "empty": {"type": "string"},
    "loud": {"type": "boolean"},
    "mode": {"type": "string", "enum": ["1", "true"]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
    "unused": {"type": "string"},
}
SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["code"], "$defs": {"point": _POINT}}
ARGUMENTS = {
    "code": "  if a < b:\n\tprint(\"é\\n\", '}')\n",
    "count": -3,
    "digits": "007",
    "empty": "",
    "loud": False,
    "mode": "true",
    "note": None,
    "points": [{"x": 1.5, "y": "a, b"}, {"x": 2}],
}
CALLS = [("edit", ARGUMENTS), ("edit_all", {})]
TOOLS = [Tool("edit", SCHEMA, strict=True), Tool("edit_all", {"type": "object", "properties": {}})]
PUBLISHED = [pytest.param(family, name, id=name) for family in FAMILIES.values() for name in family.published]


def shown(tools):
    functions = [{"name": each.name, "description": "Does it.", "parameters": each.parameters} for each in tools]
    return [{"type": "function", "function": function} for function in functions]


def prompt_text(model, messages):
    chat = ChatHistory(messages)
    chat.set_tools(shown(TOOLS))
    chat.set_extra_context({"enable_thinking": True})
    tokens = Prompter(model.tokenizer, None).encode_chat(chat).tokens
    return model.tokenizer.decode(tokens, skip_special_tokens=False), tokens


@pytest.mark.parametrize(("family", "name"), PUBLISHED)
def test_what_the_template_writes_is_read_and_accepted(model_of, family, name):
    model, calls = model_of(family, name), CALLS[: 1 if family is HARMONY else 2]
    made = [{"id": f"abcdefgh{at}", "function": {"name": n, "arguments": a}} for at, (n, a) in enumerate(calls)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in made]
    asked, prompt = prompt_text(model, HELLO)
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": made}
    later, _ = prompt_text(model, [*HELLO, turn, *results])
    assert later.startswith(asked)
    end = min(
        at for each in (family.end, "<|end_of_text|>", "[TOOL_RESULTS]") if (at := later.find(each, len(asked))) > 0
    )
    answer = later[len(asked) : end].removesuffix(model.tokenizer.get_eos_token())
    thought = "" if family in (LFM, GRANITE) or "Coder" in name else "Hm."
    assert model.read(answer, TOOLS, prompt) == (thought, "", calls)
    for required in (True, False):
        assert model.accepts(model.grammar(TOOLS, prompt, required=required), answer)
        assert not model.accepts(model.grammar(TOOLS, prompt, required=required), answer.replace("-3", "-3.5"))
    assert "Done" in later[end:]


@pytest.mark.parametrize(("family", "name"), [pytest.param(f, "", id=n) for n, f in FAMILIES.items()] + PUBLISHED)
def test_through_the_server(model_of, family, name):
    model = model_of(family, name)
    tools = shown([Tool("weather", {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}})])
    actor = Actor(model.tokenizer)
    actor.generation_defaults = with_stop_tokens(actor.generation_defaults, model.tokenizer.stop_token_ids, 10**6)
    with hosting(core_of(actor)) as server:
        thought = "Hm.</think>" if name.startswith(("Qwen3.5", "GLM")) else ""  # their prompts open one
        actor.learn(f"{thought}{family.says(text='42')}{family.end}It rains, I would guess.")
        choice = server.chat(tools=tools, temperature=0, max_tokens=200).choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "42", "days": 2})
        if name:
            actor.learn("")
            result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
            server.chat([*HELLO, choice.message, result], tools=tools, max_tokens=1)
            past = ' to=functions.weather<|channel|>commentary json<|message|>{"city": "42", "days": 2}<|call|>'
            prompt = model.tokenizer.decode(actor.prompt, skip_special_tokens=False)
            assert prompt.index(past if family is HARMONY else family.says(text="42")) < prompt.index("Rain")
