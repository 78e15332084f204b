"""Run a chat template as transformers does, in a sandbox that bounds its time and memory."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from relume.text.sandbox.environment import MeteredEnvironment, TooLargeError
from relume.text.sandbox.meter import ITEM, METER, Meter
from relume.types.errors import InputError, ModelError
from relume.types.settings import brief

MAX_NESTING = 100

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def render_chat(
    template: str, variables: Mapping[str, Any], special_tokens: Mapping[str, str], escape: Callable[[str], str] = str
) -> str:
    """`variables` come from the user, and every string in them passes through `escape`."""
    compiled = _compile(template)
    given = _plain(variables, escape, depth=0)
    given["messages"] = [_tidy(message) for message in given["messages"]]
    metering = METER.set(Meter(_size(given), len(given["messages"])))
    try:
        text = compiled.render({"documents": None, **special_tokens, **given})
    except InputError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise InputError(
            f"the chat template failed on this chat ({_one_line(error)}); check the messages' roles and content"
        ) from error
    finally:
        METER.reset(metering)
    if not text:
        raise InputError("the chat template gave no text for this chat; check the template and the messages' roles")
    return text


def as_plain_data(value: Any) -> Any:
    """A copy of a part of a chat, as a template would see it."""
    return _plain(value, str, depth=0)


def check_message(message: object) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"a message must be a dict with a role, like {{'role': 'user', ...}}, not {brief(message)}")
    return message


def _plain(value: Any, escape: Callable[[str], str], depth: int) -> Any:
    """A copy made of JSON's types alone, so that a template can call no method of the caller's objects."""
    if depth > MAX_NESTING:
        raise InputError(f"the chat is nested more than {MAX_NESTING} deep; flatten it")
    if isinstance(value, str):
        return escape(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {_plain(key, escape, depth + 1): _plain(item, escape, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, escape, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return _plain(value.item(), escape, depth + 1)
    if hasattr(value, "model_dump") and not isinstance(value, type):  # Pydantic, as in the OpenAI client's messages
        return _plain(value.model_dump(), escape, depth + 1)
    raise InputError(f"a chat can hold only text, numbers, lists and dicts, not {brief(value)}")


def _size(value: Any) -> int:
    """Of plain data, as the meter counts it."""
    if isinstance(value, dict):
        return _size([*value, *value.values()])
    if isinstance(value, list | tuple):
        return sum(ITEM + (len(item) if isinstance(item, str) else _size(item)) for item in value)
    return 0


class _NoContent(str):
    """The null content of a tool call. Some templates test it with `is none`, and others take it for text."""


def _tidy(message: object) -> dict[str, Any]:
    """Templates expect a key to be absent rather than None, and differ in what they call reasoning."""
    tidy = {key: value for key, value in check_message(message).items() if value is not None or key == "content"}
    if tidy.get("content", "") is None:
        tidy["content"] = _NoContent()
    if reasoning := [tidy[key] for key in REASONING_KEYS if key in tidy]:
        return {"thinking": reasoning[0], **tidy, "reasoning_content": reasoning[0]}
    return tidy


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = MeteredEnvironment(
        extensions=[_GenerationTag, loopcontrols],
        filters={"tojson": _to_json},
        tests={"none": lambda value: value is None or isinstance(value, _NoContent)},
        functions={"raise_exception": _refuse, "strftime_now": _strftime_now},
    )
    advice = "supply another with set_chat_template()"
    try:
        return environment.compile_metered(template)
    except TooLargeError as error:
        raise ModelError(f"the chat template is too large: {error}; {advice}") from error
    except (jinja2.TemplateSyntaxError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        # The last two are how the parsers of Jinja and Python refuse deep nesting.
        fault = "it is nested too deeply" if isinstance(error, RecursionError | MemoryError) else _one_line(error)
        raise ModelError(
            f"the chat template is not valid Jinja (line {getattr(error, 'lineno', 1)}: {fault}); {advice}"
        ) from error


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the chat template refuses this chat: {_one_line(message)}")


def _one_line(message: object) -> str:
    return " ".join(str(message).split())[:300]
