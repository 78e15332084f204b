"""For a template that knows no tools: they are explained, called and answered in plain messages."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from relume.prompts.contents import as_json, joined
from relume.text.chat_template import as_plain_data
from relume.types.chat_history import SYSTEM_ROLES, Message

RESULT_TAGS = ("<tool_response>\n", "\n</tool_response>")

# Small models are touchy about this wording. Measure a change with benchmarks/tool_calls.py.
_GUIDE = """You have access to the following tools:
<tools>{tools}</tools>

If one of the tools can do what the user wants, you MUST call it, in this format and with no other text:
<tool_call>[
{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}
]</tool_call>

Small talk and general knowledge need no tool. Answer those in plain words:
"Hey there" -> Hello! How can I help?
"Where is Lima?" -> Lima is in Peru."""
# They also copy a result's tags into their answer, and without the last sentence they repeat the call.
_GUIDED_RESULT = ("The tool returned:\n", "\n")
_AFTER_RESULTS = "Unless another step is needed, now answer me in plain words."


def with_tools_as_text(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """The guide ends the system message, which a later repair moves if the template takes none."""
    plain = [_with_calls_as_text(each, as_list=True) if "tool_calls" in each else each for each in messages]
    plain = with_stray_results_as_text(plain, guided=bool(tools))
    if tools and plain:
        if plain[0]["role"] not in SYSTEM_ROLES:
            plain.insert(0, {"role": "system", "content": ""})
        plain[0] = plain[0] | {"content": joined([plain[0]["content"], _GUIDE.format(tools=as_json(tools))], "\n\n")}
    return plain


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    return [_with_calls_as_text(message) if "tool_calls" in message else message for message in messages]


def with_stray_results_as_text(messages: list[Message], guided: bool = False) -> list[Message]:
    """Each row of results that follows no call becomes a user's message."""
    plain: list[Message] = []
    (before, after), ending = (_GUIDED_RESULT, _AFTER_RESULTS) if guided else (RESULT_TAGS, "")
    for are_results, row in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and not (plain and "tool_calls" in plain[-1]):
            results = (joined([before, result["content"], after]) for result in row)
            plain.append({"role": "user", "content": joined([*results, ending], "\n")})
        else:
            plain += row
    return plain


def is_result_as_text(message: Message) -> bool:
    """Qwen's templates do not count such a message as a question."""
    content = message["content"]
    return isinstance(content, str) and content.startswith(RESULT_TAGS[0]) and content.endswith(RESULT_TAGS[1])


def _with_calls_as_text(message: Message, as_list: bool = False) -> Message:
    plain = dict(message)
    functions = [_function_as_json(call) for call in plain.pop("tool_calls")]
    bodies = [f"[{', '.join(functions)}]"] if as_list else [f"\n{function}\n" for function in functions]
    calls = [f"<tool_call>{body}</tool_call>" for body in bodies]
    return plain | {"content": joined([plain["content"], *calls], "\n")}


def _function_as_json(call: Any) -> str:
    value = as_plain_data(call)
    return as_json(value.get("function", value) if isinstance(value, dict) else value)
