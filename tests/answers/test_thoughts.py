"""The thoughts of gpt-oss, Gemma 4 and Ministral 3, as the server and the commands give them."""

import pytest

import relume
from relume.answers.answer_format import AnswerFormat
from relume.answers.channel_reader import ChannelReader
from relume.answers.formats import HARMONY, HERMES, THINK
from relume.answers.plain_thoughts import PlainThoughts
from relume.answers.reader import AnswerReader
from relume.server.chat import reasoning_variables
from tests.server.apis.openai.test_tools import OSLO, TOOLS, YES, answer
from tests.support.server import HELLO, Actor, core_of, make_tokenizer, scripted
from tests.support.templates import template
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}"
# A published template, its control tokens, an answer with a thought, and one without.
FAMILIES = {
    "gpt-oss": ("openai-gpt-oss-120b", HARMONY.markers, f"{ANALYSIS}Hm.{NEXT}{FINAL}So.", f"{FINAL}So."),
    "Gemma 4": ("google-gemma-4-31B-it", ("<|channel>", "<channel|>"), "<|channel>thought\nHm.\n<channel|>So.", "So."),
    "Ministral 3": (
        "mistralai-Ministral-3-14B-Reasoning-2512",
        ("[THINK]", "[/THINK]"),
        "[THINK]Hm.[/THINK]So.",
        "So.",
    ),
}


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_thought_is_set_apart_and_grammars_apply_after_it(tmp_path, family, published):
    name, control, thoughtful, plain = FAMILIES[family]
    text = template(name) if published else f"{{# {thoughtful} #}}{CHAT_TEMPLATE}"
    tokenizer = make_tokenizer(tmp_path, text, control=control)
    on = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    with scripted(tokenizer) as server:
        for line, thought in ((thoughtful, "Hm."), (plain, "")):
            assert answer(server, line, **on) == (thought, "So.", [], "stop")
            assert answer(server, line, response_format=YES, **on) == (thought, '{"ok": true}', [], "stop")
        assert answer(server, thoughtful, tools=TOOLS[:1], tool_choice="required", **on)[:3] == ("Hm.", "", [OSLO])
    thoughts = PlainThoughts(AnswerFormat(tokenizer))
    assert "".join(map(thoughts.rewrite, thoughtful)) == "<think>\nHm.\n</think>\n\nSo."


@pytest.mark.parametrize(
    ("text", "thought", "said"),
    [
        (f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{FINAL}C", "A\n\nB", "C"),
        (f"<|channel|>commentary<|message|>A{NEXT}{FINAL}B<|end|>", "", "A\n\nB"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (f"{ANALYSIS}A{NEXT}{CALL}", "A", f"<|start|>assistant{CALL}"),
        (f"{ANALYSIS}cut off <|en", "cut off <|en", ""),
        (f"{ANALYSIS}A{NEXT}<|channel|>fin", "A", ""),
        ("<b>No header</b>", "", "<b>No header</b>"),
    ],
)
def test_channels(text, thought, said):
    for pieces in ([text], text):
        reader = ChannelReader(AnswerReader(HERMES, {}, THINK, thinking=False), {})
        parts = [*(reader.read(piece, final=False) for piece in pieces), reader.read("", final=True)]
        assert ("".join(each.reasoning for each in parts), "".join(each.content for each in parts)) == (thought, said)


def test_the_end_of_a_turn_of_phi_3_is_no_marker_of_a_thought(tmp_path):
    tokenizer = make_tokenizer(tmp_path, CHAT_TEMPLATE.replace("<|im_end|>", "<|end|>"), control=["<|end|>"])
    form = AnswerFormat(tokenizer)
    assert not form.may_open_thought([5])
    assert form.marker_tokens(with_tools=True) == []


def test_a_thought_that_has_no_switch_cannot_be_turned_off():
    assert reasoning_variables("[THINK]", "none") == {}


@pytest.mark.parametrize(("asked", "given"), [("none", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_gpt_oss_is_asked_for_a_level_that_it_knows(asked, given):
    template = "Reasoning: {{ reasoning_effort }}<|start|>assistant<|channel|>analysis<|message|>"
    assert reasoning_variables(template, asked) == {"reasoning_effort": given}


@pytest.mark.parametrize(("text", "ending"), [(f"{{# {ANALYSIS} #}}", FINAL), ("", "")])
def test_structured_output_of_gpt_oss_begins_in_the_final_channel(tmp_path, text, ending):
    actor = Actor(make_tokenizer(tmp_path, text + CHAT_TEMPLATE, control=HARMONY.markers))
    core, fields = core_of(actor), {"structured_output_config": relume.StructuredOutputConfig(regex="Blue")}
    request = core.submit(core.encode("Why?", templated=True), core.config_for(None, fields))
    while not request.done:
        core.engine.step()
    assert request.results()[0].text == "Blue"
    assert actor.tokenizer.decode(actor.prompt).endswith("assistant\n" + ending)


def test_a_thought_that_ministral_was_cut_off_in_comes_back_as_a_part(tmp_path):
    parts = "{% for part in message.content if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]{% endfor %}"
    text = CHAT_TEMPLATE.replace("{{ message['content'] }}", parts)
    with scripted(make_tokenizer(tmp_path, text, control=("[THINK]", "[/THINK]"))) as server:
        answer(server, "So.", [*HELLO, {"role": "assistant", "content": "", "reasoning_content": "Hm"}, *HELLO])
        assert "assistant\n[THINK]Hm[/THINK]" in server.core.tokenizer.decode(server.actor.prompt)
