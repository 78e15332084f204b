"""Whatever the server answers, it takes back on the next turn, also under a strict template."""

import pytest

from tests.server.apis.openai.test_tools import FAMILIES, TOOLS
from tests.support.server import HELLO, make_tokenizer, scripted
from tests.support.strict_templates import STRICT_TEMPLATES
from tests.support.templates import template

# Templates, and the form in which the server reads calls under each.
CALL_FORMS = {
    "no system, no tools, in turn": "no tools",
    "in turn but for calls, nothing empty": "no tools",
    "meta-llama-Llama-3.2-3B-Instruct": "llama",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral, name first",
}


@pytest.mark.parametrize("name", CALL_FORMS)
def test_two_calls_their_results_and_an_empty_answer(tmp_path, name):
    family = FAMILIES[CALL_FORMS[name]]
    tokenizer = make_tokenizer(tmp_path, STRICT_TEMPLATES.get(name) or template(name), family.added, family.control)
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    with scripted(tokenizer) as server:

        def take_turn(line):
            server.actor.learn(line)
            answer = server.chat(messages, tools=TOOLS[:1], temperature=0, max_tokens=200).choices[0].message
            messages.append(answer.model_dump())
            return answer

        calls = take_turn("".join(family.says("weather", f'{{"city": "{city}"}}') for city in ("Bern", "Rome")))
        for call, result in zip(calls.tool_calls, ("Rain", "Fog"), strict=True):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": result}]})
        messages[2]["tool_calls"][0]["function"]["arguments"] = {"city": "Bern"}  # as clients of Ollama keep them
        assert take_turn("").content == ""
        messages += [{"role": "developer", "content": "It is late."}, {"role": "user", "content": "Well?"}]
        assert take_turn("Wet.").content == "Wet."
        prompt = tokenizer.decode(server.actor.prompt)
    assert all(text in prompt for text in ("Be brief.", "Bern", "Rome", "Rain", "Fog", "It is late.", "Well?"))


def test_a_thought_as_reasoning_and_a_call_with_only_a_name(tmp_path):
    """As clients send back what vLLM, OpenRouter and Ollama gave them."""
    source = template("JSON calls").replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    calls = [{"function": {"name": "time"}}, {"function": {"name": "time", "arguments": {"zone": None}}}]
    past = {"role": "assistant", "reasoning": "Hm.", "tool_calls": calls}
    with scripted(make_tokenizer(tmp_path, source)) as server:
        server.chat([*HELLO, past, {"role": "tool", "content": "Noon"}], tools=TOOLS, max_tokens=1)
        prompt = server.core.tokenizer.decode(server.actor.prompt)
    assert 'Hm.<tool_call>\n{"name": "time", "arguments": {}}' in prompt
    assert '{"zone": null}' in prompt


def test_an_effort_turns_on_thinking_that_is_off_by_default(tmp_path):
    source = "{{ 'Think. ' if enable_thinking }}" + template("ChatML")
    with scripted(make_tokenizer(tmp_path, source)) as server:

        def thinks(**fields):
            server.actor.learn("")
            server.chat(max_tokens=1, extra_body=fields)
            return server.core.tokenizer.decode(server.actor.prompt).startswith("Think.")

        assert [thinks(), thinks(reasoning_effort="none"), thinks(reasoning_effort="low")] == [False, False, True]
        assert not thinks(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        server.actor.learn("")
        server.client.responses.create(model="any", input="Hello", reasoning={"effort": "low"}, extra_body=off)
        assert not server.core.tokenizer.decode(server.actor.prompt).startswith("Think.")
