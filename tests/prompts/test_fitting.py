import json
import re

import pytest

from relume import ChatHistory, InputError
from relume.prompts import template_probes
from tests.support.strict_templates import STRICT_TEMPLATES
from tests.support.templates import TEMPLATES

TOOL = {"type": "function", "function": {"name": "weather"}}
PARTS = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]


def user(content):
    return {"role": "user", "content": content}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}


@pytest.fixture
def text_of(prompter_for):
    def text_of(template, *messages, tools=(), **options):
        prompter, chat = prompter_for(TEMPLATES.get(template, template)), ChatHistory(messages)
        chat.set_tools(tools)
        tokens = prompter.encode_chat(chat, **options).tokens
        assert chat.get_messages() == list(messages)
        return prompter.tokenizer.decode(tokens, skip_special_tokens=False)

    return text_of


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content }}", "One\nTwo"),
        ("{{ messages[0].content + '.' }}", "One\nTwo."),
        ("({{ messages[0].content if messages[0].content is string }})", "(One\nTwo)"),
        ("{% for part in messages[0].content %}({{ part.text }}){% endfor %}", "(One)(Two)"),
    ],
)
def test_text_parts_are_joined_unless_the_template_reads_them(text_of, template, expected):
    assert text_of(template, user(PARTS)) == expected


def test_a_template_may_read_parts_in_one_role_only(text_of):
    template = "{% for m in messages %}{{ m.content[0].text if m.role == 'user' else m.content }} {% endfor %}"
    assert text_of(template, {"role": "system", "content": PARTS}, user(PARTS[:1])) == "One\nTwo One "


def test_a_developer_is_the_system_unless_the_template_knows_one(text_of):
    message = {"role": "developer", "content": "Be brief."}
    assert text_of("{{ messages[0].role }}", message) == "system"
    assert text_of("{{ messages[0].role == 'developer' }}", message) == "True"


@pytest.mark.parametrize(
    ("written", "arguments", "expected"),
    [
        ("arguments | tojson", '{"city":"Oslo"}', '{"city": "Oslo"}'),
        ("arguments | tojson", "", "{}"),
        ("arguments | tojson", "{broken", '"{broken"'),
        ("arguments + '.'", '{"city":"Oslo"}', '{"city":"Oslo"}.'),
    ],
)
def test_arguments_come_as_the_template_takes_them(text_of, written, arguments, expected):
    template = "{{ messages[1].tool_calls[0].function." + written + " }}"
    assert text_of(template, user("Hi"), calling(arguments)) == expected


@pytest.mark.parametrize(("template", "options"), [("ChatML", {}), ("JSON calls", {"tools_as_text": True})])
def test_tools_are_put_in_words_for_a_template_that_has_none(text_of, template, options):
    results = [{"role": "tool", "content": "Rain"}, {"role": "tool", "content": {"degrees": 4}}]
    text = text_of(template, user("Hi"), calling('{"city":"Oslo"}'), *results, tools=[TOOL], **options)
    assert text.startswith(f"<|im_start|>system\nYou have access to the following tools:\n<tools>{json.dumps([TOOL])}")
    assert text.endswith(
        "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call><|im_end|>\n<|im_start|>user\n'
        'The tool returned:\nRain\n\nThe tool returned:\n{"degrees": 4}\n\n'
        "Unless another step is needed, now answer me in plain words.<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_a_template_with_tools_of_its_own_keeps_them(text_of):
    text = text_of("open thought", user("Hi"), calling('{"city": "Oslo"}'), tools=[TOOL])
    assert text.startswith('Tools: [{"type": "function"')
    assert "<function=weather><parameter=city>Oslo</parameter>" in text


@pytest.mark.parametrize(
    ("messages", "words"),
    [([], "no messages"), ([{"content": "Hi"}], "with a role"), ([user("Hi") | {"tool_calls": 5}], "must be a list")],
)
def test_a_chat_that_cannot_be_fitted(text_of, messages, words):
    with pytest.raises(InputError, match=words):
        text_of("ChatML", *messages, tools=[TOOL])


def says(role, content):
    return {"role": role, "content": content}


def call(call_id, city):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


TWO_CALLS = [
    user("Hi"),
    says("assistant", "Wait.") | {"tool_calls": [call("call_a", "Oslo"), call("call_b", "Rome")]},
    says("tool", "Sun") | {"tool_call_id": "call_b"},
    says("tool", "Rain") | {"tool_call_id": "call_a"},
]


def test_where_a_turn_holds_one_call_each_is_followed_by_its_own_result(text_of):
    text = text_of(STRICT_TEMPLATES["one call a turn, without text"], *TWO_CALLS)
    assert re.findall("Wait|Oslo|Rome|Sun|Rain", text) == ["Wait", "Rome", "Sun", "Oslo", "Rain"]


@pytest.mark.parametrize("with_ids", [True, False])
def test_new_ids_still_link_results_to_their_calls(text_of, with_ids):
    calls = [each["function"] for each in TWO_CALLS[1]["tool_calls"]]
    without = [user("Hi"), {"role": "assistant", "tool_calls": calls}, says("tool", "Rain"), says("tool", "Sun")]
    text = text_of(STRICT_TEMPLATES["short ids, system in the last turn"], *(TWO_CALLS if with_ids else without))
    cities = dict(re.findall(r"<call (\w{9})>.*?(Oslo|Rome)", text))
    weather = {cities[call_id]: result for call_id, result in re.findall(r"<tool>(\w{9})(\w+)", text)}
    assert weather == {"Oslo": "Rain", "Rome": "Sun"}


@pytest.mark.parametrize("name", [name for name in STRICT_TEMPLATES if "system in the last turn" not in name])
def test_a_late_system_message_leaves_the_earlier_prompt_as_it_was(text_of, name):
    earlier = [says("system", "Be brief."), *TWO_CALLS, says("assistant", "Mixed."), user("So?")]
    later = [*earlier, says("assistant", "Stay in."), says("system", "It is late."), user("Why?")]
    first, second = (text_of(STRICT_TEMPLATES[name], *chat, tools=[TOOL]) for chat in (earlier, later))
    assert second.startswith(first)
    assert second.index("Stay in.") < second.index("It is late.") < second.index("Why?")


def test_the_guide_to_tools_is_not_put_in_the_assistants_mouth(text_of):
    text = text_of("ChatML", says("assistant", "Hello."), user("Hi"), tools=[TOOL])
    assert text.startswith("<|im_start|>system\nYou have access")


def test_a_template_that_reads_one_part_gets_all_in_it(text_of):
    assert text_of("{{ messages[0].content[0].text }}", user(PARTS)) == "One\nTwo"


def test_other_names_for_parts_of_text_and_thought(text_of):
    answer = [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "So."}, "Yes."]
    template = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}"
    text = text_of(template, user([{"type": "input_text", "text": "Hi"}]), says("assistant", answer))
    assert text == "()Hi(Hm.)So.\nYes."


def test_arguments_become_text_for_a_template_that_takes_no_object(text_of):
    assert 'weather{"city": "Oslo"}' in text_of(STRICT_TEMPLATES["arguments as text"], *TWO_CALLS)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (says("narrator", "Later."), "leaves out a message of the role 'narrator'"),
        (user([{"type": "file", "file": "a.pdf"}]), "cannot show the part .*file"),
    ],
)
def test_what_no_repair_can_show_is_refused(text_of, message, words):
    template = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match=words):
        text_of(template, user("Hi"), message)


def test_a_template_that_is_stopped_is_not_tried_again(text_of, monkeypatch):
    bomb = "{{ 'a' * 10**9 if messages | length > 3 }}{% for m in messages %}{{ m.content }}{% endfor %}"
    lengths, render = [], template_probes.render_chat

    def counting(template, chat, special_tokens):
        lengths.append(len(chat["messages"]))
        return render(template, chat, special_tokens)

    monkeypatch.setattr(template_probes, "render_chat", counting)
    with pytest.raises(InputError, match="was stopped"):
        text_of(bomb, *[user("Hi")] * 4)
    assert sum(length > 3 for length in lengths) == 1
