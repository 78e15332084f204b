"""A schema for the answer and a choice of tools as one grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from functools import partial

from relume.answers.answer_format import AnswerFormat
from relume.answers.formats import MARKERS
from relume.answers.json_rule import json_rule
from relume.answers.tools import Schema, ToolUse

# llguidance takes the longest lexeme, so a call that begins like a JSON answer must be cut where that one is.
_LEXEME = re.compile(f'({"|".join(map(re.escape, MARKERS))}|"[^"]*")')


def schema_grammar(schema: Schema) -> str:
    return f"start: {json_rule(schema)}"


def chat_grammar(form: AnswerFormat, prompt: Sequence[int], schema: Schema | None, use: ToolUse) -> str | None:
    """A thought if the model may have one, then calls or the answer. None if the model is free."""
    if schema is None and not use.needs_grammar and not (use.tools and form.strays_from_tool_format):
        return None
    rules = {"TEXT": "/(?s:.*)/", "GAP": r"/[ \n]{1,4}/"}
    if use.tools:
        rules |= _answer_with_tools(form, schema, use)
    elif schema is not None:
        rules["answer"] = json_rule(schema)
    thought = form.thought_format
    rules["start"] = said = f"{_spell(form, thought.answer_header)} answer".lstrip()
    if (opened := form.opens_thought(prompt)) or form.may_open_thought(prompt):
        rules |= _text_through(form, "thought", thought.closer)
        opening = "" if opened else f"{said} | {_spell(form, thought.opener)}"
        rules["start"] = f"{opening} thought {_spell(form, thought.next_message) or 'GAP?'} {said}"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _answer_with_tools(form: AnswerFormat, schema: Schema | None, use: ToolUse) -> dict[str, str]:
    opener, bare = form.tool_format.opener, form.tool_format.bare
    rules = form.tool_format.rules(use, partial(_spell, form))
    rules["opened"] = f"({_spell(form, opener)}){'?' if bare else ''} calls"
    if use.required:
        return rules | {"answer": "opened"}
    if schema is not None:
        return rules | {"answer": f"opened | {json_rule(schema)}"}
    if bare:
        return rules | {"answer": r"opened | /[^{\s](?s:.*)/"}
    return rules | _text_through(form, "preamble", opener) | {"answer": "TEXT | preamble calls"}


def _text_through(form: AnswerFormat, name: str, marker: str) -> dict[str, str]:
    """Any text, up to and with the first `marker`."""
    lazy = "[lazy]" if form.grammar_token(marker) is None else ""
    return {name + lazy: f"TEXT {_spell(form, marker)}"}


def _spell(form: AnswerFormat, text: str) -> str:
    parts = [(part, form.grammar_token(part)) for part in _LEXEME.split(text) if part]
    return " ".join(json.dumps(part) if token is None else f"<[{token}]>" for part, token in parts)
