"""Reading the file that `--chat-template` names."""

import json
import re
from pathlib import Path

from relume.types.errors import ConfigError, InputError, ModelError

_MAX_CHARACTERS = 1 << 24  # room for a tokenizer_config.json with many added tokens
_JSON_START = re.compile(r'\s*(\{\s*"|"\s*\{[%{#]|"chat_template")')  # an object, or what was copied out of one
# These would compile, and put their wrapping into every prompt.
_WRAPPERS = {"```": "a Markdown code block", "<!doctype html": "a web page", "{\\rtf": "rich text"}


def read_template(path: Path) -> str:
    """A Jinja file, or a JSON file that holds one. It is checked here, so that a mistake costs no load."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"--chat-template takes a file, and {path!s:.100} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save the chat template as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{path} has a NUL character; remove it or, if the file is UTF-16, save it as UTF-8")
    if len(text) > _MAX_CHARACTERS:
        raise ConfigError(f"{path} has over {_MAX_CHARACTERS:,} characters; give a chat template")
    for start, wrapper in _WRAPPERS.items():
        if text.lstrip().lower().startswith(start):
            raise ConfigError(f"{path} is {wrapper}; save just the template, as plain text")
    is_json = path.suffix.lower() == ".json" or _JSON_START.match(text)
    template = _from_json(text, path) if is_json else _without_blank_end(text)
    if "messages" not in template:
        raise ConfigError(f"{path} never uses `messages`; give a Jinja chat template, such as chat_template.jinja")
    _check_syntax(template, path)
    return template


def _without_blank_end(template: str) -> str:
    """Blank lines after the last statement are an editor's, and would end every prompt."""
    return template.rstrip() if template.rstrip().endswith(("%}", "#}")) else template


def _from_json(text: str, path: Path) -> str:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON ({error}); mend it, or give a Jinja file") from None
    match content:
        case {"chat_template": str(template)} | str(template):
            return template
    raise ConfigError(f'{path} has no single "chat_template"; save the template in a file of its own')


def _check_syntax(template: str, path: Path) -> None:
    from relume.text.chat_template import render_chat
    from relume.text.sandbox.environment import TooLargeError

    try:
        render_chat(template, {"messages": []}, {})
    except InputError:
        pass  # it compiled
    except ModelError as error:
        if isinstance(cause := error.__cause__, TooLargeError):
            raise ConfigError(f"{path} is too large for a chat template: {cause}") from None
        fault = f"line {getattr(cause, 'lineno', 1)}: {cause!s:.200}"
        raise ConfigError(f"{path} is not valid Jinja ({fault}); mend it") from None
