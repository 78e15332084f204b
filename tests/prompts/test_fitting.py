import pytest

from relume import ChatHistory, InputError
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
    assert text.startswith('<|im_start|>user\nYou can call these functions:\n{"name": "weather"}\n')
    assert text.endswith(
        "\n\nHi<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>\n<|im_start|>user\n'
        '<tool_response>\nRain\n</tool_response>\n<tool_response>\n{"degrees": 4}\n</tool_response><|im_end|>\n'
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
