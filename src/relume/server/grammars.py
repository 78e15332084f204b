"""Response formats and tool choices as one grammar, in llguidance's dialect of Lark."""

import json
import re
from dataclasses import dataclass
from typing import Any

from relume.server import limits
from relume.server.dialect import Dialect
from relume.server.errors import ApiError
from relume.server.schemas import Function, ResponseFormat
from relume.server.tools import MARKERS

# Free whitespace lets a small model write blanks until its budget ends.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
# llguidance takes the longest lexeme, so a call that begins like a JSON answer must be cut where that one is.
_LEXEME = re.compile(f'({"|".join(map(re.escape, MARKERS))}|"[^"]*")')


@dataclass(frozen=True)
class ToolUse:
    functions: list[Function]  # those that may be called
    required: bool
    parallel: bool

    @property
    def needs_grammar(self) -> bool:
        return bool(self.functions) and (self.required or not self.parallel or any(f.strict for f in self.functions))


def check_schema_size(value: Any, param: str) -> None:
    if (size := len(json.dumps(value, ensure_ascii=False))) > limits.SCHEMA_CHARACTERS:
        message = f"{param} takes {size:,} characters, but the limit is {limits.SCHEMA_CHARACTERS:,}; shorten it"
        raise ApiError(message, param=param)


def answer_schema(asked: ResponseFormat) -> dict[str, Any] | None:
    if (asked.type == "json_schema") != (asked.json_schema is not None):
        raise ApiError('response_format needs both type "json_schema" and json_schema', param="response_format")
    if asked.json_schema is None:
        return {"type": "object"} if asked.type == "json_object" else None
    check_schema_size(asked.json_schema.definition, "response_format")
    return asked.json_schema.definition


def schema_grammar(schema: dict[str, Any]) -> str:
    return f"start: {_json(schema)}"


def chat_grammar(dialect: Dialect, prompt: list[int], schema: dict[str, Any] | None, tools: ToolUse) -> str | None:
    """A thought if the model may have one, then calls or the answer. None if the model is free."""
    if schema is None and not tools.needs_grammar:
        return None
    thinking, may_think = dialect.thinking_after(prompt)
    rules = {"TEXT": "/(?s:.*)/", "GAP": r"/[ \n]{1,4}/"}
    if tools.functions:
        rules |= _call_rules(dialect, tools)
        opener, bare = dialect.tool_format.opener, dialect.tool_format.bare
        rules["opened"] = f"({_literal(dialect, opener)}){'?' if bare else ''} calls"
        if tools.required:
            rules["answer"] = "opened"
        elif schema is not None:
            rules["answer"] = f"opened | {_json(schema)}"
        elif bare:
            rules["answer"] = r"opened | /[^{\s](?s:.*)/"
        else:
            rules |= _text_through(dialect, "preamble", opener) | {"answer": "TEXT | preamble calls"}
    elif schema is not None:
        rules["answer"] = _json(schema)
    rules["start"] = "answer"
    if thinking or may_think:
        rules |= _text_through(dialect, "thought", "</think>")
        opening = "" if thinking else f"answer | {_literal(dialect, '<think>')}"
        rules["start"] = f"{opening} thought GAP? answer"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _call_rules(dialect: Dialect, tools: ToolUse) -> dict[str, str]:
    """`calls` is all that follows the first opener."""
    form, rules = dialect.tool_format, {}
    for index, function in enumerate(tools.functions):
        schema = {"type": "object", **(function.parameters or _NO_ARGUMENTS)}
        if schema["type"] != "object":  # what the grammar enforced would not parse as a call
            raise ApiError(f'the parameters of {function.name} must be a schema of type "object"', param="tools")
        head, tail = form.head.replace("NAME", function.name), form.tail + form.closer
        rules[f"call{index}"] = f"{_literal(dialect, head)} {_json(schema, function.strict)} {_literal(dialect, tail)}"
    rules["call"] = " | ".join(rules)
    more = f"({_literal(dialect, form.between)} call)*" if tools.parallel and form.between else ""
    first = f'" "? {_literal(dialect, form.first)}' if form.first else ""
    return rules | {"calls": f"{first} call {more} {_literal(dialect, form.last)}"}


def _text_through(dialect: Dialect, name: str, marker: str) -> dict[str, str]:
    """Any text, up to and with the first `marker`."""
    lazy = "[lazy]" if dialect.grammar_token(marker) is None else ""
    return {name + lazy: f"TEXT {_literal(dialect, marker)}"}


def _literal(dialect: Dialect, text: str) -> str:
    parts = [(part, dialect.grammar_token(part)) for part in _LEXEME.split(text) if part]
    return " ".join(json.dumps(part) if token is None else f"<[{token}]>" for part, token in parts)


def _json(schema: dict[str, Any], strict: bool = True) -> str:
    """Unless `strict`, keywords that no grammar can enforce are passed over."""
    options = _LAYOUT if strict else _LAYOUT | {"lenient": True, "coerce_one_of": True}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"
