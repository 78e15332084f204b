"""For a template that knows no tools: they are explained, called and answered in plain messages, as Hermes does."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from relume.prompts.contents import as_json, joined
from relume.text.chat_template import as_plain_data
from relume.types.chat_history import Message

RESULT_TAGS = ("<tool_response>\n", "\n</tool_response>")

_GUIDE = """You can call these functions:
{functions}

To call one, answer in this form. Its result will follow in <tool_response> tags.
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def with_tools_as_text(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    plain = with_stray_results_as_text(with_calls_as_text(messages))
    if tools and plain:  # not in a new system message: some templates refuse one, and others would lose their own
        if plain[0]["role"] == "assistant":
            plain.insert(0, {"role": "user", "content": ""})
        guide = _GUIDE.format(functions="\n".join(map(_function_as_json, tools)))
        plain[0] = plain[0] | {"content": joined([guide, plain[0]["content"]], "\n\n")}
    return plain


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    return [_with_calls_as_text(message) if "tool_calls" in message else message for message in messages]


def with_stray_results_as_text(messages: list[Message]) -> list[Message]:
    """Each row of results that follows no call becomes a user's message."""
    plain: list[Message] = []
    for are_results, row in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and not (plain and "tool_calls" in plain[-1]):
            results = (joined([RESULT_TAGS[0], result["content"], RESULT_TAGS[1]]) for result in row)
            plain.append({"role": "user", "content": joined(results, "\n")})
        else:
            plain += row
    return plain


def is_result_as_text(message: Message) -> bool:
    """Qwen's templates do not count such a message as a question."""
    content = message["content"]
    return isinstance(content, str) and content.startswith(RESULT_TAGS[0]) and content.endswith(RESULT_TAGS[1])


def _with_calls_as_text(message: Message) -> Message:
    plain = dict(message)
    calls = [f"<tool_call>\n{_function_as_json(call)}\n</tool_call>" for call in plain.pop("tool_calls")]
    return plain | {"content": joined([plain["content"], *calls], "\n")}


def _function_as_json(tool_or_call: Any) -> str:
    value = as_plain_data(tool_or_call)
    return as_json(value.get("function", value) if isinstance(value, dict) else value)
