"""The histories that agents send reach every template whole, and as transformers renders them if it can."""

import json
import re
from itertools import count, pairwise
from random import Random

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from relume.prompts.fitting import fit_to_template
from relume.text.chat_template import render_chat
from tests.support.strict_templates import STRICT_TEMPLATES
from tests.support.templates import PUBLISHED, template

SYSTEM_COMES_LAST = ("mistralai-Mistral-Nemo-Instruct-2407", "short ids, system in the last turn")
TEXT_FOLLOWS_RESULTS = ("google-gemma-4-31B-it",)
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}]
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
HISTORIES = 60


class Agent:
    """Writes a history in which each text and each call's argument is numbered.

    A `tidy` one writes what transformers documents: content as text, and arguments as objects.
    """

    def __init__(self, seed, tidy):
        self._random, self._numbers, self._tidy = Random(seed), count(), tidy

    def history(self):
        messages = [self._system() for _ in range(self._random.choice([0, 1, 1, 2]))]
        for turn in range(self._random.randint(0 if messages else 1, 6)):
            usual = self._question if turn % 2 == 0 else self._answer
            messages += self._random.choice([usual] * 5 + [self._calls] * 3 + [self._oddity] * 2)()
        return messages

    def _system(self):
        return {"role": self._one_of(["system"], ["developer"]), "content": self._content()}

    def _question(self):
        return [{"role": "user", "content": self._content()}]

    def _answer(self):
        return [{"role": "assistant", "content": self._content()} | self._extras()]

    def _oddity(self):
        stray = {"role": "tool", "content": self._content(), "tool_call_id": "call_gone"}
        return self._random.choice([self._question(), self._answer(), [self._system()], [stray]])

    def _calls(self):
        style = self._random.choice(["call_{}", "abcde{:04}", "call_0", None])
        ids = [{"id": style.format(next(self._numbers))} if style else {} for _ in range(self._random.randint(1, 3))]
        calls = [each | {"type": "function", "function": self._function()} for each in ids]
        message = {"role": "assistant", "content": self._random.choice(["", self._content()])} | self._extras()
        answered = self._random.sample(ids, self._random.choice([len(ids)] * 4 + [len(ids) - 1]))
        results = [
            {"role": "tool", "content": self._one_of([self._content()], [{"found": self._text()}])}
            | ({"tool_call_id": each["id"]} if each else {})
            for each in answered
        ]
        return [message | {"tool_calls": calls}, *results]

    def _function(self):
        arguments = {"x": f"argument{next(self._numbers)}."}
        text = json.dumps(arguments)
        return {"name": "look", "arguments": self._one_of([arguments], [text, text, text[:-1], f"[{text}]", ""])}

    def _extras(self):
        return self._one_of([{}, {}, {"reasoning_content": "Hm.", "thinking": "Hm."}], [{"tool_calls": []}])

    def _content(self):
        parts = [{"type": "text", "text": self._text()} for _ in range(self._random.randint(0, 2))]
        return self._one_of([self._text()] * 7 + [""], [parts] * 4 + [None])

    def _text(self):
        return f"text{next(self._numbers)}."

    def _one_of(self, tidy, others):
        return self._random.choice(tidy if self._tidy else tidy + others)


def texts_in(value, kind="text"):
    return re.findall(kind + r"\d+\.", value if isinstance(value, str) else json.dumps(value))


def has_all(prompt, messages):
    return all(text in prompt for kind in ("text", "argument") for text in texts_in(messages, kind))


def prompt_for(source, messages, tools, tools_as_text=False):
    fitted, tools = fit_to_template(messages, tools, {}, source, tools_as_text)
    chat = {"messages": fitted, "tools": tools or None, "add_generation_prompt": True}
    return render_chat(source, chat, SPECIAL_TOKENS)


@pytest.mark.parametrize("name", [*STRICT_TEMPLATES, *PUBLISHED])
def test_every_text_reaches_the_prompt_once_and_in_order(name):
    source = STRICT_TEMPLATES.get(name) or template(name)
    for seed in range(HISTORIES):
        messages = Agent(seed, tidy=False).history()
        prompt = prompt_for(source, messages, TOOLS if seed % 3 else [], tools_as_text=seed % 5 == 0)
        for kind in ("text", "argument"):
            assert sorted(texts_in(prompt, kind)) == sorted(texts_in(messages, kind)), seed
        assert not re.search(r"""['"]type['"]: ['"]text|None|null""", prompt), seed
        moved = texts_in([each for each in messages if is_placed_by_template(name, each, messages)])
        shown, given = ([text for text in texts_in(each) if text not in moved] for each in (prompt, messages))
        assert shown == given, seed


def is_mended(name, messages):
    """Whether the template would show all of it, but in the wrong place."""
    if name == "gathers system messages at the top":
        return any(each["role"] == "system" != before["role"] for before, each in pairwise(messages))
    return name in TEXT_FOLLOWS_RESULTS and any(each.get("tool_calls") and each["content"] for each in messages)


def is_placed_by_template(name, message, messages):
    if name in SYSTEM_COMES_LAST:
        first_turn = next((at for at, each in enumerate(messages) if each["role"] not in ("system", "developer")), None)
        return any(message is each for each in messages[:first_turn])
    return name in TEXT_FOLLOWS_RESULTS and bool(message.get("tool_calls"))


@pytest.mark.parametrize("name", [*STRICT_TEMPLATES, *PUBLISHED])
def test_a_history_that_the_template_takes_whole_is_rendered_as_transformers_does(name):
    source, compared = STRICT_TEMPLATES.get(name) or template(name), 0
    for seed in range(2 * HISTORIES):
        messages = Agent(seed, tidy=True).history()
        tools = TOOLS if seed % 2 else None
        try:
            (expected,), _ = render_jinja_template(
                [messages], tools=tools, chat_template=source, add_generation_prompt=True, **SPECIAL_TOKENS
            )
        except (TemplateError, TypeError):
            continue
        has_results = any(each["role"] == "tool" for each in messages)
        takes_tools = "Looks." in expected if tools else "tool" in source or not has_results
        if takes_tools and has_all(expected, messages) and not is_mended(name, messages):
            assert prompt_for(source, messages, tools or []) == expected, seed
            compared += 1
    assert compared >= 3


def round_of_calls(*numbers, text=""):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "look", "arguments": f'{{"x": "argument{n}."}}'}}
        for n in numbers
    ]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"text{n}."} for n in numbers]
    return [{"role": "assistant", "content": text, "reasoning_content": "Hm.", "tool_calls": calls}, *results]


@pytest.mark.parametrize("name", [*STRICT_TEMPLATES, *PUBLISHED])
def test_each_prompt_of_an_agents_turn_extends_the_last(name):
    """With text beside calls, and system messages on the way, as Claude Code and Codex send them."""
    source = STRICT_TEMPLATES.get(name) or template(name)
    text = "" if name in SYSTEM_COMES_LAST else "text20."  # there it needs a turn, to which the system prompt moves
    messages = [{"role": role, "content": f"text1{n}."} for n, role in enumerate(("system", "developer", "user"))]
    prompt = prompt_for(source, messages := messages + round_of_calls(0), TOOLS)
    for added in (
        [*round_of_calls(1), {"role": "system", "content": "text21."}],
        round_of_calls(2, text=text),
        [*round_of_calls(3, 4), {"role": "developer", "content": "text22."}],
        round_of_calls(5),
    ):
        earlier, prompt = prompt, prompt_for(source, messages := messages + added, TOOLS)
        assert prompt.startswith(earlier.removesuffix("<channel|>"))  # Gemma 4's prompt closes an empty thought
        assert texts_in(prompt.removeprefix(earlier))[-len(texts_in(added)) :] == texts_in(added)
    assert "developer\n" not in prompt


@pytest.mark.parametrize("name", PUBLISHED)
def test_tools_as_mcp_servers_define_them(name):
    """Without a description, and with a choice that has a default."""
    parameters = {"type": "object", "properties": {"depth": {"type": "integer", "enum": [1, 2], "default": 2}}}
    tool = {"type": "function", "function": {"name": "look", "parameters": parameters}}
    assert "depth" in prompt_for(template(name), [{"role": "user", "content": "Hi"}], [tool])
