"""A schema for the answer and a choice of tools as one grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence

from relume.answers.answer_format import AnswerFormat
from relume.answers.formats import MARKERS
from relume.answers.formats.base import Spelling, ToolFormat
from relume.answers.json_rule import json_rule
from relume.answers.tools import Schema, ToolUse

# llguidance takes the longest lexeme, so a call that begins like a JSON answer must be cut where that one is.
_LEXEME = re.compile(f'({"|".join(map(re.escape, MARKERS))}|"[^"]*")')


def schema_grammar(schema: Schema) -> str:
    return f"start: {json_rule(schema)}"


def chat_grammar(form: AnswerFormat, prompt: Sequence[int], schema: Schema | None, use: ToolUse) -> str | None:
    """A thought if the model may have one, then calls or the answer. None if the model is free."""
    if schema is None and not use.needs_grammar:
        return None
    spell, thought = _Spelling(form), form.thought_format
    rules = {"TEXT": "/(?s:.*)/", "GAP": r"/[ \n]{1,4}/"}
    if use.tools:
        rules |= _answer_with_tools(form.tool_format, spell, spell(thought.answer_header), schema, use)
    elif schema is not None:
        rules["answer"] = f"{spell(thought.answer_header)} {json_rule(schema)}"
    rules["start"] = "answer"
    if (opened := form.opens_thought(prompt)) or form.may_open_thought(prompt):
        rules |= _text_through(spell, "thought", thought.closer)
        opening = "" if opened else f"answer | {spell(thought.opener)}"
        rules["start"] = f"{opening} thought {spell(thought.next_message) or 'GAP?'} answer"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _answer_with_tools(
    form: ToolFormat, spell: Spelling, header: str, schema: Schema | None, use: ToolUse
) -> dict[str, str]:
    """`header` comes before all that is said. A format without an opener has calls that are messages of their own."""
    rules = form.rules(use, spell)
    rules["opened"] = f"{header} ({spell(form.opener)}){'?' * form.bare} calls" if form.opener else "calls"
    if use.required:
        return rules | {"answer": "opened"}
    if schema is not None:
        return rules | {"answer": f"opened | {header} {json_rule(schema)}"}
    if form.bare or not form.opener:
        return rules | {"answer": f"opened | {header} " + (r"/[^{\s](?s:.*)/" if form.bare else "TEXT")}
    said = ["TEXT", "preamble calls"]
    rules |= _text_through(spell, "preamble", form.opener)
    if spell.is_token(form.opener):  # the reader would take it for the same if it were spelt out
        rules["spelt[lazy]"] = f"TEXT {json.dumps(form.opener)}"
        said.append("spelt calls")
    if form.second_opener:
        rules |= _text_through(spell, "late_preamble", form.second_opener)
        said.append("late_preamble late_calls")
    return rules | {"answer": f"{header} ({' | '.join(said)})"}


def _text_through(spell: Spelling, name: str, marker: str) -> dict[str, str]:
    """Any text, up to and with the first `marker`."""
    return {name + ("" if spell.is_token(marker) else "[lazy]"): f"TEXT {spell(marker)}"}


class _Spelling:
    def __init__(self, form: AnswerFormat) -> None:
        self._form = form

    def __call__(self, text: str) -> str:
        parts = [(part, self._form.grammar_token(part)) for part in _LEXEME.split(text) if part]
        return " ".join(json.dumps(part) if token is None else f"<[{token}]>" for part, token in parts)

    def is_token(self, marker: str) -> bool:
        return self._form.grammar_token(marker) is not None
